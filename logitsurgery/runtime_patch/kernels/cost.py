"""What a screened step costs, worked out from the head's shape. Nothing here needs a device."""

from logitsurgery.runtime_patch.kernels.screen import screen_bytes

CUDA_LAUNCHES = 5
# The rows that a state rescores on real models, by the screen's bits: to draw a token, and to certify a top 20.
_RESCORED = {2: 150, 4: 50}
_RESCORED_FOR_TOP_K = {2: 1500, 4: 400}
_RESCORED_OF = 150_000  # A head with more rows than this is taken to rescore proportionally more.
_REFINED = 0.05  # The share of rows whose second plane a state reads.
_WORKING_BYTES = 2 * 4  # For each logit, a step writes and reads an fp32 estimate.


def typical_rescored(rows: int, bits: int, draws: bool = True) -> int:
    return (_RESCORED if draws else _RESCORED_FOR_TOP_K)[bits] * max(rows, _RESCORED_OF) // _RESCORED_OF


def step_traffic(rows: int, hidden_size: int, row_bytes: float, bits: int, batch: int, rescored: float) -> float:
    """The bytes that a step moves to draw its tokens, if each state rescores `rescored` rows of its own."""
    return screen_bytes(rows, hidden_size, bits) + batch * (rescored * row_bytes + rows * _WORKING_BYTES)


def cpu_step_bytes(rows: int, hidden_size: int, row_bytes: float, batch: int) -> float:
    """The bytes that a CPU step reads: the first plane, and per state a part of the second and some of the head."""
    first, both = (screen_bytes(rows, hidden_size, bits) for bits in (1, 2))
    rescored = batch * min(typical_rescored(rows, 2), rows // 16)
    return first + (both - first) * min(1, batch * _REFINED) + rescored * row_bytes
