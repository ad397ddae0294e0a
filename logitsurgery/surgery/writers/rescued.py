"""A rescued checkpoint: the source's own weights, and a marker that asks for a screen to be built at load."""

from dataclasses import dataclass

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.runtime_patch.format.marker import DEFAULT_EXACT_TOP, Marker, RescueSpec
from logitsurgery.runtime_patch.kernels.interface import MOST_SEEDS
from logitsurgery.runtime_patch.kernels.screen import screen_bytes
from logitsurgery.surgery.checkpoint.origin import source_field
from logitsurgery.surgery.checkpoint.saving import Changes, Rewrite, Tensors, patched_config
from logitsurgery.surgery.checkpoint.stored_head import StoredHead, open_rows
from logitsurgery.surgery.writers.plan import BuiltHead, Plan, PruneJob, Summary, load_keepset

DEFAULT_CANDIDATES = 32


@dataclass(frozen=True, kw_only=True)
class RescuedPlan(Plan):
    head: StoredHead
    keepset: Keepset | None
    marker: Marker

    def make(self) -> BuiltHead:
        checkpoint, every_row = self.rewrite.checkpoint, range(len(self.head))
        self.head.check_finite(every_row, every_row, checkpoint.name)
        tensors: Tensors = {}
        if self.rewrite.removed:
            tensors = {f"{self.marker.head}.{suffix}": tensor for suffix, tensor in self.head.layout.tensors.items()}
        return BuiltHead(
            Changes(
                tensors,
                patched_config(checkpoint.config, self.marker),
                self.keepset.to_json() if self.keepset else None,
            )
        )


def plan_rescued(job: PruneJob) -> RescuedPlan:
    checkpoint = job.checkpoint
    head, _ = open_rows(checkpoint, job.source_keepset)
    if head.label:
        raise SurgeryError(
            f"The head of {checkpoint.name} is already quantized ({head.label}), and --rescue needs its original "
            "rows. Use a release whose head is dense."
        )
    if len(head) != checkpoint.vocab_size:
        raise SurgeryError(f"--rescue needs every original row, and the head of {checkpoint.name} is pruned.")
    keepset, warnings = _always_exact(job)
    spec = RescueSpec(job.candidates or DEFAULT_CANDIDATES, exact_top=job.exact_top or DEFAULT_EXACT_TOP)
    if spec.candidates > MOST_SEEDS:
        warnings.append(
            f"With more than {MOST_SEEDS} candidates every step takes the dense product, so none is faster."
        )
    kept = keepset.keep_ids if keepset else ()
    marker = Marker(
        kept, checkpoint.vocab_size, head.layout.head, rescue=spec, source=source_field(checkpoint, job.output)
    )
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
    return RescuedPlan(summary=summary, rewrite=rewrite, warnings=warnings, head=head, keepset=keepset, marker=marker)


def _always_exact(job: PruneJob) -> tuple[Keepset | None, list[str]]:
    """Rescue needs no keepset. If one is named, its rows are rescored at every step."""
    if job.keepset is None:
        return None, []
    vocab = job.checkpoint.vocab_size
    keepset, _, warnings = load_keepset(job.keepset, job.checkpoint, vocab)
    if len(keepset.keep_ids) == vocab:
        raise SurgeryError("The keepset makes every row exact, so --rescue has nothing to do. Omit --keepset.")
    warnings.append(
        f"The {len(keepset.keep_ids):,} rows of {job.keepset} are rescored at every step, which "
        "is slower, and the top tokens are exact without them."
    )
    return keepset, warnings
