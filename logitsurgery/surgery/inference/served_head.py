"""What a server's /metrics say about the server's output head."""

from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families


@dataclass(frozen=True)
class ServedHead:
    kind: str  # "rescue", "pruned", "quantized" or "stock"; "unknown" if there are no metrics.
    screened_steps: int = 0  # The three counts are summed over the ranks.
    dense_steps: int = 0
    audit_mismatches: int = 0

    @classmethod
    def of_metrics(cls, text: str | None) -> "ServedHead":
        try:
            families = list(text_string_to_metric_families(text or ""))
        except ValueError:  # A gateway may answer any path with a web page.
            families = []
        if not families:
            return cls("unknown")
        samples = [sample for family in families for sample in family.samples if sample.labels.get("role") == "target"]

        def total(name: str, path: str | None = None) -> int:
            wanted = (f"logitsurgery_{name}", path)
            return int(sum(sample.value for sample in samples if (sample.name, sample.labels.get("path")) == wanted))

        in_use = [sample for sample in samples if sample.name == "logitsurgery_info" and sample.value]
        kind = in_use[0].labels.get("kind", "unknown") if in_use else "stock"
        return cls(kind, total("steps_total", "screen"), total("steps_total", "dense"), total("audit_mismatches_total"))

    def since(self, before: "ServedHead") -> "ServedHead":
        return ServedHead(
            self.kind,
            self.screened_steps - before.screened_steps,
            self.dense_steps - before.dense_steps,
            self.audit_mismatches - before.audit_mismatches,
        )

    def fault(self) -> str | None:
        """Why the counted steps fail a rescued head: an audit mismatch, or no screened step. None if they pass."""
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
