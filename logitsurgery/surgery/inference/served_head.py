"""What a server's /metrics say about its head."""

import re
from dataclasses import dataclass

_SAMPLE = re.compile(r"^logitsurgery_(\w+)\{(.*)\} (\S+)", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="([^"]*)"')


@dataclass(frozen=True)
class ServedHead:
    kind: str  # "rescue", "pruned", "quantized" or "stock"; "unknown" if there are no metrics.
    screened_steps: int = 0  # The three counts are summed over the ranks.
    dense_steps: int = 0
    audit_mismatches: int = 0

    @classmethod
    def of_metrics(cls, text: str | None) -> "ServedHead":
        if text is None or not re.search(r"^(# TYPE|logitsurgery_)", text, re.MULTILINE):
            return cls("unknown")
        found = [(name, dict(_LABEL.findall(labels)), float(value)) for name, labels, value in _SAMPLE.findall(text)]
        samples = [sample for sample in found if sample[1].get("role") == "target"]

        def total(wanted: str, path: str | None = None) -> int:
            return int(sum(value for name, labels, value in samples if (name, labels.get("path")) == (wanted, path)))

        kind = next(
            (labels.get("kind", "unknown") for name, labels, value in samples if name == "info" and value), "stock"
        )
        return cls(kind, total("steps_total", "screen"), total("steps_total", "dense"), total("audit_mismatches_total"))

    def since(self, before: "ServedHead") -> "ServedHead":
        return ServedHead(
            self.kind,
            self.screened_steps - before.screened_steps,
            self.dense_steps - before.dense_steps,
            self.audit_mismatches - before.audit_mismatches,
        )

    def fault(self) -> str | None:
        """What these steps show to be wrong with a rescued head, or untested."""
        if self.audit_mismatches:
            return f"The server's audit found {self.audit_mismatches} mismatches meanwhile."
        if self.kind == "rescue" and not self.screened_steps:
            return (
                "The screen served none of these requests, so nothing about it was tested. The server's log says why."
            )
        return None

    def __str__(self) -> str:
        if self.kind == "rescue":
            steps = self.screened_steps + self.dense_steps
            return (
                f"Its head is rescued, and the screen served {self.screened_steps:,} of its {steps:,} steps meanwhile."
            )
        if self.kind == "unknown":
            return "It has no /metrics, so nothing says whether its head is changed."
        return "Its /metrics show no changed head." if self.kind == "stock" else f"Its head is {self.kind}."
