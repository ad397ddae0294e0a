"""The entry points for transformers, which the package exports."""

from logitsurgery.runtime_patch.engines.transformers.estimates import allow_estimates
from logitsurgery.runtime_patch.engines.transformers.handle import RescueHandle, rescue
from logitsurgery.runtime_patch.engines.transformers.load import load_model

__all__ = ["RescueHandle", "allow_estimates", "load_model", "rescue"]
