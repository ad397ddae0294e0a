"""Reads from the checkpoints what was tested, and the paths and flags for advised commands."""

import os
from dataclasses import replace

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.marker import KEY
from logitsurgery.surgery.checkpoint.folder import Checkpoint, model_name
from logitsurgery.surgery.checkpoint.origin import original_name, revision_of
from logitsurgery.surgery.checkpoint.saving import CALIBRATION_KEY
from logitsurgery.surgery.checkpoint.step_cost import StepCost
from logitsurgery.surgery.checkpoint.stored_head import StoredHead, open_head
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.verify.evidence import Evidence, Findings, Recipe, Tested
from logitsurgery.surgery.verify.gates import HEAD_GATES, Quality
from logitsurgery.surgery.verify.reference import Original, name_of
from logitsurgery.surgery.verify.scores import FullLogits
from logitsurgery.surgery.verify.scoring import Candidate


def unscored(options: VerifyOptions, name: str, kind: str, findings: Findings) -> Evidence:
    """All that is known of a candidate before it has run."""
    reference = "" if options.reference is None else model_name(options.reference)
    return Evidence(
        candidate=name,
        reference=reference,
        tested=Tested(kind=kind),
        findings=findings,
        quality=Quality(gates=HEAD_GATES),
    )


def with_facts(
    evidence: Evidence,
    options: VerifyOptions,
    candidate: Candidate,
    original: Original,
    checkpoint: Checkpoint | None,
    keepset: str | None,
) -> Evidence:
    """`checkpoint` is the candidate's folder, if that is known, and `keepset` is where its keepset was read from."""
    dtype = candidate.scores.hidden.dtype if isinstance(candidate.scores, FullLogits) else None
    tested = Tested(
        kind=evidence.tested.kind,
        rows=None if candidate.reachable is None else len(candidate.reachable),
        full_vocab=original.vocab_size if isinstance(original, Checkpoint) else original.full_vocab,
        dtype=None if dtype is None else str(dtype).removeprefix("torch."),
        revision=original.revision if isinstance(original, Checkpoint) else None,
    )
    model = original if isinstance(original, Checkpoint) and original.marker is None else None
    cost, head = _cost(model or checkpoint), _head(checkpoint)
    if checkpoint and head:
        tested = _with_head(tested, checkpoint, head, cost)
    recipe = Recipe(
        original=_model_to_prune(model, checkpoint),
        keepset=keepset if isinstance(candidate.reachable, tuple) else None,
        cost=cost,
        prune_flags=("--trust-remote-code",) if options.trust_remote_code else (),
        fill=checkpoint.marker.fill if checkpoint and checkpoint.marker else "-inf",
    )
    return replace(evidence, reference=name_of(options, original), tested=tested, recipe=recipe)


def _with_head(tested: Tested, checkpoint: Checkpoint, head: StoredHead, cost: StepCost | None) -> Tested:
    marker, speedup = checkpoint.marker, None
    is_rescued = tested.kind == "rescue" or bool(marker and marker.rescue)
    if cost:
        speedup = cost.speedup(cost.rescued_head if is_rescued else head.nbytes)
    calibration_tokens = (checkpoint.config.get(KEY) or {}).get(CALIBRATION_KEY)
    return replace(
        tested,
        quantization=marker.quantization if marker else None,
        group_size=head.scheme.weights.group_size if head.scheme else None,
        calibrated=None if calibration_tokens is None else bool(calibration_tokens),
        revision=revision_of(checkpoint) or tested.revision,
        estimated_speedup=speedup,
    )


def _head(checkpoint: Checkpoint | None) -> StoredHead | None:
    """The stored head, or None. A served checkpoint's local copy may lack its weights."""
    try:
        return open_head(checkpoint) if checkpoint else None
    except SurgeryError:
        return None


def _cost(checkpoint: Checkpoint | None) -> StepCost | None:
    head = _head(checkpoint)
    return StepCost.of(checkpoint, head) if checkpoint and head else None


def _model_to_prune(model: Checkpoint | None, checkpoint: Checkpoint | None) -> str | None:
    """The model for advised commands. A model whose own head is quantized can't be rescued or made exact."""
    if model:
        return None if open_head(model).label else model.name
    name = original_name(checkpoint) if checkpoint else None
    is_gone = name is not None and os.path.isabs(name) and not os.path.isdir(name)
    return None if is_gone else name
