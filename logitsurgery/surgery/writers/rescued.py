"""A rescued checkpoint: the source's own weights, and a marker that asks for a screen to be built at load."""

from dataclasses import dataclass

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.marker import Marker, RescueSpec
from logitsurgery.runtime_patch.kernels.screen import screen_bytes
from logitsurgery.surgery.checkpoint.saving import Changes, Rewrite, Tensors, patched_config
from logitsurgery.surgery.checkpoint.stored_head import StoredHead, open_rows
from logitsurgery.surgery.writers.plan import BuiltHead, Plan, PruneJob, Summary


@dataclass(frozen=True, kw_only=True)
class RescuedPlan(Plan):
    head: StoredHead
    marker: Marker

    def make(self) -> BuiltHead:
        checkpoint, every_row = self.rewrite.checkpoint, range(len(self.head))
        self.head.check_finite(every_row, every_row, checkpoint.name)
        tensors: Tensors = {}
        if self.rewrite.removed:
            tensors = {f"{self.marker.head}.{suffix}": tensor for suffix, tensor in self.head.layout.tensors.items()}
        return BuiltHead(Changes(tensors, patched_config(checkpoint.config, self.marker), None))


def plan_rescued(job: PruneJob) -> RescuedPlan:
    checkpoint = job.checkpoint
    head, _ = open_rows(checkpoint, job.options.source_keepset)
    if head.label:
        raise SurgeryError(
            f"The head of {checkpoint.name} is already quantized ({head.label}), and --rescue needs its original "
            "rows. Use a release whose head is dense."
        )
    if len(head) != checkpoint.vocab_size:
        raise SurgeryError(f"--rescue needs every original row, and the head of {checkpoint.name} is pruned.")
    marker = Marker((), checkpoint.vocab_size, head.layout.head, rescue=RescueSpec(), source=job.source)
    # A rescued checkpoint of format 1 stores only its kept rows as the head, so it gets the whole head back.
    is_format_1 = checkpoint.marker is not None and checkpoint.marker.replaces_head
    removed = set(filter(head.layout.owns, checkpoint.tensors)) if is_format_1 else set()
    summary = Summary(
        kind=marker.kind,
        head=marker.head,
        kept=marker.kept,
        full_vocab=marker.full_vocab,
        head_bytes_before=head.nbytes,
        head_bytes_after=head.nbytes,
        rescue_bytes=screen_bytes(len(head), head.layout.hidden_size),
        added_bytes=head.nbytes - sum(checkpoint.tensors[name].nbytes for name in removed) if removed else 0,
    )
    rewrite = Rewrite(checkpoint, removed, adds_tensors=is_format_1)
    warnings = ["The keepset is not used: a rescued head keeps every token."] if job.options.keepset else []
    return RescuedPlan(summary=summary, rewrite=rewrite, warnings=warnings, head=head, marker=marker)
