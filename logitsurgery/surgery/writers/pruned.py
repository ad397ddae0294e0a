"""A checkpoint whose head has only the keepset's rows, or is quantized, or both."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.head_use import reads_head_rows
from logitsurgery.surgery.checkpoint.quantization import check_quantizable, with_quantized_head
from logitsurgery.surgery.checkpoint.saving import Changes, Rewrite, Tensors, patched_config
from logitsurgery.surgery.checkpoint.schemes import Scheme, choose_scheme
from logitsurgery.surgery.checkpoint.stored_head import StoredHead, open_rows, row_numbers
from logitsurgery.surgery.checkpoint.tensors import DTYPES
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT, Corpus
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.inference.runner import DTYPES as RUN_DTYPES
from logitsurgery.surgery.inference.runner import Runner
from logitsurgery.surgery.keepset.origin import resized
from logitsurgery.surgery.keepset.pins import required_tokens
from logitsurgery.surgery.quantize.calibrate import calibrate
from logitsurgery.surgery.quantize.gptq import Calibration
from logitsurgery.surgery.quantize.head import quantize_head
from logitsurgery.surgery.writers.plan import DEFAULT_KEEPSET, BuiltHead, Plan, PruneJob, Summary, load_keepset

# SGLang's classes for these model types skip `lm_head.weight`, whatever the config says.
_SGLANG_SKIPS_HEAD = ("gemma", "gemma2", "gemma3", "gemma3n", "cohere", "cohere2", "cohere2_moe", "gpt2", "gpt_bigcode")
_WHERE_IT_RUNS = {
    "w8a8": "vLLM runs w8a8 on CPUs and GPUs, but its kernel fails on Blackwell cards (compute capability 10.0 and "
    "up). There, use fp8. SGLang needs a GPU or a CPU with AMX.",
    "w8a16": "vLLM and SGLang run w8a16 only on a GPU: on a CPU they find no kernel, and don't start. There, use w8a8.",
    "w4a16": "vLLM runs w4a16 on a GPU or a CPU with AVX-512, and SGLang only on a GPU. On other CPUs, use w8a8.",
    "fp8": "vLLM and SGLang have fast fp8 kernels only for GPUs and for CPUs with AMX. On other CPUs, use w8a8.",
    "nvfp4": "vLLM and SGLang run nvfp4 only on a GPU. On a CPU, use w8a8.",
}


@dataclass(frozen=True, kw_only=True)
class PrunedPlan(Plan):
    job: PruneJob
    head: StoredHead
    rows: Sequence[int]  # The rows of `head` to keep.
    keepset: Keepset
    marker: Marker
    scheme: Scheme | None
    corpus: Corpus | None

    def make(self) -> BuiltHead:
        checkpoint, prefix = self.job.checkpoint, self.head.layout.head
        self.head.check_finite(self.rows, self.marker.keep_ids, checkpoint.name)
        config, calibration = self.with_scheme(checkpoint.config), self._calibrate()
        tensors: Tensors = self.head.select(self.rows)
        if self.scheme:
            tensors = quantize_head(self.head, self.rows, self.scheme, _model_dtype(checkpoint, self.head), calibration)
        named = {f"{prefix}.{suffix}": tensor for suffix, tensor in tensors.items()}
        positions = calibration.positions if calibration else 0
        changes = Changes(
            named, patched_config(config, self.marker, positions if self.scheme else None), self.keepset.to_json()
        )
        if calibration is None or self.corpus is None:
            return BuiltHead(changes)
        return BuiltHead(changes, calibration.positions, self.corpus.warnings())

    def with_scheme(self, config: dict[str, Any]) -> dict[str, Any]:
        return with_quantized_head(config, self.scheme, self.head.layout.head) if self.scheme else config

    def _calibrate(self) -> Calibration | None:
        checkpoint, options = self.job.checkpoint, self.job.options
        if self.corpus is None:
            return None
        windows = self.corpus.windows(options.calibration_tokens, min(CONTEXT, checkpoint.context_length))
        runner = Runner(checkpoint, self.job.placement)
        return calibrate(runner, windows, self.marker.keep_ids, self.head.layout.hidden_size)


def plan_pruned(job: PruneJob, chosen: tuple[Keepset, Vocabulary] | None = None) -> PrunedPlan:
    """Plan a pruned or quantized checkpoint. `chosen`, if given, replaces the keepset that the job names."""
    checkpoint, options = job.checkpoint, job.options
    if options.quantize:
        check_quantizable(checkpoint)
    head, tokens = open_rows(checkpoint, job.options.source_keepset)
    keepset, vocabulary, warnings = (*chosen, []) if chosen else _choose_keepset(job, tokens)
    rows = row_numbers(tokens, keepset.keep_ids, checkpoint.name)
    if checkpoint.setting("norm_head") and len(rows) < checkpoint.vocab_size:
        raise SurgeryError(
            f"{checkpoint.name} sets norm_head, so engines normalise its head over all rows, and dropping some would "
            "change the logits of the others. Use --rescue."
        )
    if len(rows) < checkpoint.vocab_size and not chosen and reads_head_rows(checkpoint):
        raise SurgeryError(
            f"The class of {checkpoint.name} takes rows out of its head by token id, in place of calling the head. "
            "It needs every row, so it can't be pruned."
        )
    scheme = corpus = None
    if options.quantize:
        scheme = choose_scheme(options.quantize, head.layout.hidden_size, options.group_size, options.symmetric)
    if options.calibration:
        corpus = Corpus(options.calibration, vocabulary or load_vocabulary(checkpoint), options=ReadOptions.of(options))
    has_zero_points = not scheme.symmetric if scheme else head.packs_zero_points
    if has_zero_points and len(rows) % 8:
        raise SurgeryError(f"Engines pack zero points 8 rows at a time, and K = {len(rows)}. Use a multiple of 8.")

    label = _quantization_label(checkpoint, head, scheme)
    marker = Marker(
        keepset.keep_ids, checkpoint.vocab_size, head.layout.head, job.options.fill, label, None, job.source
    )
    rewrite = Rewrite(checkpoint, set(filter(head.layout.owns, checkpoint.tensors)), adds_tensors=True)
    warnings += _quality_warnings(head, scheme, corpus)
    return PrunedPlan(
        summary=_summary(head, marker, scheme, rewrite),
        rewrite=rewrite,
        warnings=warnings,
        engine_limits=_engine_warnings(checkpoint, marker, scheme, head.layout.hidden_size),
        job=job,
        head=head,
        rows=rows,
        keepset=keepset,
        marker=marker,
        scheme=scheme,
        corpus=corpus,
    )


def _choose_keepset(job: PruneJob, tokens: Sequence[int]) -> tuple[Keepset, Vocabulary | None, list[str]]:
    checkpoint = job.checkpoint
    if job.options.keep_all:
        keepset = Keepset(tuple(tokens), checkpoint.vocab_size)
        with suppress(SurgeryError):  # Quantizing alone needs no tokenizer.
            vocabulary = load_vocabulary(checkpoint)
            return replace(keepset, fingerprint=vocabulary.fingerprint), vocabulary, []
        return keepset, None, []
    keepset, found, warnings = load_keepset(job.options.keepset, checkpoint, checkpoint.vocab_size)
    if job.options.size is not None:
        keepset = resized(keepset, job.options.size, checkpoint.vocab_size)
    if found is None:
        return keepset, None, warnings
    for reason, required in required_tokens(checkpoint, found).items():
        lost = sorted(required - set(keepset.keep_ids))
        if lost:
            shown = ", ".join(f"{token} {found.text(token)!r}" for token in lost[:3])
            path = job.options.keepset or DEFAULT_KEEPSET
            warnings.append(f"{path} drops {len(lost)} {reason} tokens ({shown}), which build-keepset always keeps.")
    return keepset, found, warnings


def _quantization_label(checkpoint: Checkpoint, head: StoredHead, scheme: Scheme | None) -> str | None:
    if scheme:
        return scheme.name
    if head.label and checkpoint.marker:
        return checkpoint.marker.quantization
    return head.label


def _model_dtype(checkpoint: Checkpoint, head: StoredHead) -> torch.dtype:
    if head.method == "dense":
        return DTYPES[head.weight.dtype]
    return RUN_DTYPES.get(str(checkpoint.setting("dtype", "torch_dtype")).removeprefix("torch."), torch.bfloat16)


def _engine_warnings(checkpoint: Checkpoint, marker: Marker, scheme: Scheme | None, hidden_size: int) -> list[str]:
    """Warnings about engines that will not run the checkpoint, or not at full speed."""
    warnings = []
    if str(checkpoint.config.get("model_type")).removesuffix("_text") in _SGLANG_SKIPS_HEAD:
        warnings.append(
            f"SGLang's {checkpoint.config['model_type']} class skips the stored head: stock SGLang would ignore it, "
            "and with logitsurgery it refuses this checkpoint. Serve it with vLLM or transformers."
        )
    if scheme:
        warnings.append(_WHERE_IT_RUNS[scheme.name])
    if scheme and scheme.format == "pack-quantized" and hidden_size % 64:
        warnings.append(f"SGLang can't run {scheme.name} at a hidden size of {hidden_size}: it needs a multiple of 64.")
    elif scheme and scheme.format == "pack-quantized" and hidden_size % 128:
        warnings.append(
            f"At a hidden size of {hidden_size}, SGLang runs {scheme.name} only if K, divided by the number of "
            "tensor-parallel ranks, is a multiple of 128."
        )
    if marker.quantization and marker.kept % 128:
        warnings.append(f"K = {marker.kept} is no multiple of 128, which the fastest quantized GPU kernels need.")
    return warnings


def _quality_warnings(head: StoredHead, scheme: Scheme | None, corpus: Corpus | None) -> list[str]:
    warnings = []
    if scheme and scheme.bits == 4 and corpus is None:
        warnings.append(f"Uncalibrated {scheme.name} changes many top tokens. Use --rescue, or add --calibration.")
    if scheme and head.label:
        warnings.append(f"The head was already {head.label}, so the errors add up. A dense source does better.")
    return warnings


def _summary(head: StoredHead, marker: Marker, scheme: Scheme | None, rewrite: Rewrite) -> Summary:
    row_bytes = scheme.row_bytes(head.layout.hidden_size) if scheme else head.nbytes / len(head)
    after = round(marker.kept * row_bytes)
    return Summary(
        kind=marker.kind,
        head=marker.head,
        kept=marker.kept,
        full_vocab=marker.full_vocab,
        quantization=marker.quantization,
        untied=head.layout.tied,
        head_bytes_before=head.nbytes,
        head_bytes_after=after,
        added_bytes=after - sum(rewrite.checkpoint.tensors[name].nbytes for name in rewrite.removed),
    )
