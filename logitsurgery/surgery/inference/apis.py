"""How each engine is asked for logprobs and tokens. OpenAI's API has no way to do that by token id."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.kernels.sampling import Sampling

DROPPED = -9999.0  # JSON has no -inf, so vLLM sends this for a dropped token.

Logprobs = dict[int, float]
Prompts = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Call:
    path: str
    body: dict[str, Any]
    read: Callable[[Any], Any]  # Turns the reply's JSON into the result.


def _settings(sampling: Sampling) -> dict[str, float]:
    """Every setting is sent, because a server takes its defaults from the checkpoint's generation config."""
    top_k = sampling.top_k or -1
    return {"temperature": sampling.temperature, "top_k": top_k, "top_p": sampling.top_p, "min_p": sampling.min_p}


class VllmApi:
    """OpenAI's completions, with vLLM's extensions."""

    reserved_tokens = 0  # The number of tokens of its context that the engine reserves for itself.

    def prompt_logprobs(self, ids: Sequence[int], top: int) -> Call:
        def read(reply: Any) -> list[Logprobs]:
            entries = reply["choices"][0]["prompt_logprobs"][1:]
            return [{int(token): float(value["logprob"]) for token, value in entry.items()} for entry in entries]

        return self._call({"prompt": list(ids), "max_tokens": 1, "prompt_logprobs": top}, read)

    def sample(self, prompts: Prompts, limit: int, sampling: Sampling, seed: int, with_logprobs: bool) -> Call:
        body = {"prompt": prompts, "max_tokens": limit, "seed": seed, "ignore_eos": True, "return_token_ids": True}
        body |= {"logprobs": 0, "return_tokens_as_token_ids": True} if with_logprobs else {}
        return self._call(body | _settings(sampling), self._token_ids)

    def greedy(self, prompts: Prompts, limit: int, stop_ids: Sequence[int]) -> Call:
        body = {"prompt": prompts, "max_tokens": limit, "stop_token_ids": list(stop_ids), "return_token_ids": True}
        return self._call(body, self._token_ids)

    def _call(self, body: dict[str, Any], read: Callable[[Any], Any]) -> Call:
        # The penalty is sent, because a server takes its defaults from the checkpoint's generation config.
        return Call("/v1/completions", {"temperature": 0, "repetition_penalty": 1.0, **body}, read)

    def _token_ids(self, reply: Any) -> list[list[int]]:
        return [list(choice["token_ids"]) for choice in sorted(reply["choices"], key=lambda choice: choice["index"])]


@dataclass(frozen=True)
class SglangApi:
    """SGLang's own /generate. It gives each logprob as a list of the value, the id and the text."""

    adapter: str | None  # The LoRA adapter to ask. /generate ignores the name of a model.
    reserved_tokens = 8

    def prompt_logprobs(self, ids: Sequence[int], top: int) -> Call:
        def read(replies: Any) -> list[Logprobs]:
            info = replies[0]["meta_info"]
            steps = zip(info["input_top_logprobs"][1:], info["input_token_logprobs"][1:], strict=True)
            return [self._by_id([*listed, own]) for listed, own in steps]

        logprobs = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": top}
        return self._call([list(ids)], {"max_new_tokens": 1}, logprobs, read)

    def sample(self, prompts: Prompts, limit: int, sampling: Sampling, seed: int, with_logprobs: bool) -> Call:
        settings = {"max_new_tokens": limit, "sampling_seed": seed, "ignore_eos": True, **_settings(sampling)}
        return self._call(prompts, settings, {"return_logprob": with_logprobs}, self._token_ids)

    def greedy(self, prompts: Prompts, limit: int, stop_ids: Sequence[int]) -> Call:
        sampling = {"max_new_tokens": limit, "stop_token_ids": list(stop_ids)}
        return self._call(prompts, sampling, {}, self._token_ids)

    def _token_ids(self, replies: Any) -> list[list[int]]:
        return [list(reply["output_ids"]) for reply in replies]

    def _call(
        self, prompts: Prompts, sampling: dict[str, Any], logprobs: dict[str, Any], read: Callable[[Any], Any]
    ) -> Call:
        body = {"input_ids": prompts, "sampling_params": {"temperature": 0, "repetition_penalty": 1.0, **sampling}}
        return Call("/generate", {**body, **logprobs, "lora_path": self.adapter}, read)

    def _by_id(self, entries: list[Any]) -> Logprobs:
        """SGLang sends -inf as null for a prompt, and as the lowest float32 for an answer."""
        return {int(token): DROPPED if value is None else max(DROPPED, float(value)) for value, token, *_ in entries}


class LlamaApi:
    """llama-server's own /completion. It gives logprobs only for the token that follows a prompt."""

    reserved_tokens = 0

    def prompt_logprobs(self, ids: Sequence[int], top: int) -> Call:
        raise SurgeryError(
            "llama-server gives no logprobs for a prompt, so it can be verified only with a trimmed model. Name the "
            "trimmed file that it serves with --keepset."
        )

    def next_logprobs(self, prompts: Prompts, top: int) -> Call:
        def read(reply: Any) -> Logprobs:
            listed = reply["completion_probabilities"][0]["top_logprobs"]
            return {int(entry["id"]): max(DROPPED, float(entry["logprob"])) for entry in listed}

        # The server lists nothing for a token that ends inside a character, so the bias forces a plain "a".
        return self._call(prompts, {"n_predict": 1, "n_probs": top, "logit_bias": [["a", 1000]]}, read)

    def greedy(self, prompts: Prompts, limit: int, stop_ids: Sequence[int]) -> Call:
        return self._call(prompts, {"n_predict": limit, "return_tokens": True}, lambda reply: list(reply["tokens"]))

    def _call(self, prompts: Prompts, options: dict[str, Any], read: Callable[[Any], Any]) -> Call:
        def read_each(replies: Any) -> list[Any]:
            replies = replies if isinstance(replies, list) else [replies]
            return [read(reply) for reply in sorted(replies, key=lambda reply: reply["index"])]

        body = {"prompt": [list(prompt) for prompt in prompts], "temperature": 0, "repeat_penalty": 1.0}
        return Call("/completion", {**body, **options, "cache_prompt": True}, read_each)


def api_for(entry: dict[str, Any]) -> VllmApi | SglangApi | LlamaApi:
    """`entry` is the model's entry in the reply of /v1/models."""
    if entry.get("owned_by") == "sglang":
        return SglangApi(entry["id"] if entry.get("parent") else None)
    return LlamaApi() if entry.get("owned_by") == "llamacpp" else VllmApi()
