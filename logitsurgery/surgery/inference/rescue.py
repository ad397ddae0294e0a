"""The settings with which a model is rescued while it is being tested."""

from dataclasses import replace

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.runtime_patch.heads.settings import RescueSettings, settings_of
from logitsurgery.runtime_patch.kernels.interface import MOST_SEEDS
from logitsurgery.surgery.checkpoint.folder import Checkpoint


def rescue_settings(checkpoint: Checkpoint, rescue: bool, exact_top: int | None) -> RescueSettings | None:
    """None if the model runs on its own head."""
    marker = checkpoint.marker
    if rescue and marker and not marker.rescue:
        raise SurgeryError(f"The head of {checkpoint.name} is pruned or quantized. --rescue needs the source model.")
    if not rescue and not (marker and marker.rescue):
        refuse_any((exact_top is not None, "--exact-top is for a rescued head. Add --rescue."))
        return None
    settings = replace(settings_of(marker), audit=0.0)
    if settings.candidates > MOST_SEEDS:
        return None  # Such a head always takes the dense product.
    return settings if exact_top is None else replace(settings, exact_top=exact_top)
