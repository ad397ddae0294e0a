"""The one buffer through which the launches of a CUDA step pass their results, and the constants that they share.

The workspace is an fp32 tensor. It holds a *record* for each state, and then room for `Step.sampling_table`. The first
constants here are the offsets of a record's fields, in 4-byte words.

The Triton kernels name their sizes alike. M counts the states, H their columns, and D is `Basis.width`. V counts the
head's rows, and N the same padded to whole tiles. RECORD is the length of a record. None of these but M
depends on a request, and M is a run-time value. So no request makes Triton compile.
"""

import zlib

import triton.language as tl

from logitsurgery.runtime_patch.kernels import basis, interface, noise, sampling, screen

TEMPERATURE, TOP_K, TOP_P, MIN_P, TOP_P_ORDER, PROBE_ROW = map(tl.constexpr, range(6))  # As in `Step.sampling_table`.
REST_LENGTH, LEAD_LENGTH = tl.constexpr(6), tl.constexpr(7)  # As in `Estimates.lengths`.
LARGEST = tl.constexpr(8)  # The state's largest absolute value. It is infinite if any value is NaN.
SHARED = tl.constexpr(9)  # The state's product with the mean row.
CODE_STEP = tl.constexpr(10)  # The value of one of the state's codes.
CODE_SUM = tl.constexpr(11)  # The sum of the state's codes.
LEAD_UNIT = tl.constexpr(12)  # The largest absolute value of the state's lead.
LISTED = tl.constexpr(13)  # int32. The length of a draw's list.
LEAD = tl.constexpr(16)  # [16] The state's lead, divided by LEAD_UNIT.
PROJECTIONS = tl.constexpr(32)  # [17] The state's products with `Basis.lead`, for the first launch alone.
SEEDS = tl.constexpr(64)  # [Step.seeds] int64. The seeds' exact logits, or -inf where there are too few, as keys.
# [GROUPS] int64. Each group's best row so far, as `key_of` gives it.
KEYS = tl.constexpr(SEEDS.value + 2 * interface.MOST_SEEDS)
STATE = tl.constexpr(KEYS.value + 2 * interface.GROUPS)  # [D] An aligned copy of the state, in its own dtype.
# At STATE + D are the state's codes, in int8 and padded with zeros to 2 D bytes. Until those are
# written, the first launch keeps the state's [D] rest there.
# At STATE + 2 D are its [N] estimates.
# At STATE + 2 D + N is room for a draw's list: [N] int64 keys of exact logits.

NO_KEY = tl.constexpr(-(2**63) + 1)
NO_LOGIT = tl.constexpr(-0x7F800001 * 2**32 + 0x7FFFFFFF)  # The key of token 0 with a logit of -inf.
INFINITY, LARGEST_FLOAT = tl.constexpr(float("inf")), tl.constexpr(3.4e38)
UNRANKED, EXACT = tl.constexpr(interface.UNRANKED), tl.constexpr(interface.EXACT)
PROBE = tl.constexpr(interface.PROBE)
DIRECTIONS, SIDE, ROUNDS = tl.constexpr(basis.LEAD), tl.constexpr(basis.SIDE), tl.constexpr(basis.ROUNDS)
ROW_TILE = tl.constexpr(screen.ROW_TILE)
SIGMAS = tl.constexpr(interface.SIGMAS)
GROUPS, SAMPLING_FIELDS = tl.constexpr(interface.GROUPS), tl.constexpr(interface.SAMPLING_FIELDS)
AFTER_MIN_P = tl.constexpr(sampling.AFTER_MIN_P)
EXPONENTIAL, VLLM_MURMUR = (
    tl.constexpr(int(kind)) for kind in (noise.NoiseKind.EXPONENTIAL, noise.NoiseKind.VLLM_MURMUR)
)
TO_FLOAT16, BIAS_IS_LATER = tl.constexpr(2), tl.constexpr(4)  # See `rounding_mode`.
# With a top-p, a draw lists the tokens down to this far below the depth that its seeds ask for.
MARGIN = tl.constexpr(0.25)
# The warps of a launch that multiplies a matrix by one state. Each warp takes a part of the product.
PARTS = tl.constexpr(8)
COPIES = tl.constexpr(8)  # A tensor core multiplies by at least this many vectors, so it gets copies of a single one.
AT_ONCE = tl.constexpr(16)  # Rows that a program rescores side by side. A tensor core takes no fewer.
SCANNED = tl.constexpr(1024)  # Rows that one program looks through.

# The kernels read these constants as attributes of this module, since Triton checks plain globals at every launch. It
# leaves attributes out of the key of its cache on disk, so each kernel takes this checksum of them as an argument.
CONSTANTS = zlib.crc32(repr([item for item in globals().items() if isinstance(item[1], tl.constexpr)]).encode())


def record_length(width: int, padded_rows: int) -> int:
    return STATE.value + 2 * width + 3 * padded_rows


def rounding_mode(step: interface.Step) -> int:
    """The place in `DTYPES` of a logit's dtype, plus BIAS_IS_LATER if the product is rounded before the bias."""
    return interface.DTYPES.index(step.rounds_to or step.dtype) + BIAS_IS_LATER.value * (step.rounds_to is not None)
