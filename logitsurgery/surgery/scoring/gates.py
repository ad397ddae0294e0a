"""The gates. One that can't be computed does not pass, and where there are only bounds it takes the worse."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from logitsurgery.errors import refuse_any
from logitsurgery.surgery.options.shared import Gates
from logitsurgery.surgery.scoring.figures import Figures


@dataclass(frozen=True)
class Gate:
    figure: str
    limit: float | None  # None means that there is no limit.
    value: float | None
    passed: bool
    source: str | None = None  # A trimmed model is gated on each source, and this is its worst.


@dataclass(frozen=True, kw_only=True)
class Limits(Gates):
    listed_only: bool = False  # The gates take what the listed tokens show, which is the better bound.

    def __post_init__(self) -> None:
        refuse_any(
            (not 0 <= self.min_agreement <= 1, f"--min-agreement {self.min_agreement} must be a fraction, like 0.99."),
            (not 0 <= self.max_lost_mass <= 1, f"--max-lost-mass {self.max_lost_mass} must be a fraction, like 0.01."),
            (not self.max_kl >= 0, f"--max-kl {self.max_kl} must be 0 or more."),
            (not self.max_added_bits >= 0, f"--max-added-bits {self.max_added_bits} must be 0 or more, like 0.1."),
            (
                not self.max_token_growth >= 0,
                f"--max-token-growth {self.max_token_growth} must be 0 or more, like 0.1.",
            ),
            (not 0 <= self.max_shattered <= 1, f"--max-shattered {self.max_shattered} must be a fraction, like 0.02."),
            (
                not 0 <= (self.max_copy_misses or 0) <= 1,
                f"--max-copy-misses {self.max_copy_misses} must be a fraction, like 0 or 0.05.",
            ),
        )

    def flags(self) -> list[str]:
        """The flags that ask `verify` for these limits on a checkpoint."""
        flags = []
        for name in (field.name for field in fields(Gates)):
            if getattr(self, name) != getattr(Limits, name):
                flags += [f"--{name.replace('_', '-')}", str(getattr(self, name))]
        return flags

    def judge(self, figures: Figures) -> list[Gate]:
        agreement = figures.top1_agreement
        gates = [
            Gate(
                "top1_agreement",
                self.min_agreement,
                agreement,
                agreement is not None and agreement >= self.min_agreement,
            )
        ]
        for name, limit in (("lost_mass", self.max_lost_mass), ("kl_kept", self.max_kl)):
            value = figures.bounds.get(name, (None, None))[0 if self.listed_only else 1]
            waived = math.isinf(limit)
            gates.append(Gate(name, None if waived else limit, value, waived or (value is not None and value <= limit)))
        if figures.inexact_positions is not None:
            gates.append(Gate("inexact_positions", 0, figures.inexact_positions, figures.inexact_positions == 0))
        return gates

    def judge_trimmed(self, by_source: Mapping[str, Figures]) -> list[Gate]:
        """Each source must pass by itself, because a mean would hide a language that the keepset lacked."""
        gates = []
        for name in ("added_bits", "token_growth", "shattered"):
            values = {source: getattr(figures, name) for source, figures in by_source.items()}
            source, value = max(values.items(), key=lambda item: math.inf if item[1] is None else item[1])
            limit = getattr(self, f"max_{name}")
            passed = math.isinf(limit) or (value is not None and value <= limit)
            gates.append(Gate(name, None if math.isinf(limit) else limit, value, passed, source))
        if self.min_agreement != Limits.min_agreement:  # The default is for models that read the same tokens.
            source = min(by_source, key=lambda source: by_source[source].top1_agreement or 0)
            gates.append(replace(self.judge(by_source[source])[0], source=source))
        return gates

    def judge_copies(self, miss_rate: float | None) -> list[Gate]:
        """This gate exists only if it was asked for."""
        limit = self.max_copy_misses
        if limit is None:
            return []
        return [Gate("copy_miss_rate", limit, miss_rate, miss_rate is not None and miss_rate <= limit)]
