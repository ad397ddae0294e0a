"""A folder that is run with a rescued head. Its logits are the dense head's, so its sampled tokens are tested."""

from dataclasses import replace

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.stored_head import open_head
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.verify.candidates import pruned
from logitsurgery.surgery.verify.evidence import Evidence
from logitsurgery.surgery.verify.reference import checked_original


def examine(options: VerifyOptions, checkpoint: Checkpoint, settings: RescueSettings) -> Evidence:
    """The folder is unmodified and `--rescue` is set, or its marker asks for rescue."""
    is_unmodified = checkpoint.marker is None
    if checkpoint.is_encoder_decoder and checkpoint.setting("num_mel_bins", "input_feat_per_channel"):
        raise SurgeryError(
            f"{checkpoint.name} takes sound, and verify has only text. To check rescue on your own recordings, "
            "transcribe them with LOGITSURGERY_AUDIT=1."
        )
    if options.rescue and (label := open_head(checkpoint).label):
        raise SurgeryError(f"The head of {checkpoint.name} is already quantized ({label}), so it can't be rescued.")
    original = checked_original(options, checkpoint) if is_unmodified and options.reference is None else None
    evidence = pruned.examine(options, checkpoint, settings, original)
    return replace(evidence, quality=evidence.quality.with_dense_logits())
