"""`compare`: the quality, speed and memory of every kind of head for one model, and which one to use."""

import gc
import os
from dataclasses import dataclass
from pathlib import Path

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.surgery.checkpoint.drafter import find_drafter
from logitsurgery.surgery.checkpoint.folder import Checkpoint, open_checkpoint
from logitsurgery.surgery.checkpoint.layout import refuse_encoder_decoder
from logitsurgery.surgery.checkpoint.quantization import check_quantizable
from logitsurgery.surgery.checkpoint.schemes import SCHEMES, Scheme, choose_scheme
from logitsurgery.surgery.checkpoint.step_cost import StepCost
from logitsurgery.surgery.checkpoint.stored_head import StoredHead, open_head
from logitsurgery.surgery.checkpoint.tensors import DTYPES
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary
from logitsurgery.surgery.corpus.corpus import as_list
from logitsurgery.surgery.inference.rescue import rescue_settings
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.io.outputs import check_output_file, is_stream
from logitsurgery.surgery.keepset.coverage import STEP
from logitsurgery.surgery.keepset.origin import ranking_of
from logitsurgery.surgery.options.fields import takes
from logitsurgery.surgery.options.measuring import CompareOptions
from logitsurgery.surgery.verify.compare.heads import (
    Scored,
    TrimmedModel,
    of_full,
    of_quantized,
    of_rescue,
    plan_trimmed_models,
    score_full_head,
    score_trimmed_models,
    size_curves,
)
from logitsurgery.surgery.verify.compare.report import write_comparison
from logitsurgery.surgery.verify.compare.result import ComparedHead, CompareResult, recommend
from logitsurgery.surgery.verify.compare.speed import Speeds, measure_speeds
from logitsurgery.surgery.verify.compare.table import CommandLines, Table
from logitsurgery.surgery.verify.compare.workload import Workload, read_workload
from logitsurgery.surgery.verify.copies import find_copied_values
from logitsurgery.surgery.verify.evidence import Tested
from logitsurgery.surgery.verify.gates import Quality
from logitsurgery.surgery.verify.scores import FullLogits, run_body
from logitsurgery.surgery.verify.sizes import SizeCurves


@takes(CompareOptions)
def compare(options: CompareOptions) -> CompareResult:
    """Compare the full head with rescue, quantization and, given a `corpus`, pruning and trimming."""
    placement = Placement.choose(options.device, options.dtype)
    is_read_once = any(os.fspath(spec) == "-" or is_stream(spec) for spec in as_list(options.corpus))
    refuse_any(
        (is_read_once, "compare reads its corpus twice, so it can't take standard input or a pipe. Name a file."),
    )
    checkpoint = open_checkpoint(options.model, options.trust_remote_code)
    check_output_file(options.report, as_list(options.corpus), checkpoint.folder)
    result = _carry_out(_plan(options, checkpoint, placement))
    if options.report is not None:
        write_comparison(result, Path(options.report), as_list(options.corpus))
    return result


@dataclass(frozen=True, kw_only=True)
class _Comparison:
    """Everything that can be known before the model is loaded."""

    checkpoint: Checkpoint
    head: StoredHead
    vocabulary: Vocabulary
    workload: Workload
    schemes: list[Scheme]
    trimmed: list[TrimmedModel]
    options: CompareOptions
    placement: Placement
    warnings: list[str]


def _plan(options: CompareOptions, checkpoint: Checkpoint, placement: Placement) -> _Comparison:
    name, sizes = checkpoint.name, options.sizes
    refuse_encoder_decoder(checkpoint)
    refuse_any(
        (checkpoint.marker, f"The head of {name} was already changed. Give compare the original, or verify this one."),
        (find_drafter(checkpoint), f"{name} is a drafter, which writes no answers. Give compare its target."),
    )
    vocabulary = load_vocabulary(checkpoint)
    workload = read_workload(options, checkpoint, vocabulary)
    least, most = len(workload.keepset.keep_ids) if workload.keepset else 1, len(vocabulary.pieces)
    for size in sizes:
        if not least <= size <= most:
            raise SurgeryError(f"--size {size} must lie between the {least} pinned tokens and the tokenizer's {most}.")
    checkpoint = checkpoint.with_weights()
    head = open_head(checkpoint)
    if head.label or len(head) != checkpoint.vocab_size:
        raise SurgeryError(
            f"The head of {name} is already quantized or pruned. Give compare a release with a full one."
        )
    head.check_finite(range(len(head)), range(len(head)), name)
    schemes, left_out = _schemes(checkpoint, head.layout.hidden_size)
    trimmed: list[TrimmedModel] = []
    if workload.keepset:
        trimmed, refused = plan_trimmed_models(checkpoint, vocabulary, workload.keepset, sizes)
        left_out += refused
    return _Comparison(
        checkpoint=checkpoint,
        head=head,
        vocabulary=vocabulary,
        workload=workload,
        schemes=schemes,
        trimmed=trimmed,
        options=options,
        placement=placement,
        warnings=[*checkpoint.warnings, *workload.warnings, *left_out],
    )


def _schemes(checkpoint: Checkpoint, hidden_size: int) -> tuple[list[Scheme], list[str]]:
    """The schemes that `prune` would accept, and why it would refuse the others."""
    try:
        check_quantizable(checkpoint)
    except SurgeryError as error:
        return [], [f"Quantization is not offered. {error}"]
    schemes, reasons = [], []
    for name in SCHEMES:
        try:
            schemes.append(choose_scheme(name, hidden_size))
        except SurgeryError as error:
            reasons.append(f"{name} is not offered. {error}")
    return schemes, reasons


def _carry_out(plan: _Comparison) -> CompareResult:
    checkpoint, text, cost = plan.checkpoint, plan.workload.text, StepCost.of(plan.checkpoint, plan.head)
    scored, of_trimmed, not_rescued = _run_body(plan)
    heads, speeds = _heads(plan, scored, of_trimmed, cost)
    recommended, reason = recommend(heads)
    positions, dtype = int(text.gated.sum()), str(scored.logits.hidden.dtype).removeprefix("torch.")
    warnings = [*plan.warnings, *not_rescued, *_short_sources(heads)]
    if scored.of_rescue and speeds.screen_bytes is None:
        warnings.append("On this machine rescue is no faster than the full head, so it would step aside.")
    return CompareResult(
        model=checkpoint.name,
        recommended=recommended,
        reason=reason,
        heads=heads,
        positions=positions,
        head_share=cost.head / (cost.head + cost.body),
        hardware=speeds.hardware,
        baseline=speeds.baseline,
        tested=Tested(kind="full", full_vocab=cost.vocab, dtype=dtype, revision=checkpoint.revision),
        warnings=warnings,
    )


def _short_sources(heads: list[ComparedHead]) -> list[str]:
    needed = {gate.source: gate.positions_needed for head in heads for gate in head.gates if gate.positions_needed}
    return [
        f"{source} is too short to judge every head. It takes {count:,} positions." for source, count in needed.items()
    ]


def _run_body(plan: _Comparison) -> tuple[Scored, list[Quality], list[str]]:
    """Scores the full and trimmed heads, and returns any warning on why rescue is not offered. Frees the body."""
    runner = Runner(plan.checkpoint, plan.placement, rescue_settings(plan.checkpoint, True))
    text, vocabulary = plan.workload.text, plan.vocabulary
    logits = FullLogits(run_body(runner, text.windows, "Running the model"), runner.head, runner.device)
    scored = score_full_head(logits, text, find_copied_values(text, vocabulary), vocabulary.size)
    of_trimmed = score_trimmed_models(plan.options, runner, plan.checkpoint, vocabulary, scored, plan.trimmed)
    reason = runner.not_rescued_because
    return scored, of_trimmed, [f"Rescue is not offered, because {reason}."] if reason else []


def _heads(
    plan: _Comparison, scored: Scored, of_trimmed: list[Quality], cost: StepCost
) -> tuple[list[ComparedHead], Speeds]:
    keepset, options, head = plan.workload.keepset, plan.options, scored.logits.head
    stored_dtype = DTYPES[plan.head.weight.dtype]
    pruned, keepsets = {}, []
    if keepset and not plan.checkpoint.setting("norm_head"):  # `prune` refuses to drop rows of such a head.
        curves = size_curves(scored, ranking_of(keepset, cost.vocab))
        sizes = sorted(set(options.sizes)) or _sizes(
            curves, len(keepset.keep_ids), len(plan.vocabulary.pieces), options
        )
        pruned = {size: curves.quality(size) for size in sizes}
        keepsets = [curves.ranking[:size].tolist() for size in sizes]
    quantized = {scheme: of_quantized(scored, scheme, stored_dtype) for scheme in plan.schemes}

    gc.collect()  # The body is freed before the heads are built.
    # Engines serve a model in its own dtype, though a CPU scores it faster in float32.
    weight = head.module.weight.detach().to(head.module.weight.dtype if options.dtype else stored_dtype)
    speeds = measure_speeds(
        weight, head.transform, scored.logits.hidden, keepsets, [model.ids.kept for model in plan.trimmed]
    )
    stored_bytes = sum(tensor.nbytes for tensor in plan.checkpoint.tensors.values())
    table = Table(
        cost=cost,
        stored_bytes=stored_bytes,
        tied=plan.head.layout.tied,
        speeds=speeds,
        commands=CommandLines(model=plan.checkpoint.name, options=options),
    )
    heads = [table.full(of_full(scored))]
    if scored.of_rescue:
        heads.append(table.rescue(of_rescue(scored)))
    heads += [table.pruned(size, found) for size, found in pruned.items()]
    heads += [table.trimmed(model, found) for model, found in zip(plan.trimmed, of_trimmed, strict=True)]
    return heads + [table.quantized(scheme, found) for scheme, found in quantized.items()], speeds


def _sizes(curves: SizeCurves, least: int, most: int, options: CompareOptions) -> list[int]:
    """An eighth, a quarter and a half of the vocabulary, and the smallest K that passes."""
    shares = {len(curves.ranking) // parts // STEP * STEP for parts in (8, 4, 2)}
    passing = curves.passing_size(least - 1, min(most, len(curves.ranking) - 1), options)
    return sorted(size for size in {*shares, passing or 0} if least <= size <= most)
