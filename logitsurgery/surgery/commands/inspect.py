"""`inspect`: is surgery worth it? An estimate from the config and the tensor headers alone."""

import math
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.heads.tuning import BATCHES
from logitsurgery.runtime_patch.kernels.cost import cpu_step_bytes
from logitsurgery.runtime_patch.kernels.screen import screen_bytes
from logitsurgery.surgery.checkpoint.drafter import Drafter, find_drafter
from logitsurgery.surgery.checkpoint.folder import Checkpoint, model_name, open_checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import is_gguf
from logitsurgery.surgery.checkpoint.gguf_model import open_gguf, shape_of
from logitsurgery.surgery.checkpoint.gpu_cost import GpuCost
from logitsurgery.surgery.checkpoint.head_use import reads_head_rows
from logitsurgery.surgery.checkpoint.layout import Layout, find_layout
from logitsurgery.surgery.checkpoint.origin import original_name
from logitsurgery.surgery.checkpoint.quantization import body_bits, body_method, head_bits, only_head_is_quantized
from logitsurgery.surgery.checkpoint.schemes import choose_scheme
from logitsurgery.surgery.checkpoint.step_bytes import StepBytes, step_bytes, tensors_from_config
from logitsurgery.surgery.checkpoint.tensors import DTYPES, Stored
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.launch.ollama import ollama_blob
from logitsurgery.surgery.options.fields import takes
from logitsurgery.surgery.options.measuring import InspectOptions

_SIZES = (8192, 16384, 32768, 65536)
_DRAFT_TOKENS = 3
_LLAMA_CPP_STATES = 16  # Larger steps are dense there, as engines/llama_cpp/load.c has it.


@dataclass(frozen=True)
class Estimate:
    kept: int  # 0 for "rescue", which needs no keepset.
    scheme: str  # "dense" leaves the rows as they are stored.
    speedup: float  # The most that a step could gain, if its time followed its bytes.
    gpu_speedup: float | None = None  # The same on a GPU, where each launch has a fixed cost too.


@dataclass(frozen=True)
class GpuEstimate:
    """What `Estimate.gpu_speedup` assumes, and the times that follow for the model as it is. Nothing is measured."""

    gb_per_s: float
    launch_us: float
    head_us: float
    step_us: float


@dataclass(frozen=True)
class Speculation:
    """Estimates for one speculative step of a model with MTP layers. They assume that no draft is lost."""

    draft_tokens: int
    head_share: float  # The target reads the head once, and the drafter once more for each draft token.
    estimates: list[Estimate]  # For a keepset on the drafter's head, and for rescue on both.


@dataclass(frozen=True)
class InspectResult(Readable):
    model: str
    architecture: str | None
    head: str
    rows: int
    full_vocab: int
    hidden_size: int
    dtype: str
    tied: bool
    body_quantization: str | None
    head_bytes: int  # The bytes that each step reads.
    step_bytes: int
    head_share: float
    estimates: list[Estimate]
    verdict: str
    surgery: dict[str, Any] | None  # What was done to a checkpoint that `prune` wrote.
    warnings: list[str]
    drafter: str | None = None  # "EAGLE-3" or "DFlash".
    speculation: Speculation | None = None
    batch: int = 1  # The number of sequences in a step.
    gpu: GpuEstimate | None = None


@dataclass(frozen=True)
class _HeadSize:
    rows: int
    hidden_size: int
    nbytes: int
    batch: int

    @property
    def row_bytes(self) -> float:
        return self.nbytes / self.rows

    def rescued_bytes(self) -> float:
        """What a step reads of a rescued head. Where the screen would lose, it takes the dense product."""
        screened = cpu_step_bytes(self.rows, self.hidden_size, self.row_bytes, self.batch)
        return min(screened, self.nbytes) if self.batch <= max(BATCHES) else self.nbytes

    def rescued_us(self, cost: GpuCost) -> float:
        """The same as a time on a GPU."""
        screened = cost.screened_head(self.rows, self.hidden_size, self.row_bytes, self.batch)
        return min(screened, cost.head(self.nbytes)) if self.batch <= max(BATCHES) else cost.head(self.nbytes)

    @property
    def smaller_sizes(self) -> list[int]:
        return [size for size in _SIZES if size < self.rows] or [self.rows // 4, self.rows // 2]


@takes(InspectOptions)
def inspect(options: InspectOptions) -> InspectResult:
    """Estimate what a smaller head would gain in steps of `batch` sequences. No weight is downloaded.

    `gpu_bandwidth` is that of the GPU's memory, in GB/s.
    """
    model, batch, gpu_bandwidth = options.model, options.batch, options.gpu_bandwidth
    refuse_any(
        (type(batch) is not int or not 1 <= batch <= 2**20, f"--batch is {batch!r}. Use a whole number of sequences."),
        (not 20 <= gpu_bandwidth < math.inf, f"--gpu-bandwidth is {gpu_bandwidth}. Give it in GB/s, such as 900."),
    )
    if blob := ollama_blob(model_name(model), may_be_hub_id=True):
        return _inspect_gguf(blob, batch)
    if is_gguf(model) and Path(os.path.expanduser(model)).is_file():
        return _inspect_gguf(Path(os.path.expanduser(model)), batch)
    checkpoint = open_checkpoint(model, options.trust_remote_code)
    drafter, marker, warnings = find_drafter(checkpoint), checkpoint.marker, list(checkpoint.warnings)
    if not checkpoint.stores_weights:
        warnings.append("There are no weights here, so sizes are worked out from the config.")
    tensors = checkpoint.tensors if checkpoint.stores_weights or drafter else tensors_from_config(checkpoint)
    layout = _layout_of_drafter(checkpoint, drafter) if drafter else find_layout(checkpoint, tensors)
    weight = next(layout.tensors[name] for name in ("weight_packed", "qweight", "weight") if name in layout.tensors)
    rows = weight.shape[-1 if "qweight" in layout.tensors else 0]
    stored = _HeadSize(rows, layout.hidden_size, sum(tensor.nbytes for tensor in layout.tensors.values()), batch)
    step, cost = step_bytes(checkpoint, tensors, layout, batch), GpuCost(gpu_bandwidth)
    head_bytes, head_us = stored.nbytes, cost.head(stored.nbytes, rows < checkpoint.vocab_size)
    if marker and marker.rescue:
        whole = _HeadSize(marker.full_vocab, stored.hidden_size, round(marker.full_vocab * stored.row_bytes), batch)
        head_bytes, head_us = round(whole.rescued_bytes()), whole.rescued_us(cost)
    if _can_rescue(checkpoint, stored) and batch > 1 and stored.rescued_bytes() == stored.nbytes:
        warnings.append(f"At {batch} sequences a screen would lose, so rescue takes the dense product.")
    share = head_bytes / (head_bytes + step.body)
    body_us = cost.body(step.body, checkpoint.setting("decoder_layers", "num_hidden_layers", "n_layer") or 1)
    estimates = [
        Estimate(kept, name, (step.body + head_bytes) / (step.body + size), (body_us + head_us) / (body_us + taken))
        for kept, name, size, taken in _options(checkpoint, stored, cost, only_dense=drafter is not None)
    ]
    return InspectResult(
        model=checkpoint.name,
        architecture=next(iter(checkpoint.config.get("architectures") or ()), None),
        head=layout.head,
        rows=rows,
        full_vocab=checkpoint.vocab_size,
        hidden_size=layout.hidden_size,
        dtype=_dtype_of(checkpoint, layout, weight),
        tied=layout.tied,
        body_quantization=None if only_head_is_quantized(checkpoint) else body_method(checkpoint),
        head_bytes=head_bytes,
        step_bytes=head_bytes + step.body,
        head_share=share,
        estimates=estimates,
        verdict=_verdict(checkpoint, drafter, rows, share),
        surgery=_surgery(checkpoint, marker, layout) if marker else None,
        warnings=warnings,
        drafter=drafter.kind if drafter else None,
        speculation=_speculation(step, stored, _can_rescue(checkpoint, stored)) if step.mtp_layer else None,
        batch=batch,
        gpu=GpuEstimate(cost.gb_per_s, cost.launch_us, head_us, body_us + head_us),
    )


def _dtype_of(checkpoint: Checkpoint, layout: Layout, weight: Stored) -> str:
    """Quantized weights are packed into larger integers, whose dtype says nothing."""
    if layout.tensors.keys() & {"weight_packed", "qweight"}:
        return f"{'int' if weight.dtype == 'I32' else 'fp'}{head_bits(checkpoint) or body_bits(checkpoint)}"
    return str(DTYPES.get(weight.dtype, weight.dtype)).removeprefix("torch.")


def _inspect_gguf(path: Path, batch: int) -> InspectResult:
    model = open_gguf(path)
    if model.head is None:
        raise SurgeryError(f"{path} has no output head. Name a language model, not an adapter or a projector.")
    head, kind = _HeadSize(*shape_of(model.head), model.head.content.nbytes, batch), model.head.kind.name
    body = model.body_bytes(batch)
    share = head.nbytes / (body + head.nbytes)
    verdict, rescued = _worth(share), head.rescued_bytes() if batch <= _LLAMA_CPP_STATES else head.nbytes
    if batch <= _LLAMA_CPP_STATES and rescued >= head.nbytes:
        verdict, rescued = f"No gain: a head in {kind} is no larger than what rescue reads.", head.nbytes
    return InspectResult(
        model=str(path),
        architecture=model.architecture,
        head=model.head.name,
        rows=head.rows,
        full_vocab=head.rows,
        hidden_size=head.hidden_size,
        dtype=kind,
        tied=model.is_tied,
        body_quantization=model.body_quantization,
        head_bytes=head.nbytes,
        step_bytes=body + head.nbytes,
        head_share=share,
        estimates=[Estimate(0, "rescue", (body + head.nbytes) / (body + rescued))],
        verdict=verdict,
        surgery=None,
        warnings=[],
        batch=batch,
    )


def _layout_of_drafter(checkpoint: Checkpoint, drafter: Drafter) -> Layout:
    """A drafter with no head of its own reads its target's, which is taken to be in 16 bits."""
    vocab, hidden_size = checkpoint.vocab_size, checkpoint.setting("hidden_size")
    weight = drafter.head or Stored("BF16", (vocab, hidden_size), 2 * vocab * hidden_size)
    return Layout("lm_head", {"weight": weight}, None, weight.shape[1])


def _can_rescue(checkpoint: Checkpoint, head: _HeadSize) -> bool:
    return head.rows == checkpoint.vocab_size and head.row_bytes >= 2 * head.hidden_size


def _options(
    checkpoint: Checkpoint, head: _HeadSize, cost: GpuCost, only_dense: bool
) -> list[tuple[int, str, float, float]]:
    """Each K and scheme that `prune` would accept, with the head's bytes in a step and its microseconds on a GPU."""
    row_bytes = {"dense": head.row_bytes}
    if body_method(checkpoint) in (None, "compressed-tensors") and not only_dense:
        for name in ("w8a8", "w4a16"):
            with suppress(SurgeryError):  # No group size of the scheme may divide this hidden size.
                row_bytes[name] = choose_scheme(name, head.hidden_size).row_bytes(head.hidden_size)

    def product(kept: int, name: str) -> tuple[int, str, float, float]:
        return kept, name, kept * row_bytes[name], cost.head(kept * row_bytes[name], kept < checkpoint.vocab_size)

    if checkpoint.is_encoder_decoder:
        return [(0, "rescue", head.rescued_bytes(), head.rescued_us(cost))] if _can_rescue(checkpoint, head) else []
    options = [product(size, name) for size in head.smaller_sizes for name in row_bytes]
    if _can_rescue(checkpoint, head) and not only_dense:
        options.append((0, "rescue", head.rescued_bytes(), head.rescued_us(cost)))
    return options + [product(head.rows, name) for name, width in row_bytes.items() if width < 0.9 * head.row_bytes]


def _speculation(step: StepBytes, head: _HeadSize, can_rescue: bool) -> Speculation:
    def total(target_head: float, draft_head: float) -> float:
        return step.body + target_head + _DRAFT_TOKENS * (step.mtp_layer + draft_head)

    now = total(head.nbytes, head.nbytes)
    estimates = [
        Estimate(size, "dense", now / total(head.nbytes, size * head.row_bytes)) for size in head.smaller_sizes
    ]
    if can_rescue:
        estimates.append(Estimate(0, "rescue", now / total(head.rescued_bytes(), head.rescued_bytes())))
    return Speculation(_DRAFT_TOKENS, (1 + _DRAFT_TOKENS) * head.nbytes / now, estimates)


def _surgery(checkpoint: Checkpoint, marker: Marker, layout: Layout) -> dict[str, Any]:
    block = {key: value for key, value in marker.to_block().items() if key != "keep_bitmap"}
    block["rescue"] = asdict(marker.rescue) if marker.rescue else None
    block["source"] = {**marker.source, "model": original_name(checkpoint)}
    return {**block, "rescue_bytes": screen_bytes(marker.full_vocab, layout.hidden_size) if marker.rescue else 0}


def _verdict(checkpoint: Checkpoint, drafter: Drafter | None, rows: int, share: float) -> str:
    if drafter:
        return f"This is a drafter ({drafter.kind}), and its head is {share:.0%} of the bytes that a draft step reads."
    if checkpoint.marker and checkpoint.marker.rescue:
        return "Already rescued."
    if rows < checkpoint.vocab_size:
        return "Already pruned."
    if reads_head_rows(checkpoint):
        return "No gain: its class takes rows out of the head by token id, so it can be neither pruned nor rescued."
    return _worth(share)


def _worth(share: float) -> str:
    worth = next(
        word for least, word in ((0.15, "Worth it"), (0.05, "A small gain"), (0, "Hardly worth it")) if share >= least
    )
    return f"{worth}: the head is {share:.0%} of the bytes that a decode step reads."
