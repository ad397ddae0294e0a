"""What a screened step costs, worked out from the head's shape. Nothing here needs a device."""

from logitsurgery.runtime_patch.kernels.screen import screen_bytes

CUDA_LAUNCHES = 5
# The rows that a state rescores under the whole contract on real models, by the screen's bits.
_RESCORED = {2: 3000, 4: 800}
_RESCORED_OF = 150_000  # A head with more rows than this is taken to rescore the same share of them.
# For each logit, a step writes and reads an fp32 estimate and an int8 level.
_WORKING_BYTES = 2 * (4 + 1)


def typical_rescored(rows: int, bits: int) -> int:
    return _RESCORED[bits] * max(rows, _RESCORED_OF) // _RESCORED_OF


def step_traffic(rows: int, hidden_size: int, row_bytes: float, bits: int, batch: int, rescored: float) -> float:
    """The bytes that a step moves beside its logits, if each state rescores `rescored` rows and shares none of them."""
    return screen_bytes(rows, hidden_size, bits) + batch * (rescored * row_bytes + rows * _WORKING_BYTES)
