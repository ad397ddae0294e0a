"""`bench`: how much faster is each kind of head on this machine?"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.runtime_patch.format.keepset_files import read_keepset
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.surgery.bench.contenders import (
    Contenders,
    build_contenders,
    made_up_states,
    random_weight,
    spaced_ids,
)
from logitsurgery.surgery.bench.decode import DecodeTiming, time_decoding
from logitsurgery.surgery.bench.head import STATES, Agreement, HeadTiming, measure_agreement, time_heads
from logitsurgery.surgery.bench.timing import describe
from logitsurgery.surgery.checkpoint.folder import Checkpoint, open_checkpoint
from logitsurgery.surgery.checkpoint.origin import original_name, revision_of
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.corpus.corpus import Corpus
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.options.fields import PathLike, Specs, takes
from logitsurgery.surgery.options.measuring import BenchOptions
from logitsurgery.surgery.verify.scores import run_body
from logitsurgery.surgery.verify.texts import built_in_windows


@dataclass(frozen=True)
class BenchResult:
    hardware: str
    full_vocab: int
    hidden_size: int
    kept: int
    dtype: str
    head: list[HeadTiming]
    decode: list[DecodeTiming]  # `decode` and `agreement` are empty with `shape`.
    agreement: list[Agreement]
    rescue: str  # Its kernel, its memory and the batch sizes at which it is used.


@takes(BenchOptions)
def bench(options: BenchOptions) -> BenchResult:
    """Time each kind of head for `model`, then decoding; or only the heads, for a `shape` such as "262144x2560".

    K is `size`, or that of `keepset` or of a pruned `model`, or else an eighth of the vocabulary.
    """
    model, size, keepset = options.model, options.size, options.keepset
    parsed = re.fullmatch(r"([1-9]\d*)[xX]([1-9]\d*)", options.shape or "")
    refuse_any(
        ((model is None) == (options.shape is None), "Give either a MODEL or --shape 262144x2560."),
        (options.shape is not None and not parsed, f"--shape {options.shape} must be V x H, such as 262144x2560."),
        (options.corpus and model is None, "--corpus needs a MODEL to run on it."),
        (size is not None and keepset is not None, "--size and --keepset exclude each other."),
        (min(*options.batches, 1) < 1, "--batch must be 1 or more."),
    )
    placement = Placement.choose(options.device, options.dtype or "auto")
    if model is None:
        assert parsed is not None
        run_dtype = placement.dtype if isinstance(placement.dtype, torch.dtype) else torch.bfloat16
        keep_ids, _ = _keep_ids(int(parsed[1]), size, keepset, None)
        weight = random_weight(int(parsed[1]), int(parsed[2]), run_dtype, placement.device)
        contenders = build_contenders(weight, keep_ids, Transform(), options.index)
        return _result(
            contenders,
            _time(
                contenders,
                made_up_states(contenders.weight, contenders.rescue.head, STATES),
                options.batches,
                options.seconds,
            ),
            [],
            [],
        )

    checkpoint, own_ids = _full_model(open_checkpoint(model, options.trust_remote_code))
    keep_ids, are_chosen = _keep_ids(checkpoint.vocab_size, size, keepset, own_ids)
    runner = Runner(checkpoint, placement)
    states, prompt = _real_states(runner, checkpoint, options.corpus)
    contenders = build_contenders(runner.head.module.weight.detach(), keep_ids, runner.head.transform, options.index)
    timings = _time(contenders, states, options.batches, options.seconds)
    # Evenly spaced ids stand in for a keepset's speed, but not for its answers.
    kinds = [
        kind
        for kind in ("rescue", "int4", "index", "pruned")
        if kind in contenders.heads and (are_chosen or kind != "pruned")
    ]
    agreement = measure_agreement(contenders, kinds, states)
    return _result(
        contenders,
        timings,
        time_decoding(runner, contenders, prompt, options.new_tokens, 4 * options.seconds),
        agreement,
    )


def _full_model(checkpoint: Checkpoint) -> tuple[Checkpoint, tuple[int, ...] | None]:
    """The model that has the full head, and the ids that `checkpoint` kept of it."""
    marker = checkpoint.marker
    if marker is None or marker.rescue:
        return checkpoint, marker.keep_ids if marker else None
    way_out = "The full head is the baseline, so bench the original model, with --keepset naming this checkpoint."
    name = original_name(checkpoint)
    if name is None:
        raise SurgeryError(f"Nothing says which model {checkpoint.name} was made from. {way_out}")
    try:
        original = open_checkpoint(name, checkpoint.trust_remote_code, revision_of(checkpoint))
    except SurgeryError as error:
        raise SurgeryError(f"The model that {checkpoint.name} was made from is missing. {way_out} {error}") from error
    return original, marker.keep_ids if marker.drops_tokens else None


def _keep_ids(
    vocab: int, size: int | None, keepset: PathLike | None, own_ids: tuple[int, ...] | None
) -> tuple[tuple[int, ...], bool]:
    """The ids of the pruned heads, and whether they come from a real keepset."""
    ids = read_keepset(keepset, vocab).keep_ids if keepset is not None else own_ids
    if size is not None:
        ids = None
    kept = len(ids) if ids else vocab // 8
    kept = kept if size is None else size
    if not 0 < kept < vocab:
        raise SurgeryError(f"K = {kept} must lie between 1 and {vocab - 1}.")
    return ids or spaced_ids(vocab, kept), bool(ids)


def _real_states(runner: Runner, checkpoint: Checkpoint, corpus: Specs) -> tuple[torch.Tensor, list[int]]:
    """The model's states on the corpus or the built-in prompts, in a seeded random order, and a prompt to decode."""
    vocabulary, context = load_vocabulary(checkpoint), min(256, checkpoint.context_length)
    windows = (
        Corpus(corpus, vocabulary).windows(4 * STATES, context) if corpus else built_in_windows(vocabulary, context)
    )
    states = run_body(runner, windows, "Running the model")
    order = torch.randperm(len(states), generator=torch.Generator().manual_seed(0))
    return states[order[:STATES]].to(runner.device), windows[0].ids[:1]


def _time(contenders: Contenders, states: torch.Tensor, batches: Sequence[int], seconds: float) -> list[HeadTiming]:
    timings = []
    with progress("Timing heads", "timings") as advance:
        for timing in time_heads(contenders, states, batches, seconds):
            timings.append(timing)
            advance(1)
    return timings


def _result(
    contenders: Contenders, timings: list[HeadTiming], decode: list[DecodeTiming], agreement: list[Agreement]
) -> BenchResult:
    weight, rescue = contenders.weight, contenders.rescue
    return BenchResult(
        hardware=describe(weight.device),
        full_vocab=weight.shape[0],
        hidden_size=weight.shape[1],
        kept=contenders.kept,
        dtype=str(weight.dtype).removeprefix("torch."),
        head=timings,
        decode=decode,
        agreement=agreement,
        rescue=f"This is {rescue.head.describe()}"
        if rescue.head
        else f"Rescue takes the dense product, because {rescue.reason}.",
    )
