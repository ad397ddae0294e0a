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
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.runtime_patch.format.limits import check_vocab, load_json
from logitsurgery.surgery.checkpoint.folder import Checkpoint, model_name, open_checkpoint
from logitsurgery.surgery.checkpoint.origin import open_original
from logitsurgery.surgery.checkpoint.stored_head import open_head
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.notes import read_note, write_note
from logitsurgery.surgery.io.outputs import check_output_file
from logitsurgery.surgery.io.paths import without_folders
from logitsurgery.surgery.io.storage import staged_file
from logitsurgery.surgery.keepset.origin import sources_of
from logitsurgery.surgery.options.fields import PathLike, is_url
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.verify.scores import FullLogits, Scores, TopLogprobs, ask_server, run_body
from logitsurgery.surgery.verify.texts import BUILT_IN, Text, choose_text

FORMAT_VERSION = 2  # Version 1 holds the paths and the hashes that version 2 keeps in a private note.
_SAMPLE = 48  # The whole model is checked against its head on this many tokens.


@dataclass(frozen=True)
class Reference:
    model: str  # The model that gave the tokenizer.
    full_vocab: int
    fingerprint: str
    text: Text
    scores: Scores
    answers: list[list[int]]  # The greedy answers to `text.prompts`.
    body_digest: str | None = None
    sample_hidden: Tensor | None = None  # The hidden states for `sample_ids(text)`.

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
    """The model's body is freed when this returns."""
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
    """Returns the bytes written, since the size of a stream such as /dev/null can't be read afterwards."""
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


Original = Checkpoint | Reference  # A model that is yet to be run, or a recording.


def output_files(options: VerifyOptions) -> tuple[PathLike | None, ...]:
    return options.report, options.save_missed


def open_original_of(options: VerifyOptions, checkpoint: Checkpoint | None) -> Original:
    """The model or the recorded file in `--reference`, or else the model that `checkpoint` was made from."""
    if options.reference is None:
        return checked_original(options, open_original(checkpoint))
    name = model_name(options.reference)
    if is_url(name):
        raise SurgeryError(
            "--reference takes a model or a file. Store a server's with the record command. Only a trimmed model is "
            "compared with a server, and if it is served too, --keepset names it."
        )
    if not Path(name).is_file() and not name.endswith(".safetensors"):
        return checked_original(options, open_checkpoint(name, options.trust_remote_code).with_weights())
    if options.corpus:
        raise SurgeryError(f"{name} holds its own text, so --corpus does not apply. Record that corpus.")
    return read_reference(Path(name))


def checked_original(options: VerifyOptions, model: Checkpoint) -> Checkpoint:
    for output in output_files(options):
        check_output_file(output, (), model.folder)
    if model.marker is None and len(open_head(model)) < model.vocab_size:
        raise SurgeryError(f"{model.name} was itself pruned by PCK-04. Name the original model with --reference.")
    return model


def name_of(options: VerifyOptions, original: Original) -> str:
    return original.name if isinstance(original, Checkpoint) else model_name(options.reference)


def check_same_tokenizer(original: Original, vocabulary: Vocabulary, name: str) -> None:
    if isinstance(original, Checkpoint):
        theirs = (original.name, original.vocab_size, load_vocabulary(original).fingerprint)
    else:
        theirs = (original.model, original.full_vocab, original.fingerprint)
    if theirs[1:] != (vocabulary.size, vocabulary.fingerprint):
        raise SurgeryError(
            f"{name} and the reference, {theirs[0]}, have different tokenizers, so they can't be compared."
        )


def score_reference(
    options: VerifyOptions,
    original: Original,
    vocabulary: Vocabulary,
    keepset: Keepset | None,
    stop_ids: list[int],
    context: int,
    limits_built_in: bool = False,
) -> Reference:
    locations = [source.get("location") for source in sources_of(keepset)] if keepset else []
    for output in output_files(options):
        check_output_file(output, locations)
    if isinstance(original, Reference):
        return original.first(options.max_tokens) if options.max_tokens else original
    text = choose_text(options, original, vocabulary, context, keepset, limits_built_in)
    return from_model(original, vocabulary.fingerprint, text, stop_ids, Placement.choose(options.device, options.dtype))
