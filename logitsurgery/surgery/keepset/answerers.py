"""The two ways to have a model answer prompts: in this process, and on a server."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.folder import Checkpoint, open_checkpoint
from logitsurgery.surgery.checkpoint.origin import original_name
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, stop_tokens
from logitsurgery.surgery.corpus.chat import ChatTemplate, is_counted
from logitsurgery.surgery.corpus.corpus import CONTEXT
from logitsurgery.surgery.corpus.embedded import as_written
from logitsurgery.surgery.corpus.messages import BadRecord, parts_of, read_message
from logitsurgery.surgery.corpus.shapes import Sample
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.inference.server import RequestRefused, Server


@dataclass(frozen=True)
class Answer:
    record: dict[str, Any]  # A corpus record of the prompt and its answer.
    tokens: int  # The answer has this many.


class LocalAnswerer:
    """Greedy answers from transformers. The model is not loaded until there is a prompt to answer."""

    def __init__(
        self, checkpoint: Checkpoint, vocabulary: Vocabulary, max_new_tokens: int, placement: Placement
    ) -> None:
        self._checkpoint, self._vocabulary, self._placement = checkpoint, vocabulary, placement
        self._max_new_tokens = max_new_tokens
        self._template = ChatTemplate(vocabulary)
        self._room = min(checkpoint.context_length - max_new_tokens, 4 * CONTEXT)
        if self._room < 1:
            raise SurgeryError(
                f"--max-new-tokens {max_new_tokens} leaves no room in a context of {checkpoint.context_length}."
            )
        self.warnings: list[str] = []
        files = checkpoint.revision or _file_stamps(checkpoint.folder)
        # Everything but the prompt that decides an answer.
        self.identity = [checkpoint.name, files, max_new_tokens, str(placement.dtype)]

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._checkpoint, self._placement)

    def check(self, prompt: Sample) -> None:
        """Raise `BadRecord` for a prompt that can't be asked."""
        if prompt.messages:
            self._template.prompt(prompt.messages, prompt.tools)

    def answer(self, prompts: list[Sample]) -> Iterator[Answer | BadRecord]:
        contexts = [self._context(prompt) for prompt in prompts]
        stop_ids = sorted(stop_tokens(self._checkpoint, self._vocabulary))
        for context, answer in zip(
            contexts, self._runner.greedy(contexts, self._max_new_tokens, stop_ids), strict=True
        ):
            yield Answer({"context_token_ids": context, "target_token_ids": answer}, len(answer))

    def _context(self, prompt: Sample) -> list[int]:
        ids = prompt.ids or self._vocabulary.encode(self._template.prompt(prompt.messages or [], prompt.tools))
        return [token for token in ids if token < self._vocabulary.size][-self._room :]


class ServerAnswerer:
    """Greedy answers through OpenAI's chat API."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, max_new_tokens: int, server: Server) -> None:
        self._vocabulary, self._server, self._max_new_tokens = vocabulary, server, max_new_tokens
        self.warnings = _check_served_model(server, checkpoint)
        self.identity = [server.url, server.model, server.root, _file_stamps(Path(server.root)), max_new_tokens]

    def check(self, prompt: Sample) -> None:
        if prompt.ids:
            raise BadRecord("a chat server takes no token ids; run --generate without --server")

    def answer(self, prompts: list[Sample]) -> Iterator[Answer | BadRecord]:
        # Unlike concurrent.futures, this pool does not wait for its threads, so Ctrl-C does not wait for the server.
        with ThreadPool(len(prompts)) as pool:
            yield from pool.imap(self._answer_one, prompts)

    def _answer_one(self, prompt: Sample) -> Answer | BadRecord:
        try:
            stored = self._server.chat(_for_api(prompt), prompt.tools, self._max_new_tokens)
            reply = read_message({"content": None, **stored, "role": "assistant"})
        except (RequestRefused, BadRecord) as error:
            return BadRecord(str(error).rstrip("."))
        if not is_counted(reply):
            return BadRecord(
                f"the reply of {self._server.url} is empty. A model that reasons may need more --max-new-tokens"
            )
        # The model did not write the prompt's earlier turns, so they get no weight.
        history = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in prompt.messages or ()]
        text = "\n".join(parts_of(reply)).encode(errors="replace").decode()
        return Answer({"messages": [*history, reply], "tools": prompt.tools}, len(self._vocabulary.encode(text)))


Answerer = LocalAnswerer | ServerAnswerer


def _check_served_model(server: Server, checkpoint: Checkpoint) -> list[str]:
    """Refuses a server of another model. If the user has chosen that model, or made it from this one, it only warns."""
    if server.seems_to_serve(checkpoint.name):
        return []
    other = f"{server.url} serves {server.model} (from {server.root}), which does not look like {checkpoint.name}."
    if not server.was_named and not _was_made_from(server.root, checkpoint):
        raise SurgeryError(f"{other} If its answers are the ones to count, pass --served-model {server.model}.")
    return [f"{other} The counts are of that model's answers."]


def _was_made_from(folder: str, checkpoint: Checkpoint) -> bool:
    return Path(folder, "config.json").is_file() and original_name(open_checkpoint(folder)) == checkpoint.name


def _file_stamps(folder: Path) -> list[tuple[str, int, int]]:
    """The name, size and time of each of a model's files, which change when the model is overwritten."""
    files = sorted(folder.iterdir()) if (folder / "config.json").is_file() else []
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]


def _for_api(prompt: Sample) -> list[dict[str, Any]]:
    """The API wants a tool call's arguments as JSON text, where templates want an object."""
    messages = json.loads(json.dumps(prompt.messages, default=str))
    for message in messages:
        message.pop("weight", None)
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = as_written(call["function"]["arguments"])
    return list(messages)
