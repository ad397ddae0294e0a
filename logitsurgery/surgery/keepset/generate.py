"""`--generate`: the model answers a corpus's prompts. Answers are saved as they come, so a run resumes."""

import hashlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.source import Source
from logitsurgery.surgery.corpus.corpus import CONTEXT, Corpus
from logitsurgery.surgery.corpus.messages import BadRecord
from logitsurgery.surgery.corpus.shapes import Sample
from logitsurgery.surgery.corpus.sources import CorpusSource
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.keepset.pins import stop_tokens

_BATCH = 8

Record = dict[str, Any]


@dataclass
class Answerer:
    """Greedy answers from transformers or from a server. Neither is started until there is a prompt to answer."""

    model: Source
    corpus: Corpus
    max_new_tokens: int
    placement: Placement
    url: str | None = None
    served_model: str | None = None

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self.model, self.placement)

    @cached_property
    def _server(self) -> Server:
        assert self.url is not None
        return Server(self.url, self.served_model)

    def answer(self, prompts: list[Sample]) -> list[tuple[Record, int]]:
        """A corpus record for each prompt, and the number of tokens in its answer."""
        vocabulary = self.corpus.vocabulary
        if self.url:
            server = self._server
            with ThreadPoolExecutor(_BATCH) as pool:
                replies = list(pool.map(lambda p: server.chat(_for_api(p), p.tools, self.max_new_tokens), prompts))
            return [
                (
                    {"messages": [*(p.messages or ()), reply], "tools": p.tools},
                    len(vocabulary.encode(reply.get("content") or "")),
                )
                for p, reply in zip(prompts, replies, strict=True)
            ]
        longest = self.model.context_length
        if (room := min(longest - self.max_new_tokens, 4 * CONTEXT)) < 1:
            raise SurgeryError(f"--max-new-tokens {self.max_new_tokens} leaves no room in a context of {longest}.")
        contexts = [
            (p.ids or vocabulary.encode(self.corpus.template.prompt(p.messages or [], p.tools)))[-room:]
            for p in prompts
        ]
        answers = self._runner.greedy(contexts, self.max_new_tokens, sorted(stop_tokens(self.model, vocabulary)))
        return [
            ({"context_token_ids": c, "target_token_ids": a}, len(a)) for c, a in zip(contexts, answers, strict=True)
        ]

    def prompt_of(self, sample: Sample) -> Sample | None:
        """A conversation up to its last question, the context of token ids, or plain text as a question."""
        if sample.ids is not None:
            if self.url:
                raise BadRecord("a chat server takes no token ids; run --generate without --server")
            counted = sample.counted or [True]
            return (
                Sample(ids=sample.ids[: (counted.index(True) if any(counted) else None) or None])
                if sample.ids
                else None
            )
        messages = list(sample.messages or [{"role": "user", "content": sample.text}])
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        return Sample(messages=messages, tools=sample.tools) if any(m["content"] for m in messages) else None


def _for_api(prompt: Sample) -> list[dict[str, Any]]:
    """The API wants a tool call's arguments as JSON text, where templates want an object."""
    messages = json.loads(json.dumps(prompt.messages, default=str))
    for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        call["arguments"] = call["arguments"] if isinstance(call["arguments"], str) else json.dumps(call["arguments"])
    return list(messages)


def generate_answers(answerer: Answerer, folder: Path, max_tokens: int | None) -> Corpus:
    """A corpus of the model's answers, with a source for each source of prompts."""
    prompts = answerer.corpus
    sources = []
    with progress("Generating", "tokens", max_tokens) as advance:
        for source in prompts.sources:
            # Named for everything that decides the answers, so that a file is never resumed for another job.
            job = [
                answerer.model.name,
                source.location,
                prompts.options.field_names,
                prompts.options.shard,
                answerer.max_new_tokens,
            ]
            job += [answerer.url is None, answerer.served_model]
            path = folder / f"{Path(source.name).stem[:40]}-{hashlib.sha256(str(job).encode()).hexdigest()[:8]}.jsonl"
            try:
                _answer_source(answerer, source, path, max_tokens and max_tokens / len(prompts.sources), advance)
            except OSError as error:
                raise SurgeryError(f"Can't write {path}: {error.strerror}.") from error
            sources.append((source.name, path))
    prompts.check_fields()
    return Corpus([path for _, path in sources], prompts.vocabulary, names=[name for name, _ in sources])


def _answer_source(
    answerer: Answerer, source: CorpusSource, path: Path, budget: float | None, advance: Callable[[int], None]
) -> None:
    done = _answered(path)
    tokens, asked = sum(done.values()), set()

    def new_prompts() -> Iterator[Sample]:
        for prompt in filter(None, (prompt for _, prompt in answerer.corpus.each(source, answerer.prompt_of))):
            if prompt.key not in done and prompt.key not in asked:
                yield prompt
            asked.add(prompt.key)

    waiting = new_prompts()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        while (budget is None or tokens < budget) and (batch := list(islice(waiting, _BATCH))):
            for prompt, (record, size) in zip(batch, answerer.answer(batch), strict=True):
                file.write(json.dumps({"prompt_key": prompt.key, "answer_tokens": size, **record}, default=str) + "\n")
                tokens += size
                advance(size)
            file.flush()
    if (budget is None or tokens < budget) and (stale := done.keys() - asked):
        raise SurgeryError(
            f"{path} answers {len(stale)} prompts that are no longer in {source.name}. Delete that file."
        )


def _answered(path: Path) -> dict[int, int]:
    """The answer's length for each prompt in the file. A last line that a kill cut short is removed."""
    done: dict[int, int] = {}
    if not path.exists():
        return done
    with path.open("r+b") as file:
        end = 0
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                file.truncate(end)
                break
            try:
                record = json.loads(line)
                done[record["prompt_key"]] = record["answer_tokens"]
            except (ValueError, KeyError, TypeError) as error:
                raise SurgeryError(f"{path}, line {number}: this is no saved answer. Delete the line.") from error
            end += len(line)
    return done
