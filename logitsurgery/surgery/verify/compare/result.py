"""What `compare` returns, whose fields are the keys of `compare --json`, and the rule by which it recommends."""

from collections.abc import Sequence
from dataclasses import dataclass

from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.verify.evidence import Tested
from logitsurgery.surgery.verify.gates import Gate, is_inconclusive

LEAST_GAIN = 1.02  # A smaller gain in decoding is not worth a change.
LARGE_GAIN = 1.15  # A head that changes answers must decode this much faster than the best exact head.


@dataclass(frozen=True, kw_only=True)
class ComparedHead:
    name: str
    passed: bool
    top1_agreement: float | None
    copy_miss_rate: float | None
    decode_speedup: float  # An estimate for one sequence, from `head_speedup` and the head's share of the bytes.
    head_speedup: float
    measured: bool  # If not, this machine has no kernel for the head, and `head_speedup` is the ratio of the bytes.
    lost_mass: float | None
    kl_kept: float | None
    kind: str  # "full", "rescue", "pruned", "trimmed" or "quantized".
    rows: int
    added_bytes: int  # The change in memory from the original model. Negative if memory is saved.
    gates: list[Gate]
    command: str | None  # The command that makes the checkpoint. The full head needs none.
    verify_command: str | None
    stored_bytes: int = 0  # The size of the checkpoint's tensors.
    # A trimmed model needs more tokens for the same text, and its `decode_speedup` is in text per second.
    token_growth: float | None = None
    bits_growth: float | None = None

    @property
    def verdict(self) -> str:
        if self.passed and self.copy_miss_rate:
            return f"within the gates, but miswrites {self.copy_miss_rate:.0%} of copied values"
        return "pass" if self.passed else "too little text" if is_inconclusive(self.gates) else "FAIL"

    @property
    def same_answers(self) -> bool:
        return self.kind in ("full", "rescue")


@dataclass(frozen=True, kw_only=True)
class CompareResult(Readable):
    model: str
    recommended: str
    reason: str
    heads: list[ComparedHead]
    positions: int  # The number of positions that were scored.
    head_share: float  # The head is this share of the bytes that a decode step reads.
    hardware: str
    baseline: str  # The fastest dense product, which stands for the full head.
    tested: Tested
    warnings: list[str]

    @property
    def choice(self) -> ComparedHead:
        return next(head for head in self.heads if head.name == self.recommended)


def recommend(heads: Sequence[ComparedHead]) -> tuple[str, str]:
    """The recommended head's name, and the reason. A head whose speed is only estimated is never recommended."""
    sound = [head for head in heads if head.passed and head.measured]
    gaining = [head for head in sound if head.same_answers and head.decode_speedup >= LEAST_GAIN]
    exact = gaining[0] if gaining else next(head for head in heads if head.kind == "full")
    faster = [
        head
        for head in heads
        if head.measured and not head.same_answers and head.decode_speedup >= LARGE_GAIN * exact.decode_speedup
    ]
    if passing := [head for head in faster if head.passed]:
        best = max(passing, key=lambda head: head.decode_speedup)
        gain = best.decode_speedup / exact.decode_speedup - 1
        return best.name, f"It changes some answers, but passes, and should decode {gain:.0%} faster than {exact.name}."
    reason = "It gives the model's own answers" if gaining else "No head with the same answers gains enough here"
    only_copies = [
        one for one in faster if [gate.figure for gate in one.gates if not gate.passed] == ["copy_miss_rate"]
    ]
    if only_copies:
        return exact.name, (
            f"{reason}. {only_copies[0].name} is faster, but it miswrites values that an answer copies from its "
            "prompt. If your answers copy none, pass --max-copy-misses 1."
        )
    return exact.name, f"{reason}, and no other head that was timed passes and decodes {LARGE_GAIN - 1:.0%} faster."
