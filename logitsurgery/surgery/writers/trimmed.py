"""A trimmed model: an ordinary folder or GGUF file whose tokenizer, embedding and head have only the kept tokens."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from gguf import GGUFValueType

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.kernels.screen import screen_bytes
from logitsurgery.surgery.checkpoint import trim_map
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint, as_checkpoint
from logitsurgery.surgery.checkpoint.gguf_file import Field, write_gguf
from logitsurgery.surgery.checkpoint.gguf_model import GgufModel, open_gguf
from logitsurgery.surgery.checkpoint.origin import home_of
from logitsurgery.surgery.checkpoint.saving import Changes, Rewrite, Tensors, patched_config
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary
from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.io.storage import staged_file
from logitsurgery.surgery.keepset.origin import anchored, folder_of, note_of_sources
from logitsurgery.surgery.trim.engines import refuse_if_engines_know
from logitsurgery.surgery.trim.folder import TrimmedFolder, trim_folder
from logitsurgery.surgery.trim.gguf import trimmed_gguf
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.trim.keep import complete_for_trimming, rank_for_trimming
from logitsurgery.surgery.trim.tokenizer import check_tokenizer
from logitsurgery.surgery.writers.plan import DEFAULT_KEEPSET, BuiltHead, Plan, PruneJob, Summary, load_keepset
from logitsurgery.surgery.writers.pruned import PrunedPlan, plan_pruned
from logitsurgery.surgery.writers.rescued import RescuedPlan, plan_rescued


@dataclass(frozen=True)
class _Cut:
    """The tokens that a trimmed model keeps, with their new ids and the trim map."""

    vocabulary: Vocabulary  # The source model's vocabulary.
    ids: IdMap
    trim_map: trim_map.TrimMap
    warnings: list[str]


def _cut(job: PruneJob) -> _Cut:
    checkpoint, path = job.checkpoint, job.options.keepset or DEFAULT_KEEPSET
    vocabulary, vocab = load_vocabulary(checkpoint), checkpoint.vocab_size
    keepset, _, warnings = load_keepset(job.options.keepset, checkpoint, vocab, vocabulary)
    if job.options.size is None:
        kept = complete_for_trimming(checkpoint, vocabulary, keepset.keep_ids)
        if extra := len(set(kept) - set(keepset.keep_ids)):
            warnings.append(
                f"{extra:,} tokens were added to those of {path}, because the model needs them or they lead to kept "
                "ones. For an exact size, pass --size."
            )
    else:
        ranking, least = rank_for_trimming(checkpoint, vocabulary, keepset)
        if not least <= job.options.size <= len(ranking):
            raise SurgeryError(
                f"--size {job.options.size} must lie between {least} and {len(ranking)} for this keepset."
            )
        kept = ranking[: job.options.size]
    if len(kept) == vocab:
        raise SurgeryError(f"{path} keeps all {vocab:,} tokens, so there is nothing to trim.")
    ids, home = IdMap(sorted(kept), vocab), home_of(checkpoint, job.output)
    refuse_if_engines_know(checkpoint, vocabulary, ids)
    note = None if job.options.dry_run else note_of_sources(anchored(keepset.origin, folder_of(path)), home)
    stored = trim_map.TrimMap(list(ids.kept), vocab, vocabulary.fingerprint, job.source, {"note": note})
    return _Cut(vocabulary, ids, stored, warnings)


@dataclass(frozen=True, kw_only=True)
class TrimmedPlan(Plan):
    changes: Changes
    of_head: PrunedPlan | RescuedPlan | None  # The plan that quantizes or rescues the trimmed head as well.
    fingerprint: str  # The new tokenizer's fingerprint.

    def make(self) -> BuiltHead:
        if self.of_head is None:
            return BuiltHead(self.changes)
        built, kept = self.of_head.make(), self.summary.kept
        marker: Marker = replace(self.of_head.marker, full_vocab=kept)
        config, keepset = self.changes.config, None
        if isinstance(self.of_head, PrunedPlan):
            marker = replace(marker, keep_ids=tuple(range(kept)))
            config = self.of_head.with_scheme(config)
            keepset = Keepset(marker.keep_ids, kept, self.fingerprint).to_json()
        config = patched_config(config, marker, built.calibration_tokens if keepset else None)
        tensors = {**self.changes.tensors, **built.changes.tensors}
        return replace(built, changes=replace(self.changes, tensors=tensors, config=config, keepset=keepset))


def plan_trimmed(job: PruneJob, rescue: bool) -> TrimmedPlan:
    checkpoint = job.checkpoint
    if checkpoint.marker:
        raise SurgeryError(f"The head of {checkpoint.name} was already changed. Trim the original model instead.")
    cut = _cut(job)
    folder = trim_folder(checkpoint, cut.vocabulary, cut.ids)
    side_files, tensors, of_head = folder.side_files, folder.tensors, _plan_head(job, rescue, cut)
    if isinstance(of_head, PrunedPlan):
        tensors = {name: tensor for name, tensor in tensors.items() if name not in of_head.rewrite.removed}
    files = {**side_files.rewritten, trim_map.FILE: json.dumps(cut.trim_map.to_json()).encode()}
    warnings = [*cut.warnings, *(of_head.warnings if of_head else ())]
    if left_out := [name for name in side_files.left_out if name != trim_map.FILE]:
        warnings.append(f"Left out files that may hold the old vocabulary: {', '.join(left_out)}.")
    return TrimmedPlan(
        summary=_summary(checkpoint, cut.ids, folder, tensors, of_head),
        rewrite=Rewrite(checkpoint, folder.tensors.keys(), adds_tensors=True, side_files=side_files.copied),
        warnings=warnings,
        engine_limits=of_head.engine_limits if of_head else [],
        new_files=list(files),
        changes=Changes(tensors, side_files.config, None, files),
        of_head=of_head,
        fingerprint=folder.fingerprint,
    )


def _plan_head(job: PruneJob, rescue: bool, cut: _Cut) -> PrunedPlan | RescuedPlan | None:
    if rescue:
        return plan_rescued(job)
    if job.options.quantize:
        return plan_pruned(job, (Keepset(tuple(cut.ids.kept), cut.ids.vocab), cut.vocabulary))
    return None


def _summary(
    checkpoint: Checkpoint,
    ids: IdMap,
    folder: TrimmedFolder,
    tensors: Tensors,
    of_head: PrunedPlan | RescuedPlan | None,
) -> Summary:
    head = of_head.head if of_head else folder.head
    kept, hidden_size = len(ids.kept), head.layout.hidden_size
    after = round(head.nbytes * kept / len(head))
    added = sum(tensor.nbytes for tensor in tensors.values()) - sum(table.nbytes for table in folder.tables)
    if isinstance(of_head, PrunedPlan):
        after = of_head.summary.head_bytes_after
        added += after
    return Summary(
        kind="trimmed",
        head=head.layout.head,
        kept=kept,
        full_vocab=ids.vocab,
        quantization=of_head.summary.quantization if of_head else None,
        untied=bool(of_head and of_head.summary.untied),
        head_bytes_before=head.nbytes,
        head_bytes_after=after,
        rescue_bytes=screen_bytes(kept, hidden_size) if isinstance(of_head, RescuedPlan) else 0,
        added_bytes=added,
        model_bytes=sum(tensor.nbytes for tensor in checkpoint.tensors.values()) + added,
    )


@dataclass(frozen=True)
class GgufPlan:
    summary: Summary
    warnings: list[str]
    model: GgufModel
    cut: _Cut

    def write(self, output: Path) -> None:
        tensors = list(self.model.tensors.values())
        with staged_file(output) as partial:
            with progress("Writing", "bytes", self.summary.model_bytes) as advance:
                write_gguf(partial, self.model.fields, tensors, advance)
            check_tokenizer(self.cut.vocabulary, load_vocabulary(as_checkpoint(open_gguf(partial))), self.cut.ids)


def plan_trimmed_gguf(job: PruneJob, checkpoint: GgufCheckpoint) -> GgufPlan:
    source = checkpoint.gguf
    if source.head is None:
        raise SurgeryError(f"{checkpoint.name} has a vocabulary, but no embedding.")
    cut = _cut(job)
    model = trimmed_gguf(source, cut.vocabulary, cut.ids)
    model.fields[trim_map.FIELD] = Field(
        GGUFValueType.STRING, json.dumps(cut.trim_map.to_json(), separators=(",", ":"))
    )
    before, after = (sum(tensor.content.nbytes for tensor in one.tensors.values()) for one in (source, model))
    summary = Summary(
        kind="trimmed",
        head=source.head.name,
        kept=len(cut.ids.kept),
        full_vocab=cut.ids.vocab,
        head_bytes_before=source.head.content.nbytes,
        head_bytes_after=model.tensors[source.head.name].content.nbytes,
        added_bytes=after - before,
        model_bytes=after,
    )
    return GgufPlan(summary, cut.warnings, model, cut)
