"""Classifier-free guidance on a pruned head. Guidance subtracts logits, which turns -inf into NaN, and NaN can win."""

import math
from typing import Any

import torch
from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.marker import Marker


def mended(processors: Any, marker: Marker) -> Any:
    """`generate`'s logits processors, with a repair after each one that may mix logits."""
    with_repairs = type(processors)()
    for processor in processors:
        with_repairs.append(processor)
        kind = type(processor)
        if "Guidance" in kind.__name__ or not kind.__module__.startswith("transformers."):
            with_repairs.append(_Repair(kind.__name__, torch.tensor(marker.keep_ids)))
    return with_repairs


class _Repair:
    """Resets dropped tokens to -inf after a processor. Raises if the processor has spread NaN to kept tokens."""

    def __init__(self, processor: str, keep_ids: Tensor) -> None:
        self.processor, self.keep_ids = processor, keep_ids

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.keep_ids = self.keep_ids.to(scores.device)
        kept = scores[:, self.keep_ids]
        if kept.isnan().any():
            raise SurgeryError(
                f"{self.processor} turned the -inf of this pruned head's dropped tokens into NaN for kept tokens too. "
                "Prune the model with --fill finite."
            )
        # A processor that bans every kept token is forcing a dropped token on purpose.
        is_forced = kept.isneginf().all(1, keepdim=True) & scores.isfinite()
        return scores.where(is_forced.index_fill_(1, self.keep_ids, True), -math.inf)
