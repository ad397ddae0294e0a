"""The one buffer through which the five launches of a CUDA step pass their results, and the constants that they share.

The workspace is an fp32 tensor. It holds a *record* for each state, and then room for `Step.requests`. The first
constants here are the offsets of a record's fields, in 4-byte words.

The Triton kernels name their sizes alike. M counts the states, H their columns, and D is `Basis.width`. V counts the
head's rows, and N the same padded to whole tiles. GROUPS is `Step.groups`, and RECORD the length of a record. None of
these but M depends on a request, and M is a run-time value. So no request makes Triton compile.
"""

import zlib

import triton.language as tl

from logitsurgery.runtime_patch.kernels import basis, interface, screen

TOP_K, TEMPERATURE, TOLERANCE, PROBE_ROW = (tl.constexpr(offset) for offset in range(4))  # As in `Step.requests`.
REST_LENGTH, LEAD_LENGTH = tl.constexpr(4), tl.constexpr(5)  # As in `Estimates.lengths`.
LARGEST = tl.constexpr(6)  # The state's largest absolute value. It is infinite if any value is NaN.
SHARED = tl.constexpr(7)  # The state's product with the mean row.
CODE_STEP = tl.constexpr(8)  # The value of one of the state's codes.
CODE_SUM = tl.constexpr(9)  # The sum of the state's codes.
LEAD_UNIT = tl.constexpr(10)  # The largest absolute value of the state's lead.
LEAD = tl.constexpr(16)  # [16] The state's lead, divided by LEAD_UNIT.
PROJECTIONS = tl.constexpr(32)  # [17] The state's products with `Basis.lead`, for the first launch alone.
HARMS = tl.constexpr(64)  # [64] int64, in fixed point. The harm at each of the 32 levels, and next the total mass.
SEEDS = tl.constexpr(192)  # [Step.seeds] The seeds' exact logits, or -inf where there are too few.
# [GROUPS] int64. Each group's best row so far, as `key_of` gives it.
KEYS = tl.constexpr(SEEDS.value + interface.MOST_SEEDS)
STATE = tl.constexpr(KEYS.value + 4 * interface.MOST_SEEDS)  # [D] An aligned copy of the state, in its own dtype.
# At STATE + D are the state's codes, in int8 and padded with zeros to 2 D bytes. Until those are
# written, the first launch keeps the state's [D] rest there.
# At STATE + 2 D are its [N] estimates.
# At STATE + 2 D + N are its rows' [N] levels, in int8.

NO_KEY = tl.constexpr(-(2**63) + 1)
INFINITY = tl.constexpr(float("inf"))
UNRANKED, EXACT = tl.constexpr(interface.UNRANKED), tl.constexpr(interface.EXACT)
PROBE = tl.constexpr(interface.PROBE)
DIRECTIONS, SIDE, ROUNDS = tl.constexpr(basis.LEAD), tl.constexpr(basis.SIDE), tl.constexpr(basis.ROUNDS)
ROW_TILE = tl.constexpr(screen.ROW_TILE)
SIGMAS = tl.constexpr(interface.SIGMAS)
LEVELS = tl.constexpr(interface.LEVELS)
CHOSEN, NEVER = tl.constexpr(127), tl.constexpr(-1)  # The levels of rows that are rescored, or not, at any tolerance.
FIXED_POINT = tl.constexpr(2.0**36)  # A harm or a mass of 1, as an integer.
PARTS = tl.constexpr(
    8
)  # The warps of a launch that multiplies a matrix by one state. Each takes a part of the product.
COPIES = tl.constexpr(8)  # A tensor core multiplies by at least this many vectors, so it gets copies of a single one.
AT_ONCE = tl.constexpr(16)  # Rows that a program rescores side by side. A tensor core takes no fewer.
GRADED = tl.constexpr(2048)  # Rows that one program of `_grade` takes.
SCANNED = tl.constexpr(1024)  # Rows that one program of `_rescore` looks through.

# The kernels read these constants as attributes of this module, since Triton checks plain globals at every launch. It
# leaves attributes out of the key of its cache on disk, so each kernel takes this checksum of them as an argument.
CONSTANTS = zlib.crc32(repr([item for item in globals().items() if isinstance(item[1], tl.constexpr)]).encode())


def record_length(width: int, padded_rows: int) -> int:
    return STATE.value + 2 * width + padded_rows + padded_rows // 4
