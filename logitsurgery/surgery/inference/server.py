"""The client for a running server: vLLM, SGLang, llama-server, or for chat anything with OpenAI's API."""

import ipaddress
import json
import math
import os
import re
import secrets
import time
import weakref
from collections.abc import Callable, Sequence
from email.utils import mktime_tz, parsedate_tz
from pathlib import PurePosixPath
from typing import Any

import httpx
import tenacity

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.kernels.sampling import Sampling
from logitsurgery.surgery.inference.apis import DROPPED, Call, LlamaApi, Logprobs, api_for
from logitsurgery.surgery.inference.served_head import ServedHead
from logitsurgery.surgery.options.fields import is_url

KEY_VARIABLES = ("LOGITSURGERY_API_KEY", "VLLM_API_KEY")
_PAUSES = (0.5, 1.0, 2.0)  # The seconds to wait before each retry.
_LONGEST_PAUSE = 300.0  # A longer Retry-After is cut to this many seconds.
_RETRIED = (408, 429, 500, 502, 503, 504)
_BAD_REQUEST = (400, 404, 413, 422)
_LIST_LENGTHS = (100, 3000, 30_000, 1 << 20)  # llama-server is asked for longer lists until the token is listed.
_LEAST_TOP_LOGPROB = -15.0  # The likeliest of V tokens has at least 1 / V, and -15 is the log of 1 in 3 million.


class RequestRefused(SurgeryError):
    """The server refused this one request, as it does a prompt that is too long. Other requests may still work."""


class Server:
    def __init__(self, url: str, served_model: str | None = None, uses_proxy: bool = True) -> None:
        try:
            parsed = httpx.URL(url) if is_url(url) else None
        except httpx.InvalidURL:
            parsed = None
        if parsed is None or not parsed.host:
            raise SurgeryError(f"{url} is no URL. Write it like http://localhost:8000.")
        # The name leaves out any password, because it goes into messages, references and reports.
        name = str(parsed.copy_with(userinfo=b"", query=None)).rstrip("/")
        self.url = name.removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        key = next(filter(None, map(os.environ.get, KEY_VARIABLES)), "").strip()
        self.retries = 0  # Requests that have been sent again.
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            auth=(parsed.username, parsed.password) if parsed.username else None,
            timeout=httpx.Timeout(300, connect=5),
            # A proxy would take the key off this machine in the clear.
            trust_env=not (parsed.scheme == "http" and _is_loopback(parsed.host)),
            # Given an explicit transport, httpx takes no proxy from the environment.
            transport=None if uses_proxy else httpx.HTTPTransport(limits=httpx.Limits(max_connections=None)),
        )
        weakref.finalize(self, self._client.close)
        models = self._call("/v1/models", None, lambda reply: {entry["id"]: entry for entry in reply["data"]})
        if not models or (served_model is not None and served_model not in models):
            raise SurgeryError(f"{self.url} does not serve {served_model or 'any model'}. It serves: {list(models)}.")
        self.model: str = served_model or next(iter(models))
        self._served = {name for entry in models.values() for name in (entry["id"], *(entry.get("aliases") or ()))}
        self._engine = models[self.model].get("owned_by")
        self.was_named = served_model is not None  # If not, `model` is simply the server's first.
        self.root: str = models[self.model].get("root") or self.model  # The server loaded the model from here.
        self._api = api_for(models[self.model])
        facts = models[self.model].get("meta") or {}  # Only llama-server sends "meta".
        self.vocab_size: int | None = facts.get("n_vocab")
        length = models[self.model].get("max_model_len") or facts.get("n_ctx")
        self.context: int | None = length - self._api.reserved_tokens if length else None
        # vLLM labels every reply with the first of the names under which it serves one model.
        self._names = [name for name, entry in models.items() if (entry.get("root") or name) == self.root]
        self._has_other_models = len(self._names) < len(models)

    def seems_to_serve(self, model: str) -> bool:
        """Whether a model's folder or Hub id is named like what the server has loaded."""
        wanted = PurePosixPath(model).name.lower()
        return any(wanted in re.split(r"/|--", name.lower()) for name in (self.model, self.root))

    def tokenize(self, text: str) -> list[int]:
        request = (
            {"content": text} if isinstance(self._api, LlamaApi) else {"prompt": text, "add_special_tokens": False}
        )
        return list(self._call("/tokenize", request, lambda reply: reply["tokens"]))

    def prompt_logprobs(self, ids: Sequence[int], top: int) -> list[Logprobs]:
        """For each of `ids[1:]`: its logprob, and those of the `top` likeliest tokens in its place."""
        return self._checked_logprobs(self._ask(self._api.prompt_logprobs(ids, top), len(ids) - 1))

    def target_logprobs(self, ids: Sequence[int], positions: Sequence[int]) -> list[Logprobs]:
        """At each of these positions: the logprobs of the likeliest token, and of the one that follows in `ids`."""
        if not isinstance(self._api, LlamaApi):
            every = self.prompt_logprobs(ids, 1)
            return [every[position] for position in positions]
        steps = []
        for position in positions:
            for top in _LIST_LENGTHS:
                (step,) = self._checked_logprobs(self._ask(self._api.next_logprobs([ids[: position + 1]], top), 1))
                if ids[position + 1] in step:
                    break
            steps.append(step)
        return steps

    def sample(
        self, prompts: Sequence[Sequence[int]], limit: int, sampling: Sampling, seed: int, with_logprobs: bool
    ) -> list[list[int]]:
        """`limit` seeded tokens for each prompt, from vLLM or SGLang. The logprobs are asked for, and not returned."""
        assert not isinstance(self._api, LlamaApi)
        return self._ask(self._api.sample(prompts, limit, sampling, seed, with_logprobs), len(prompts))

    def greedy(self, prompts: Sequence[Sequence[int]], limit: int, stop_ids: Sequence[int]) -> list[list[int]]:
        return self._ask(self._api.greedy(prompts, limit, stop_ids), len(prompts)) if prompts else []

    def chat(self, messages: list[dict[str, Any]], tools: Any, limit: int) -> dict[str, Any]:
        """One greedy answer. This call needs nothing beyond OpenAI's API."""
        request = {"messages": messages, "max_tokens": limit, "temperature": 0, **({"tools": tools} if tools else {})}
        return dict(self._call("/v1/chat/completions", request, lambda reply: dict(reply["choices"][0]["message"])))

    def forward(self, path: str, body: dict[str, Any], read: Callable[[Any], Any]) -> Any:
        """Send a logged request, bypassing the prompt cache, whose hits change the last bits of the logits.

        A gateway's name for the model is replaced, unless the server has several models that the name could stand for.
        """
        model = body.get("model")
        if not isinstance(model, str) or not (model in self._served or self._has_other_models):
            model = self.model
        if self._engine == "llamacpp":
            body = body | {"cache_prompt": False}
        elif self._engine in ("vllm", "sglang"):
            body = body | {"cache_salt": secrets.token_hex()}
        return self._call(path, body | {"model": model}, read)

    def head(self) -> ServedHead:
        """What the server's /metrics show about its head. llama-server's metrics show nothing about the head."""
        try:
            response = self._client.get(f"{self.url}/metrics")
        except httpx.HTTPError:
            return ServedHead("unknown")
        is_known = response.is_success and not isinstance(self._api, LlamaApi)
        return ServedHead.of_metrics(response.text if is_known else None)

    def _checked_logprobs(self, steps: list[Logprobs]) -> list[Logprobs]:
        """A server can be set to send logits where the logprobs go. Their probabilities then make no sense."""
        for step in steps:
            top = max(step.values(), default=0.0)
            if top > 0.01 or sum(map(math.exp, step.values())) > 1.02 or DROPPED < top < _LEAST_TOP_LOGPROB:
                raise SurgeryError(
                    f"The numbers from {self.url} are no logprobs: the likeliest token has {top:.3g}. "
                    "Start the server without --logprobs-mode."
                )
        return steps

    def _check_model(self, reply: Any) -> None:
        """Hosted APIs add a date or a version to the name. Any other name is another model's."""
        named = reply.get("model") if isinstance(reply, dict) else None
        if not named:
            return
        for name in (*self._names, self.root):
            if re.fullmatch(re.escape(name) + r"([-:@](v?\d[\d.-]*|latest))?", named):
                return
        raise SurgeryError(f"{self.url} was asked for {self.model}, but {named} answered. Check --served-model.")

    def _ask(self, call: Call, count: int) -> list[Any]:
        def read(reply: Any) -> list[Any]:
            results = list(call.read(reply))
            if len(results) != count:
                raise ValueError(f"{len(results)} results where {count} were asked for")
            return results

        return list(self._call(call.path, call.body, read))

    def _call(self, path: str, request: dict[str, Any] | None, read: Callable[[Any], Any]) -> Any:
        response = self._send(path, request and {"model": self.model, **request})
        if response.status_code in (401, 403):
            raise SurgeryError(f"{self.url} refused the request ({response.status_code}). Set {KEY_VARIABLES[0]}.")
        if not response.is_success:
            hint = " Lower --top, or raise the server's --max-logprobs." if "logprobs" in response.text else ""
            kind = RequestRefused if response.status_code in _BAD_REQUEST else SurgeryError
            raise kind(f"{self.url}{path} answered {response.status_code}: {response.text[:300]}{hint}")
        try:
            reply = response.json()
            if request and request.get("model", self.model) == self.model:
                self._check_model(reply)
            return read(reply)
        except SurgeryError:
            raise
        except (ValueError, KeyError, IndexError, TypeError, AttributeError) as error:
            raise SurgeryError(
                f"{self.url}{path} did not answer as a vLLM server, an SGLang server or llama-server does ({error!r})."
            ) from error

    def _send(self, path: str, body: dict[str, Any] | None) -> httpx.Response:
        tries = len(_PAUSES) + 1
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(httpx.HTTPError)
            | tenacity.retry_if_result(lambda response: response.status_code in _RETRIED),
            stop=tenacity.stop_after_attempt(tries),
            wait=_pause,
            sleep=self._wait_to_retry,
            retry_error_callback=_last_outcome,
        )
        # httpx would write the JSON as UTF-8, in which half of a surrogate pair has no form.
        content = {"content": json.dumps(body), "headers": {"Content-Type": "application/json"}} if body else {}
        try:
            return retrying(self._client.request, "POST" if body else "GET", self.url + path, **content)
        except httpx.HTTPError as error:
            raise SurgeryError(
                f"Can't reach the server at {self.url} after {tries} tries: "
                f"{type(error).__name__}: {error}. Is it running?"
            ) from error

    def _wait_to_retry(self, seconds: float) -> None:
        self.retries += 1
        time.sleep(seconds)


def _pause(state: tenacity.RetryCallState) -> float:
    """Seconds until the next try: what the server asks for with Retry-After, or else our own pause."""
    assert state.outcome is not None
    asked = "" if state.outcome.failed else state.outcome.result().headers.get("Retry-After", "").strip()
    date = parsedate_tz(asked)
    if date:
        return min(max(0.0, mktime_tz(date) - time.time()), _LONGEST_PAUSE)
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked):
        return min(float(asked), _LONGEST_PAUSE)
    return _PAUSES[min(state.attempt_number, len(_PAUSES)) - 1]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _last_outcome(state: tenacity.RetryCallState) -> Any:
    """Return the last response, or raise the last error."""
    assert state.outcome is not None
    return state.outcome.result()
