"""The reference: what the original model says about some text, from a local model, a server or a recorded file."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from logitsurgery.errors import SurgeryError, check_format_version
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.storage import staged_file
from logitsurgery.surgery.verify.scoring.scores import Computed, Listed, Scores, ask_server, run_body
from logitsurgery.surgery.verify.scoring.texts import Text

FORMAT_VERSION = 1
_SAMPLE = 48  # tokens


@dataclass(frozen=True)
class Reference:
    model: str  # where its tokenizer came from
    full_vocab: int
    fingerprint: str
    text: Text
    scores: Scores
    answers: list[list[int]]  # greedy, for `text.prompts`
    body_digest: str | None = None
    sample_hidden: Tensor | None = None  # for `sample_ids(text)`


def sample_ids(text: Text) -> list[int]:
    return text.windows[0].ids[:_SAMPLE]


def from_model(
    source: Checkpoint, fingerprint: str, text: Text, stop_ids: list[int], placement: Placement
) -> Reference:
    """Only the head outlives this call."""
    runner = Runner(source, placement)
    scores = Computed(run_body(runner, text.windows, "Running the reference"), runner.head, runner.device)
    answers = runner.greedy(text.prompts, text.new_tokens, stop_ids)
    return Reference(
        source.name, source.vocab_size, fingerprint, text, scores, answers, None, runner.hidden(sample_ids(text))
    )


def from_server(
    server: Server, source: Checkpoint, fingerprint: str, text: Text, stop_ids: list[int], top: int
) -> Reference:
    scores = ask_server(server, text.windows, top, decode_steps=False)
    answers = server.greedy(text.prompts, text.new_tokens, stop_ids)
    return Reference(source.name, source.vocab_size, fingerprint, text, scores, answers)


def write_reference(reference: Reference, path: Path) -> None:
    assert isinstance(reference.scores, Listed)
    text, windows = reference.text, reference.text.windows
    sources = list(dict.fromkeys(window.source for window in windows))
    header = {
        "format": "reference",
        "format_version": FORMAT_VERSION,
        "model": reference.model,
        "full_vocab": reference.full_vocab,
        "tokenizer_fingerprint": reference.fingerprint,
        "body_digest": reference.body_digest,
        "sources": sources,
        "locations": text.locations,
        "greedy": {"new_tokens": text.new_tokens, "prompts": text.prompts, "answers": reference.answers},
    }
    tensors = {
        "token_ids": torch.tensor([token for window in windows for token in window.ids], dtype=torch.int32),
        "scored": torch.from_numpy(np.concatenate([window.mask for window in windows])),
        "windows": torch.tensor([[len(window.ids), sources.index(window.source), window.key] for window in windows]),
        **{name: tensor.contiguous() for name, tensor in reference.scores.tensors().items()},
    }
    with staged_file(path) as partial:
        try:
            save_file(tensors, partial, {"logitsurgery": json.dumps(header, separators=(",", ":"))})
        except SafetensorError as error:
            raise SurgeryError(f"Can't write {path}: {error}") from error


def read_reference(path: Path) -> Reference:
    try:
        with safe_open(path, "pt") as file:
            header, names = json.loads(file.metadata()["logitsurgery"]), file.keys()
            if header["format"] != "reference":
                raise SurgeryError(f"{path} holds {header['format']}, not a reference.")
            check_format_version(header["format_version"], FORMAT_VERSION, str(path))
            tensors = {name: file.get_tensor(name) for name in names}
        lengths, sources, keys = tensors.pop("windows").T.tolist()
        columns = (tensors.pop("token_ids").split(lengths), tensors.pop("scored").split(lengths), sources, keys)
        windows = [
            Document(ids.tolist(), scored.numpy(), header["sources"][source], key)
            for ids, scored, source, key in zip(*columns, strict=True)
        ]
        if {len(tensor) for tensor in tensors.values()} != {sum(len(window.positions) for window in windows)}:
            raise ValueError("its logprobs and its text differ in length")
        greedy = header["greedy"]
        text = Text(windows, greedy["prompts"], greedy["new_tokens"], header["locations"])
        identity = (header["model"], header["full_vocab"], header["tokenizer_fingerprint"])
        return Reference(*identity, text, Listed(**tensors), greedy["answers"], header["body_digest"])
    except SurgeryError:
        raise
    except (OSError, SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise SurgeryError(f"Can't read {path} as a reference from `logitsurgery record`: {error}") from error
