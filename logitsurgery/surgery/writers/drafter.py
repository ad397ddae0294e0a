"""An EAGLE-3 or DFlash drafter with a head of K rows, in the form that engines read without any plugin."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.runtime_patch.format.keepset_files import read_keepset
from logitsurgery.surgery.checkpoint.drafter import HEAD, ROW_TO_TOKEN, TOKEN_MASK, Drafter, drafter_tokens
from logitsurgery.surgery.checkpoint.folder import Checkpoint, open_checkpoint
from logitsurgery.surgery.checkpoint.saving import Changes, Rewrite, Tensors
from logitsurgery.surgery.checkpoint.stored_head import open_rows, refuse_broken_rows, row_numbers
from logitsurgery.surgery.checkpoint.tensors import DENSE, Stored, Streamed
from logitsurgery.surgery.writers.plan import DEFAULT_KEEPSET, BuiltHead, Plan, PruneJob, Summary, load_keepset


@dataclass(frozen=True, kw_only=True)
class DrafterPlan(Plan):
    weight: Stored  # The drafter's own head, or else the target's.
    rows: Sequence[int]  # The row of `weight` for each id of the keepset.
    keepset: Keepset

    def make(self) -> BuiltHead:
        ids, vocab = torch.tensor(self.keepset.keep_ids), self.summary.full_vocab
        weight = self.weight.rows(self.rows)
        refuse_broken_rows(weight, self.keepset.keep_ids, self.rewrite.checkpoint.name)
        tensors: Tensors = {
            HEAD: Streamed.of(weight),
            ROW_TO_TOKEN: Streamed.of(ids - torch.arange(len(ids))),
            TOKEN_MASK: Streamed.of(torch.zeros(vocab, dtype=torch.bool).index_fill_(0, ids, True)),
        }
        config = {**self.rewrite.checkpoint.config, "draft_vocab_size": len(ids), "tie_word_embeddings": False}
        return BuiltHead(Changes(tensors, config, self.keepset.to_json()))


def plan_drafter(job: PruneJob, drafter: Drafter) -> DrafterPlan:
    checkpoint, vocab = job.checkpoint, job.checkpoint.vocab_size
    named = f"{checkpoint.name} is a drafter ({drafter.kind})"
    other_head_tensors = [name for name in checkpoint.tensors if name.startswith("lm_head.") and name != HEAD]
    refuse_any(
        (
            job.options.quantize or job.options.keep_all,
            f"{named}, whose head can't be quantized. Leave out --quantize.",
        ),
        (job.options.fill != "-inf", f"{named}, so the engine chooses the fill. Leave out --fill."),
        (job.options.source_keepset, f"{named}, whose d2t says which rows it has. Leave out --source-keepset."),
        (other_head_tensors, f"{named} with a quantized head or a bias. Start from a release with a plain head."),
    )
    target = _open_target(job, drafter)
    weight, tokens = _head_to_shorten(checkpoint, drafter, target)
    keepset, warnings = _load_keepset(job, target)
    trained = set(tokens)
    ids = tuple(token for token in keepset.keep_ids if token in trained)
    left_out = len(keepset.keep_ids) - len(ids)
    if not ids or len(ids) == vocab:
        raise SurgeryError(
            f"The keepset leaves the drafter {len(ids)} of its {len(tokens)} rows, so there is no use in it."
        )
    if left_out:
        warnings.append(f"Left out {left_out:,} of the keepset's ids, for which the {drafter.kind} head has no row.")
    limits = []
    if drafter.kind == "DFlash":
        limits.append("SGLang's DFlash reads no d2t. There, serve the original with LOGITSURGERY_DRAFT_KEEPSET.")

    removed = {HEAD, ROW_TO_TOKEN, TOKEN_MASK} & checkpoint.tensors.keys()
    after = len(ids) * weight.row_bytes
    summary = Summary(
        kind="drafter",
        head=HEAD.removesuffix(".weight"),
        kept=len(ids),
        full_vocab=vocab,
        head_bytes_before=weight.nbytes,
        head_bytes_after=after,
        added_bytes=after + 8 * len(ids) + vocab - sum(checkpoint.tensors[name].nbytes for name in removed),
        left_out=left_out,
    )
    return DrafterPlan(
        summary=summary,
        rewrite=Rewrite(checkpoint, removed, adds_tensors=True),
        warnings=warnings,
        engine_limits=limits,
        weight=weight,
        rows=row_numbers(tokens, ids, checkpoint.name),
        keepset=replace(keepset, keep_ids=ids),
    )


def _open_target(job: PruneJob, drafter: Drafter) -> Checkpoint | None:
    """Open the drafter's target model, but only if the user named it or the drafter has no head of its own."""
    name = job.options.target or (drafter.target if drafter.head is None else None)
    if name is None:
        return None
    target = open_checkpoint(name, job.checkpoint.trust_remote_code)
    if target.vocab_size != job.checkpoint.vocab_size:
        raise SurgeryError(
            f"{job.checkpoint.name} drafts for a vocabulary of {job.checkpoint.vocab_size}, and {target.name} "
            f"has {target.vocab_size}. Name its own target with --target."
        )
    return target


def _head_to_shorten(
    checkpoint: Checkpoint, drafter: Drafter, target: Checkpoint | None
) -> tuple[Stored, Sequence[int]]:
    tokens = drafter_tokens(checkpoint, drafter)
    if drafter.head is not None:
        if drafter.head.dtype not in DENSE:
            raise SurgeryError(f"The head of the drafter {checkpoint.name} is stored as {drafter.head.dtype}.")
        return drafter.head, tokens
    if target is None:
        raise SurgeryError(
            f"The {drafter.kind} drafter {checkpoint.name} uses its target's head. Name that with --target."
        )
    head, tokens = open_rows(target.with_weights())
    if head.label or "bias" in head.layout.tensors or head.layout.hidden_size != checkpoint.setting("hidden_size"):
        raise SurgeryError(f"The head of {target.name} is quantized, has a bias, or is not as wide as the drafter.")
    return head.weight, tokens


def _load_keepset(job: PruneJob, target: Checkpoint | None) -> tuple[Keepset, list[str]]:
    """The keepset, and any warnings. Most drafters have no tokenizer, so the target's is used to check the keepset."""
    checkpoint = job.checkpoint
    if target is None and "tokenizer.json" not in checkpoint.files:
        keepset = read_keepset(job.options.keepset or DEFAULT_KEEPSET, checkpoint.vocab_size)
        return keepset, ["Only the keepset's size was checked. To check its tokenizer, name the model with --target."]
    keepset, _, warnings = load_keepset(job.options.keepset, target or checkpoint, checkpoint.vocab_size)
    return keepset, warnings
