"""`prune`: write a checkpoint with a rescued, a pruned or a quantized head, a shorter drafter, or a trimmed model."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint import trim_map
from logitsurgery.surgery.checkpoint.card import CARD
from logitsurgery.surgery.checkpoint.drafter import find_drafter
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint, has_gguf_suffix, open_model
from logitsurgery.surgery.checkpoint.gguf_model import PART
from logitsurgery.surgery.checkpoint.layout import refuse_encoder_decoder
from logitsurgery.surgery.checkpoint.origin import name_in, source_naming
from logitsurgery.surgery.checkpoint.saving import Changes, files_left_behind, write_checkpoint
from logitsurgery.surgery.inference.runner import Placement
from logitsurgery.surgery.io.outputs import check_output, in_hub_cache, refuse_existing
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.keepset.origin import anchored, folder_of, for_sharing, note_of_sources
from logitsurgery.surgery.options.fields import PathLike, takes
from logitsurgery.surgery.options.making import PruneOptions
from logitsurgery.surgery.writers.card import model_card, route_to_gguf
from logitsurgery.surgery.writers.drafter import plan_drafter
from logitsurgery.surgery.writers.plan import (
    DEFAULT_KEEPSET,
    BuiltHead,
    Plan,
    PruneJob,
    Summary,
    check_keepset_exists,
)
from logitsurgery.surgery.writers.pruned import plan_pruned
from logitsurgery.surgery.writers.rescued import plan_rescued
from logitsurgery.surgery.writers.trimmed import plan_trimmed, plan_trimmed_gguf

_GGUF_TOOLS = "A GGUF file is rescued by `logitsurgery run`, and quantized by llama-quantize."


@dataclass(frozen=True, kw_only=True)
class PruneResult(Summary, Readable):
    output: str
    dry_run: bool
    source: str
    calibration_tokens: int
    rewritten: list[str]
    copied: list[str]
    warnings: list[str]
    to_gguf: str | None = None  # For a trimmed folder, the way to a GGUF file.

    def __fspath__(self) -> str:
        return self.output


@takes(PruneOptions)
def prune(options: PruneOptions) -> PruneResult:
    """Write a copy of `model` with a rescued head, or with only the rows of `keepset` (by default `./keepset.json`).

    With `trim`, the tokenizer and the embedding lose the other tokens too. `model` may then be a GGUF file.
    """
    placement = Placement.choose(options.device, options.dtype)
    checkpoint = open_model(options.model, options.trust_remote_code)
    if isinstance(checkpoint, GgufCheckpoint) and not options.trim:
        raise SurgeryError(f"{options.model} holds GGUF weights, which prune can only trim. Pass --trim. {_GGUF_TOOLS}")
    if isinstance(checkpoint, GgufCheckpoint) and (options.rescue or options.quantize):
        raise SurgeryError(f"{_GGUF_TOOLS} Trim it with neither flag.")
    refuse_encoder_decoder(checkpoint)
    if options.trim or not (options.rescue or options.keep_all):
        check_keepset_exists(options.keepset)  # The weights may take long to download.
    folder = _checked_output(options.output, options.model, checkpoint, "trimmed" if options.trim else "pruned")
    # A dry run of an ordinary model reads only tensor headers, so a Hub model's weights are not downloaded.
    if not options.dry_run or checkpoint.marker or find_drafter(checkpoint):
        checkpoint = checkpoint.with_weights()
    job = PruneJob(options=options, checkpoint=checkpoint, output=folder, placement=placement)
    if isinstance(checkpoint, GgufCheckpoint):
        return _trim_gguf(job, checkpoint, options.dry_run)
    plan = _plan(job, options.rescue, options.trim)
    if options.dry_run:
        return _result(job, plan, None)
    built = plan.make()
    write_checkpoint(plan.rewrite, _for_sharing(job, plan, built), folder)
    return _result(job, plan, built)


def _checked_output(output: PathLike | None, model: PathLike, checkpoint: Checkpoint, ending: str) -> Path:
    folder = _default_output(model, checkpoint, ending) if output is None else Path(output)
    refuse_existing(folder)
    if isinstance(checkpoint, GgufCheckpoint) and (not has_gguf_suffix(folder) or PART.fullmatch(folder.name)):
        raise SurgeryError(f"The output {folder} will be a single GGUF file. Name it like small.gguf.")
    if ending == "trimmed" and has_gguf_suffix(folder) and not isinstance(checkpoint, GgufCheckpoint):
        raise SurgeryError(f"prune does not convert. To get {folder}, trim the model's GGUF file.")
    check_output(folder, (), checkpoint.folder)
    return folder


def _default_output(model: PathLike, checkpoint: Checkpoint, ending: str) -> Path:
    if checkpoint.revision:
        return Path(f"{checkpoint.name.rpartition('/')[2]}-{ending}")
    folder = Path(os.path.expanduser(model))
    if in_hub_cache(checkpoint.folder):  # Nothing is written there.
        repository = next((part for part in checkpoint.folder.parts if part.startswith("models--")), folder.name)
        folder = Path(folder.name if isinstance(checkpoint, GgufCheckpoint) else repository.rpartition("--")[2])
    if isinstance(checkpoint, GgufCheckpoint):
        part = PART.fullmatch(folder.name)
        return folder.with_name(f"{part[1] if part else folder.name.removesuffix('.gguf')}-{ending}.gguf")
    if folder.name in ("", ".."):
        folder = checkpoint.folder
    return folder.with_name(f"{folder.name}-{ending}")


def _plan(job: PruneJob, rescue: bool, trim: bool) -> Plan:
    """The one place that picks the kind of folder to write."""
    drafter = find_drafter(job.checkpoint)
    if drafter and trim:
        raise SurgeryError(f"{job.checkpoint.name} is a drafter, which must keep its target's ids. Omit --trim.")
    if trim:
        return plan_trimmed(job, rescue)
    if drafter is None and job.options.target is not None:
        raise SurgeryError(f"--target is for an EAGLE-3 or DFlash drafter, and {job.checkpoint.name} is neither.")
    if job.options.size is not None and drafter:
        raise SurgeryError("--size resizes the keepset of a pruned head. It excludes drafters.")
    if drafter is None:
        return plan_rescued(job) if rescue else plan_pruned(job)
    if rescue:
        raise SurgeryError(
            f"{job.checkpoint.name} is a drafter ({drafter.kind}). To rescue it, serve its target with "
            "LOGITSURGERY_RESCUE=1."
        )
    return plan_drafter(job, drafter)


def _for_sharing(job: PruneJob, plan: Plan, built: BuiltHead) -> Changes:
    """Adds the model card, and moves what is private in the keepset and in a copied trim map into notes."""
    keepset = built.changes.keepset
    if keepset is not None:
        origin = anchored(keepset["origin"], folder_of(job.options.keepset or DEFAULT_KEEPSET))
        keepset = {**keepset, "origin": for_sharing(origin, job.output)}
    files = {**built.changes.files, CARD: model_card(job, plan.summary, built, plan.engine_limits)}
    if trim_map.FILE in plan.rewrite.copied and (copied := trim_map.read_trim_map(job.checkpoint)):
        before, after = job.checkpoint.folder, job.output
        source = source_naming(name_in(copied.source, before), copied.source.get("revision"), after)
        note = note_of_sources(anchored(copied.origin, before), after)
        files[trim_map.FILE] = json.dumps(replace(copied, source=source, origin={"note": note}).to_json()).encode()
    return replace(built.changes, keepset=keepset, files=files)


def _trim_gguf(job: PruneJob, checkpoint: GgufCheckpoint, dry_run: bool) -> PruneResult:
    plan = plan_trimmed_gguf(job, checkpoint)
    if not dry_run:
        plan.write(job.output)
    return PruneResult(
        **asdict(plan.summary), output=str(job.output), dry_run=dry_run, source=checkpoint.name,
        calibration_tokens=0, rewritten=[], copied=[], warnings=plan.warnings,
    )  # fmt: skip


def _result(job: PruneJob, plan: Plan, built: BuiltHead | None) -> PruneResult:
    checkpoint = job.checkpoint
    warnings = [*checkpoint.warnings, *plan.warnings, *plan.engine_limits, *(built.warnings if built else ())]
    left = files_left_behind(checkpoint)
    if left:
        warnings.append(f"Left out {len(left)} files of other copies of the model, such as {', '.join(left[:3])}.")
    return PruneResult(
        **asdict(plan.summary),
        output=str(job.output),
        dry_run=built is None,
        source=checkpoint.name,
        calibration_tokens=built.calibration_tokens if built else 0,
        rewritten=[*plan.rewrite.rewritten, *plan.new_files],
        copied=plan.rewrite.copied,
        warnings=warnings,
        to_gguf=route_to_gguf(checkpoint) if plan.summary.kind == "trimmed" else None,
    )
