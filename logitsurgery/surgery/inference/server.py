"""The one client for a running server: OpenAI's API, with vLLM's token-id extensions."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import httpx
import tenacity

from logitsurgery.errors import SurgeryError

KEY_VARIABLES = ("LOGITSURGERY_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY")  # the last only if a server asks
DROPPED = -9999.0  # JSON has no -inf, so servers send this
_PAUSES = (0.5, 1.0, 2.0)  # seconds before each retry
_RETRIED = (408, 429, 500, 502, 503, 504)

Logprobs = dict[int, float]


def is_url(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


class Server:
    def __init__(self, url: str, served_model: str | None = None) -> None:
        try:
            parsed = httpx.URL(url) if is_url(url) else None
        except httpx.InvalidURL:
            parsed = None
        if parsed is None or not parsed.host:
            raise SurgeryError(f"{url} is no URL. Write it like http://localhost:8000.")
        # Without any password, because this name goes into messages, references and reports.
        name = str(parsed.copy_with(userinfo=b"", query=None)).rstrip("/")
        self.url = name.removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        key = next(filter(None, map(os.environ.get, KEY_VARIABLES[:-1])), "").strip()
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            auth=(parsed.username, parsed.password) if parsed.username else None,
            timeout=httpx.Timeout(300, connect=5),
        )
        weakref.finalize(self, self._client.close)
        models = self._call("/v1/models", None, lambda reply: {entry["id"]: entry for entry in reply["data"]})
        if not models or (served_model is not None and served_model not in models):
            raise SurgeryError(f"{self.url} does not serve {served_model or 'any model'}. It serves: {list(models)}.")
        self.model: str = served_model or next(iter(models))
        self.root: str = models[self.model].get("root") or self.model  # where the server loaded it from
        self.context: int | None = models[self.model].get("max_model_len")

    def tokenize(self, text: str) -> list[int]:
        request = {"prompt": text, "add_special_tokens": False}
        return list(self._call("/tokenize", request, lambda reply: reply["tokens"]))

    def prompt_logprobs(self, ids: Sequence[int], top: int) -> list[Logprobs]:
        """For each of `ids[1:]`: its logprob, and those of the `top` likeliest tokens in its place."""

        def read(reply: Any) -> list[Logprobs]:
            entries = reply["choices"][0]["prompt_logprobs"][1:]
            if len(entries) != len(ids) - 1:
                raise ValueError(f"{len(entries)} prompt_logprobs for {len(ids)} tokens")
            return [{int(token): float(value["logprob"]) for token, value in entry.items()} for entry in entries]

        return list(self._complete({"prompt": list(ids), "max_tokens": 1, "prompt_logprobs": top}, read))

    def next_logprobs(self, prompts: Sequence[Sequence[int]], top: int) -> list[Logprobs]:
        """The `top` likeliest tokens after each prompt, from a decode step."""

        def read(reply: Any) -> list[Logprobs]:
            steps = (choice["logprobs"]["top_logprobs"][0] for choice in _in_order(reply, len(prompts)))
            return [{int(name.removeprefix("token_id:")): float(v) for name, v in step.items()} for step in steps]

        request = {"prompt": prompts, "max_tokens": 1, "logprobs": top, "return_tokens_as_token_ids": True}
        return list(self._complete(request, read))

    def greedy(self, prompts: Sequence[Sequence[int]], limit: int, stop_ids: Sequence[int]) -> list[list[int]]:
        if not prompts:
            return []
        request = {"prompt": prompts, "max_tokens": limit, "stop_token_ids": list(stop_ids), "return_token_ids": True}
        return list(
            self._complete(request, lambda reply: [list(c["token_ids"]) for c in _in_order(reply, len(prompts))])
        )

    def chat(self, messages: list[dict[str, Any]], tools: Any, limit: int) -> dict[str, Any]:
        """One greedy answer. This call needs nothing beyond OpenAI's API."""
        request = {"messages": messages, "max_tokens": limit, "temperature": 0, **({"tools": tools} if tools else {})}
        return dict(self._call("/v1/chat/completions", request, lambda reply: dict(reply["choices"][0]["message"])))

    def _complete(self, request: dict[str, Any], read: Callable[[Any], Any]) -> Any:
        # The penalty is named, because a server takes its defaults from the checkpoint's generation config.
        return self._call("/v1/completions", {**request, "temperature": 0, "repetition_penalty": 1.0}, read)

    def _call(self, path: str, request: dict[str, Any] | None, read: Callable[[Any], Any]) -> Any:
        response = self._send(path, request and {"model": self.model, **request})
        if response.status_code == 401 and self._add_openai_key():
            return self._call(path, request, read)
        if response.status_code in (401, 403):
            raise SurgeryError(f"{self.url} refused the request ({response.status_code}). Set {KEY_VARIABLES[0]}.")
        if not response.is_success:
            hint = " Lower --top, or raise the server's --max-logprobs." if "logprobs" in response.text else ""
            raise SurgeryError(f"{self.url}{path} answered {response.status_code}: {response.text[:300]}{hint}")
        try:
            return read(response.json())
        except (ValueError, KeyError, IndexError, TypeError, AttributeError) as error:
            raise SurgeryError(f"{self.url}{path} did not answer as a vLLM server does ({error!r}).") from error

    def _add_openai_key(self) -> bool:
        """This key was made for another service, so it is sent only after a server has asked for one."""
        key = os.environ.get(KEY_VARIABLES[-1], "").strip()
        if not key or "Authorization" in self._client.headers:
            return False
        self._client.headers["Authorization"] = f"Bearer {key}"
        return True

    def _send(self, path: str, body: dict[str, Any] | None) -> httpx.Response:
        tries = len(_PAUSES) + 1
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(httpx.HTTPError)
            | tenacity.retry_if_result(lambda response: response.status_code in _RETRIED),
            stop=tenacity.stop_after_attempt(tries),
            wait=_pause,
            retry_error_callback=_last_outcome,
        )
        try:
            return retrying(self._client.request, "POST" if body else "GET", self.url + path, json=body)
        except httpx.HTTPError as error:
            raise SurgeryError(
                f"Can't reach the server at {self.url} after {tries} tries: "
                f"{type(error).__name__}: {error}. Is it running?"
            ) from error


def _pause(state: tenacity.RetryCallState) -> float:
    return _PAUSES[min(state.attempt_number, len(_PAUSES)) - 1]


def _last_outcome(state: tenacity.RetryCallState) -> Any:
    """Return the last response, or raise the last error."""
    assert state.outcome is not None
    return state.outcome.result()


def _in_order(reply: Any, count: int) -> list[Any]:
    choices = sorted(reply["choices"], key=lambda choice: choice["index"])
    if len(choices) != count:
        raise ValueError(f"{len(choices)} choices for {count} prompts")
    return choices
