"""`prune`: write a checkpoint with a rescued, a pruned or a quantized head, a shorter drafter, or a trimmed model."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.runtime_patch.format.marker import FILLS
from logitsurgery.runtime_patch.heads.demand import LARGEST_TOP_K
from logitsurgery.surgery.checkpoint import trim_map
from logitsurgery.surgery.checkpoint.card import CARD
from logitsurgery.surgery.checkpoint.drafter import find_drafter
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint, is_gguf, open_model
from logitsurgery.surgery.checkpoint.gguf_model import PART
from logitsurgery.surgery.checkpoint.layout import refuse_encoder_decoder
from logitsurgery.surgery.checkpoint.origin import name_in, source_naming
from logitsurgery.surgery.checkpoint.writer import Changes, files_left_behind, write_checkpoint
from logitsurgery.surgery.corpus.corpus import Specs
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.inference.runner import Placement
from logitsurgery.surgery.io.outputs import check_output, refuse_existing
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.io.storage import PathLike
from logitsurgery.surgery.keepset.origin import anchored, folder_of, portable
from logitsurgery.surgery.writers.card import model_card
from logitsurgery.surgery.writers.drafter import plan_drafter
from logitsurgery.surgery.writers.plan import DEFAULT_KEEPSET, Made, Plan, Quantizing, Request, Summary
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

    def __fspath__(self) -> str:
        return self.output


def prune(
    model: PathLike,
    *,
    keepset: PathLike | None = None,
    output: PathLike | None = None,
    trim: bool = False,
    keep_all: bool = False,
    size: int | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    calibration: Specs = (),
    calibration_tokens: int = 32768,
    fields: Sequence[str] = (),
    all_roles: bool = False,
    skip_bad_records: bool = False,
    encoding: str | None = None,
    rescue: bool = False,
    candidates: int | None = None,
    exact_top: int | None = None,
    fill: str = "-inf",
    source_keepset: PathLike | None = None,
    target: PathLike | None = None,
    dry_run: bool = False,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> PruneResult:
    """Write a copy of `model` with a rescued head, or with only the rows of `keepset` (by default `./keepset.json`).

    With `trim`, the tokenizer and the embedding lose the other tokens too. `model` may then be a GGUF file.
    """
    reading = ReadOptions(fields=fields, all_roles=all_roles, skip_bad_records=skip_bad_records, encoding=encoding)
    quantizing = Quantizing(
        scheme=quantize or "", group_size=group_size, symmetric=symmetric,
        calibration=calibration, calibration_tokens=calibration_tokens, reading=reading,
    )  # fmt: skip
    _check_pruning(keepset, keep_all, quantizing, rescue, fill)
    _check_rescuing(rescue, quantize, fill, candidates, exact_top)
    refuse_any(
        (trim and (keep_all or fill != "-inf"), "--trim excludes --keep-all and --fill."),
        (trim and (source_keepset or target), "--trim takes an unpruned model, so no --source-keepset or --target."),
        (trim and is_gguf(model) and (rescue or quantize), f"{_GGUF_TOOLS} Trim it with neither flag."),
    )
    placement = Placement.choose(device, dtype)
    checkpoint = open_model(model, trust_remote_code)
    if isinstance(checkpoint, GgufCheckpoint) and not trim:
        raise SurgeryError(f"{model} holds GGUF weights, which prune can only trim. Pass --trim. {_GGUF_TOOLS}")
    refuse_encoder_decoder(checkpoint)
    folder = _checked_output(output, model, checkpoint, "trimmed" if trim else "pruned")
    # A dry run of an ordinary model reads only tensor headers, so a Hub model's weights are not downloaded.
    if not dry_run or checkpoint.marker or find_drafter(checkpoint):
        checkpoint = checkpoint.with_weights()
    request = Request(
        checkpoint=checkpoint, output=folder, keepset=None if keepset is None else os.fspath(keepset),
        keep_all=keep_all, size=size, quantizing=quantizing if quantize else None, candidates=candidates,
        exact_top=exact_top, fill=fill, source_keepset=source_keepset, target=target, placement=placement,
    )  # fmt: skip
    if isinstance(checkpoint, GgufCheckpoint):
        return _trim_gguf(request, checkpoint, dry_run)
    plan = _plan(request, rescue, trim)
    if dry_run:
        return _result(request, plan, None)
    made = plan.make()
    write_checkpoint(plan.rewrite, _for_handing_on(request, plan, made), folder)
    return _result(request, plan, made)


def _check_pruning(keepset: PathLike | None, keep_all: bool, quantizing: Quantizing, rescue: bool, fill: str) -> None:
    has_scheme_options = quantizing.calibration or quantizing.group_size is not None or not quantizing.symmetric
    refuse_any(
        (keep_all and keepset is not None, "--keep-all and --keepset exclude each other."),
        (keep_all and not quantizing.scheme and not rescue, "--keep-all changes nothing without --quantize."),
        (has_scheme_options and not quantizing.scheme, "--calibration, --group-size and --asymmetric need --quantize."),
        (quantizing.calibration_tokens < 1, f"--calibration-tokens {quantizing.calibration_tokens} must be 1 or more."),
        (fill not in FILLS, f"--fill {fill} is unknown. Use {' or '.join(FILLS)}."),
    )


def _check_rescuing(
    rescue: bool, quantize: str | None, fill: str, candidates: int | None, exact_top: int | None
) -> None:
    refuse_any(
        (rescue and quantize, "--rescue excludes --quantize, because it rescores from the original rows."),
        (rescue and fill != "-inf", "--fill does not apply to --rescue, whose logits are all finite."),
        (candidates is not None and (not rescue or candidates < 1), "--candidates takes 1 or more, with --rescue."),
        (
            exact_top is not None and not (rescue and 1 <= exact_top <= LARGEST_TOP_K),
            f"--exact-top takes 1 to {LARGEST_TOP_K}, with --rescue.",
        ),
    )


def _checked_output(output: PathLike | None, model: PathLike, checkpoint: Checkpoint, ending: str) -> Path:
    folder = _default_output(model, checkpoint, ending) if output is None else Path(output)
    refuse_existing(folder)
    if isinstance(checkpoint, GgufCheckpoint) and (not is_gguf(folder) or PART.fullmatch(folder.name)):
        raise SurgeryError(f"The output {folder} will be a single GGUF file. Name it like small.gguf.")
    if ending == "trimmed" and is_gguf(folder) and not isinstance(checkpoint, GgufCheckpoint):
        raise SurgeryError(f"prune does not convert. To get {folder}, trim the model's GGUF file.")
    check_output(folder, (), checkpoint.folder)
    return folder


def _default_output(model: PathLike, checkpoint: Checkpoint, ending: str) -> Path:
    if checkpoint.revision:
        return Path(f"{checkpoint.name.rpartition('/')[2]}-{ending}")
    folder = Path(model).expanduser()
    if isinstance(checkpoint, GgufCheckpoint):
        part = PART.fullmatch(folder.name)
        return folder.with_name(f"{part[1] if part else folder.stem}-{ending}.gguf")
    if folder.name in ("", ".."):
        folder = checkpoint.folder
    return folder.with_name(f"{folder.name}-{ending}")


def _plan(request: Request, rescue: bool, trim: bool) -> Plan:
    """The one place that picks the kind of folder to write."""
    drafter = find_drafter(request.checkpoint)
    if drafter and trim:
        raise SurgeryError(f"{request.checkpoint.name} is a drafter, which must keep its target's ids. Omit --trim.")
    if trim:
        return plan_trimmed(request, rescue)
    if drafter is None and request.target is not None:
        raise SurgeryError(f"--target is for an EAGLE-3 or DFlash drafter, and {request.checkpoint.name} is neither.")
    if request.size is not None and (drafter or rescue or request.keep_all):
        raise SurgeryError(
            "--size resizes the keepset of a pruned head. It excludes --rescue, --keep-all and drafters."
        )
    if drafter is None:
        return plan_rescued(request) if rescue else plan_pruned(request)
    if rescue:
        raise SurgeryError(
            f"{request.checkpoint.name} is a drafter ({drafter.kind}). To rescue it, serve its target with "
            "LOGITSURGERY_RESCUE=1."
        )
    return plan_drafter(request, drafter)


def _for_handing_on(request: Request, plan: Plan, made: Made) -> Changes:
    """Adds the model card, and makes the paths in the keepset and in a copied trim map relative to their new folder."""
    keepset = made.changes.keepset
    if keepset is not None:
        origin = anchored(keepset["origin"], folder_of(request.keepset or DEFAULT_KEEPSET))
        keepset = {**keepset, "origin": portable(origin, request.output)}
    files = {**made.changes.files, CARD: model_card(request, plan.summary, made, plan.engine_limits)}
    if trim_map.FILE in plan.rewrite.copied and (copied := trim_map.read_trim_map(request.checkpoint)):
        before, after = request.checkpoint.folder, request.output
        source = source_naming(name_in(copied.source, before), copied.source.get("revision"), after)
        corpora = portable(anchored({"sources": copied.corpora}, before), after)["sources"]
        files[trim_map.FILE] = json.dumps(replace(copied, source=source, corpora=corpora).to_json()).encode()
    return replace(made.changes, keepset=keepset, files=files)


def _trim_gguf(request: Request, checkpoint: GgufCheckpoint, dry_run: bool) -> PruneResult:
    plan = plan_trimmed_gguf(request, checkpoint)
    if not dry_run:
        plan.write(request.output)
    return PruneResult(
        **asdict(plan.summary), output=str(request.output), dry_run=dry_run, source=checkpoint.name,
        calibration_tokens=0, rewritten=[], copied=[], warnings=plan.warnings,
    )  # fmt: skip


def _result(request: Request, plan: Plan, made: Made | None) -> PruneResult:
    checkpoint = request.checkpoint
    warnings = [*checkpoint.warnings, *plan.warnings, *plan.engine_limits, *(made.warnings if made else ())]
    left = files_left_behind(checkpoint)
    if left:
        warnings.append(f"Left out {len(left)} files of other copies of the model, such as {', '.join(left[:3])}.")
    return PruneResult(
        **asdict(plan.summary),
        output=str(request.output),
        dry_run=made is None,
        source=checkpoint.name,
        calibration_tokens=made.calibration_tokens if made else 0,
        rewritten=[*plan.rewrite.rewritten, *plan.new_files],
        copied=plan.rewrite.copied,
        warnings=warnings,
    )
