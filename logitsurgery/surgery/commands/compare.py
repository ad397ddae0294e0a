"""`compare`: the quality, speed and memory of every kind of head for one model, and which one to use."""

import gc
import os
from collections.abc import Sequence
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
from logitsurgery.surgery.compare import quality
from logitsurgery.surgery.compare.command_lines import CommandLines
from logitsurgery.surgery.compare.report import write_report
from logitsurgery.surgery.compare.result import ComparedHead, CompareResult, recommend
from logitsurgery.surgery.compare.speed import Speeds, measure_speeds
from logitsurgery.surgery.compare.table import Table
from logitsurgery.surgery.compare.text import Workload, read_workload
from logitsurgery.surgery.compare.trimmed import TrimmedModel, plan_trimmed_models, score_trimmed_models
from logitsurgery.surgery.corpus.corpus import as_list
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.inference.rescue import rescue_settings
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.io.outputs import check_output_file, is_stream
from logitsurgery.surgery.keepset.coverage import STEP
from logitsurgery.surgery.keepset.origin import ranking_of
from logitsurgery.surgery.options.fields import part_of, takes
from logitsurgery.surgery.options.measuring import CompareOptions
from logitsurgery.surgery.scoring.copies import find_copied_values
from logitsurgery.surgery.scoring.damage import SizeCurves
from logitsurgery.surgery.scoring.gates import Limits
from logitsurgery.surgery.scoring.scores import FullLogits, run_body
from logitsurgery.surgery.scoring.tested import Tested, today
from logitsurgery.surgery.scoring.texts import TextOptions
from logitsurgery.surgery.scoring.trimmed import TrimmedQuality


@takes(CompareOptions)
def compare(options: CompareOptions) -> CompareResult:
    """Compare the full head with rescue, quantization and, given a `corpus`, pruning and trimming."""
    text = part_of(options, TextOptions, reading=part_of(options, ReadOptions), prompts=0, always_built_in=True)
    limits = part_of(options, Limits)
    placement = Placement.choose(options.device, options.dtype)
    is_read_once = any(os.fspath(spec) == "-" or is_stream(spec) for spec in as_list(options.corpus))
    refuse_any(
        (is_read_once, "compare reads its corpus twice, so it can't take standard input or a pipe. Name a file."),
    )
    checkpoint = open_checkpoint(options.model, options.trust_remote_code)
    check_output_file(options.report, as_list(options.corpus), checkpoint.folder)
    run_flags = (
        *(("--device", options.device) if options.device else ()),
        *(("--dtype", options.dtype) if options.dtype else ()),
    )
    commands = CommandLines(
        model=checkpoint.name,
        text=text,
        limits=limits,
        run_flags=run_flags,
        trust_remote_code=options.trust_remote_code,
    )
    result = _carry_out(_plan(checkpoint, commands, options.sizes, placement, times_as_stored=options.dtype is None))
    if options.report is not None:
        write_report(result, Path(options.report), as_list(options.corpus))
    return result


@dataclass(frozen=True, kw_only=True)
class _Comparison:
    """Everything that can be known before the model is loaded."""

    checkpoint: Checkpoint
    head: StoredHead
    vocabulary: Vocabulary
    workload: Workload
    sizes: Sequence[int]  # The user asked for these K. If there are none, a few are chosen.
    schemes: list[Scheme]
    trimmed: list[TrimmedModel]
    commands: CommandLines
    placement: Placement
    times_as_stored: bool  # Engines serve a model in its own dtype, though a CPU scores it faster in float32.
    warnings: list[str]


def _plan(
    checkpoint: Checkpoint, commands: CommandLines, sizes: Sequence[int], placement: Placement, times_as_stored: bool
) -> _Comparison:
    name = checkpoint.name
    refuse_encoder_decoder(checkpoint)
    refuse_any(
        (checkpoint.marker, f"The head of {name} was already changed. Give compare the original, or verify this one."),
        (find_drafter(checkpoint), f"{name} is a drafter, which writes no answers. Give compare its target."),
    )
    vocabulary = load_vocabulary(checkpoint)
    workload = read_workload(commands.text, checkpoint, vocabulary)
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
        checkpoint=checkpoint, head=head, vocabulary=vocabulary, workload=workload, sizes=sizes, schemes=schemes,
        trimmed=trimmed, commands=commands, placement=placement, times_as_stored=times_as_stored,
        warnings=[*checkpoint.warnings, *workload.warnings, *left_out],
    )  # fmt: skip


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
        tested=Tested(kind="full", full_vocab=cost.vocab, dtype=dtype, revision=checkpoint.revision, date=today()),
        warnings=warnings,
    )


def _short_sources(heads: list[ComparedHead]) -> list[str]:
    needed = {gate.source: gate.positions_needed for head in heads for gate in head.gates if gate.positions_needed}
    return [
        f"{source} is too short to judge every head. It takes {count:,} positions." for source, count in needed.items()
    ]


def _run_body(plan: _Comparison) -> tuple[quality.Scored, list[TrimmedQuality], list[str]]:
    """Only the head outlives this call. The warning says why it is not rescued, if it is not."""
    runner = Runner(plan.checkpoint, plan.placement, rescue_settings(plan.checkpoint, True))
    text, vocabulary = plan.workload.text, plan.vocabulary
    logits = FullLogits(run_body(runner, text.windows, "Running the model"), runner.head, runner.device)
    scored = quality.score(logits, text, find_copied_values(text, vocabulary), vocabulary.size)
    of_trimmed = score_trimmed_models(runner, plan.checkpoint, vocabulary, scored, plan.trimmed)
    reason = runner.not_rescued_because
    return scored, of_trimmed, [f"Rescue is not offered, because {reason}."] if reason else []


def _heads(
    plan: _Comparison, scored: quality.Scored, of_trimmed: list[TrimmedQuality], cost: StepCost
) -> tuple[list[ComparedHead], Speeds]:
    keepset, limits, head = plan.workload.keepset, plan.commands.limits, scored.logits.head
    stored_dtype = DTYPES[plan.head.weight.dtype]
    pruned, keepsets = {}, []
    if keepset and not plan.checkpoint.setting("norm_head"):  # `prune` refuses to drop rows of such a head.
        curves = quality.size_curves(scored, ranking_of(keepset, cost.vocab))
        sizes = sorted(set(plan.sizes)) or _sizes(curves, len(keepset.keep_ids), len(plan.vocabulary.pieces), limits)
        pruned = {size: quality.of_pruned(curves, size, limits) for size in sizes}
        keepsets = [curves.ranking[:size].tolist() for size in sizes]
    quantized = {scheme: quality.of_quantized(scored, scheme, stored_dtype, limits) for scheme in plan.schemes}

    gc.collect()  # The body is freed before the heads are built.
    weight = head.module.weight.detach().to(stored_dtype if plan.times_as_stored else head.module.weight.dtype)
    speeds = measure_speeds(
        weight, head.transform, scored.logits.hidden, keepsets, [model.ids.kept for model in plan.trimmed]
    )
    stored_bytes = sum(tensor.nbytes for tensor in plan.checkpoint.tensors.values())
    table = Table(
        cost=cost,
        stored_bytes=stored_bytes,
        tied=plan.head.layout.tied,
        speeds=speeds,
        commands=plan.commands,
    )
    heads = [table.full(quality.of_full(scored, limits))]
    if scored.of_rescue:
        heads.append(table.rescue(quality.of_rescue(scored, limits)))
    heads += [table.pruned(size, found) for size, found in pruned.items()]
    heads += [
        table.trimmed(model, quality.of_trimmed(found, limits))
        for model, found in zip(plan.trimmed, of_trimmed, strict=True)
    ]
    return heads + [table.quantized(scheme, found) for scheme, found in quantized.items()], speeds


def _sizes(curves: SizeCurves, least: int, most: int, limits: Limits) -> list[int]:
    """An eighth, a quarter and a half of the vocabulary, and the smallest K that passes."""
    shares = {len(curves.ranking) // parts // STEP * STEP for parts in (8, 4, 2)}
    passing = curves.passing_size(least - 1, min(most, len(curves.ranking) - 1), limits)
    return sorted(size for size in {*shares, passing or 0} if least <= size <= most)
