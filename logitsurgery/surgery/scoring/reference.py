"""The reference: what the original model says about some text, from a local model, a server or a recorded file."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from logitsurgery.errors import SurgeryError, check_format_version
from logitsurgery.runtime_patch.format.limits import (
    check_vocab,
    load_json,
)
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.notes import read_note, write_note
from logitsurgery.surgery.io.paths import without_folders
from logitsurgery.surgery.io.storage import staged_file
from logitsurgery.surgery.scoring.scores import FullLogits, Scores, TopLogprobs, ask_server, run_body
from logitsurgery.surgery.scoring.texts import BUILT_IN, Text

FORMAT_VERSION = 2  # Version 1 holds the paths and the hashes that are now in a private note.
_SAMPLE = 48  # The whole model is checked against its head on this many tokens.


@dataclass(frozen=True)
class Reference:
    model: str  # Its tokenizer came from this model.
    full_vocab: int
    fingerprint: str
    text: Text
    scores: Scores
    answers: list[list[int]]  # Its greedy answers to `text.prompts`.
    body_digest: str | None = None
    sample_hidden: Tensor | None = None  # Its hidden states for `sample_ids(text)`.

    def first(self, limit: int) -> "Reference":
        """A recorded reference with at most `limit` positions of its corpus, and all of the built-in prompts."""
        assert isinstance(self.scores, TopLogprobs)
        windows, rows, start = [], [], 0
        for window in self.text.windows:
            size = count = len(window.positions)
            if not window.source.startswith(BUILT_IN):
                count, limit = min(size, limit), max(0, limit - size)
            if count:
                windows.append(window.first_positions(count))
                rows.append(self.scores[start : start + count])
            start += size
        return replace(self, text=replace(self.text, windows=windows), scores=TopLogprobs.join(rows))


def sample_ids(text: Text) -> list[int]:
    return text.windows[0].ids[:_SAMPLE]


def from_model(
    checkpoint: Checkpoint, fingerprint: str, text: Text, stop_ids: list[int], placement: Placement
) -> Reference:
    """Only the head outlives this call."""
    runner = Runner(checkpoint, placement)
    scores = FullLogits(run_body(runner, text.windows, "Running the reference"), runner.head, runner.device)
    answers = runner.greedy(text.prompts, text.new_tokens, stop_ids)
    return Reference(
        checkpoint.name,
        checkpoint.vocab_size,
        fingerprint,
        text,
        scores,
        answers,
        None,
        runner.hidden(sample_ids(text)),
    )


def from_server(
    server: Server, checkpoint: Checkpoint, fingerprint: str, text: Text, stop_ids: list[int], top: int
) -> Reference:
    scores = ask_server(server, text.windows, top)
    answers = server.greedy(text.prompts, text.new_tokens, stop_ids)
    return Reference(checkpoint.name, checkpoint.vocab_size, fingerprint, text, scores, answers)


def write_reference(reference: Reference, path: Path) -> int:
    """Returns the number of bytes, which a stream such as /dev/null can't be asked for afterwards."""
    assert isinstance(reference.scores, TopLogprobs)
    text, windows = reference.text, reference.text.windows
    sources, keys = text.sources, list(dict.fromkeys(window.key for window in windows))
    number_of = {key: number for number, key in enumerate(keys)}
    private = {"model": reference.model, "locations": text.locations, "keys": keys}
    header = {
        "format": "reference",
        "format_version": FORMAT_VERSION,
        "model": Path(reference.model).name if os.path.isabs(reference.model) else reference.model,
        "full_vocab": reference.full_vocab,
        "tokenizer_fingerprint": reference.fingerprint,
        "body_digest": reference.body_digest,
        "sources": list(without_folders(sources).values()),
        "note": write_note(private),
        "greedy": {"new_tokens": text.new_tokens, "prompts": text.prompts, "answers": reference.answers},
    }
    tensors = {
        "token_ids": torch.tensor([token for window in windows for token in window.ids], dtype=torch.int32),
        "scored": torch.from_numpy(np.concatenate([window.mask for window in windows])),
        "windows": torch.tensor([[len(one.ids), sources.index(one.source), number_of[one.key]] for one in windows]),
        **{name: tensor.contiguous() for name, tensor in reference.scores.tensors().items()},
    }
    with staged_file(path) as partial:
        try:
            save_file(tensors, partial, {"logitsurgery": json.dumps(header, separators=(",", ":"))})
        except SafetensorError as error:
            raise SurgeryError(f"Can't write {path}: {error}") from error
        return partial.stat().st_size


def read_reference(path: Path) -> Reference:
    try:
        with safe_open(path, "pt") as file:
            header, names = load_json(file.metadata()["logitsurgery"], path), file.keys()
            if header["format"] != "reference":
                raise SurgeryError(f"{path} holds {header['format']}, not a reference.")
            check_format_version(header["format_version"], FORMAT_VERSION, str(path))
            tensors = {name: file.get_tensor(name) for name in names}
        lengths, sources, keys = tensors.pop("windows").T.tolist()
        header |= read_note(header.get("note"))
        check_vocab(header["full_vocab"], path)
        keys = [header["keys"][number] for number in keys] if "keys" in header else keys
        columns = (tensors.pop("token_ids").split(lengths), tensors.pop("scored").split(lengths), sources, keys)
        windows = [
            Document(ids.tolist(), scored.numpy(), header["sources"][source], key)
            for ids, scored, source, key in zip(*columns, strict=True)
        ]
        if {len(tensor) for tensor in tensors.values()} != {sum(len(window.positions) for window in windows)}:
            raise ValueError("its logprobs and its text differ in length")
        greedy = header["greedy"]
        text = Text(windows, greedy["prompts"], greedy["new_tokens"], header.get("locations", []))
        identity = (header["model"], header["full_vocab"], header["tokenizer_fingerprint"])
        return Reference(*identity, text, TopLogprobs(**tensors), greedy["answers"], header["body_digest"])
    except SurgeryError:
        raise
    except (OSError, SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise SurgeryError(f"Can't read {path} as a reference from `logitsurgery record`: {error}") from error
