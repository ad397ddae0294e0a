"""`--generate`: the model answers a corpus's prompts. Answers are saved as they come, so a run resumes.

A saved answer belongs to a model and a prompt. Its file is named for the model, and its line for the prompt.
"""

import fcntl
import hashlib
import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.corpus.corpus import Corpus
from logitsurgery.surgery.corpus.messages import whole_characters
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.corpus.shapes import Sample, read_record
from logitsurgery.surgery.corpus.sources import CorpusSource
from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.keepset.answerers import Answer, Answerer

_BATCH = 8


@dataclass(frozen=True)
class _Saved:
    """What is remembered of an answer in the file."""

    tokens: int
    sample_keys: list[int]


def generate_answers(answerer: Answerer, prompts: Corpus, folder: Path, max_tokens: int | None) -> Corpus:
    """A corpus of the model's answers to exactly these prompts, with a source for each source of prompts."""
    budget = max_tokens / len(prompts.sources) if max_tokens else math.inf
    paths, sample_keys = [], set()
    with progress("Generating", "tokens", max_tokens) as advance:
        for source in prompts.sources:
            job = [answerer.identity, source.location, prompts.options.field_names, prompts.options.shard]
            path = folder / f"{Path(source.name).stem[:40]}-{hashlib.sha256(str(job).encode()).hexdigest()[:12]}.jsonl"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with path.open("a+b") as file:
                    with suppress(OSError):  # Some network file systems have no locks.
                        fcntl.flock(file, fcntl.LOCK_EX)  # A second run waits here, and then reuses the answers.
                    sample_keys |= _answer_source(answerer, prompts, source, file, budget, advance)
            except OSError as error:
                raise SurgeryError(f"Can't write {path}: {error.strerror}.") from error
            paths.append(path)
    prompts.check_fields()
    for source, path in zip(prompts.sources, paths, strict=True):
        problem = prompts.summaries[source.name].first_problem
        if problem and not path.stat().st_size:
            raise SurgeryError(f"No prompt of {source.name} got an answer. The first: {problem}.")
    options = ReadOptions(wanted=sample_keys.__contains__, allow_framing=True)  # The model itself wrote these.
    return Corpus(paths, prompts.vocabulary, options=options, names=[source.name for source in prompts.sources])


def _answer_source(
    answerer: Answerer,
    prompts: Corpus,
    source: CorpusSource,
    file: BinaryIO,
    budget: float,
    advance: Callable[[int], None],
) -> set[int]:
    """Answer the prompts that the file lacks. Returns the sample keys of the answers to count."""
    saved = _read_saved(file)
    waiting = _distinct_prompts(prompts, source, answerer)
    tokens, sample_keys = 0, set()
    while tokens < budget:
        batch = list(islice(waiting, _BATCH))
        if not batch:
            break
        new = [(place, key, prompt) for place, key, prompt in batch if key not in saved]
        answers = list(answerer.answer([prompt for _, _, prompt in new])) if new else []
        problems = []
        for (place, key, _), answer in zip(new, answers, strict=True):
            if isinstance(answer, Answer):
                line = json.dumps({"prompt_key": key, "answer_tokens": answer.tokens, **answer.record}, default=str)
                file.write(f"{line}\n".encode())
                saved[key] = _remember(json.loads(line))
            else:
                problems.append(f"{place}: {answer}")
        file.flush()
        for problem in problems:
            prompts.reject(source, problem)
        for found in (saved[key] for _, key, _ in batch if key in saved):
            tokens += found.tokens
            sample_keys.update(found.sample_keys)
            advance(found.tokens)
    return sample_keys


def _distinct_prompts(prompts: Corpus, source: CorpusSource, answerer: Answerer) -> Iterator[tuple[str, int, Sample]]:
    """Each prompt once, after its file and line and its key. The tools on offer are part of a prompt."""
    seen = set()
    for place, prompt in prompts.each(source, partial(_checked_prompt, answerer)):
        if prompt is None:
            continue
        key = prompt.key ^ Sample(messages=prompt.tools).key if prompt.tools else prompt.key
        if key not in seen:
            seen.add(key)
            yield place, key, prompt


def _checked_prompt(answerer: Answerer, sample: Sample) -> Sample | None:
    prompt = _prompt_of(sample)
    if prompt is not None:
        whole_characters(json.dumps([prompt.messages, prompt.tools], ensure_ascii=False, default=str))
        answerer.check(prompt)
    return prompt


def _prompt_of(sample: Sample) -> Sample | None:
    """A conversation up to its last question, the context of token ids, or plain text as a question."""
    if sample.ids is not None:
        answer_at = sample.counted.index(True) if sample.counted and any(sample.counted) else 0
        return Sample(ids=sample.ids[:answer_at] or sample.ids) if sample.ids else None
    messages = list(sample.messages or [{"role": "user", "content": sample.text}])
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    has_words = any(message["content"] for message in messages)
    return Sample(messages=messages, tools=sample.tools) if has_words else None


def _remember(record: dict[str, Any]) -> _Saved:
    return _Saved(record["answer_tokens"], [sample.key for sample in read_record(record).samples])


def _read_saved(file: BinaryIO) -> dict[int, _Saved]:
    """The file's answers by their prompt's key. A last line that a kill cut short is removed."""
    saved, end = {}, 0
    file.seek(0)
    for number, line in enumerate(file, 1):
        if not line.endswith(b"\n"):
            file.truncate(end)
            break
        try:
            record = json.loads(line)
            saved[record["prompt_key"]] = _remember(record)
        except (ValueError, KeyError, TypeError) as error:
            raise SurgeryError(f"{file.name}, line {number}: this is no saved answer. Delete the line.") from error
        end += len(line)
    return saved
