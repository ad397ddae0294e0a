"""`inspect`: is surgery worth it? An estimate from the config and the tensor headers alone."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.int4 import screen_row_bytes
from logitsurgery.surgery.checkpoint.layout import Layout, find_layout, skeleton
from logitsurgery.surgery.checkpoint.quantization import body_bits, body_method, head_bits
from logitsurgery.surgery.checkpoint.schemes import choose_scheme
from logitsurgery.surgery.checkpoint.source import Source, open_source
from logitsurgery.surgery.checkpoint.tensors import DTYPES, Stored
from logitsurgery.surgery.io.storage import PathLike

# Towers run once for a prompt, drafters only if asked, and a lookup table gives one row a step.
_NOT_IN_A_STEP = re.compile(r"vision|visual|audio|multi_modal|(^|\.)mtp\.")
_LOOKUP = re.compile(r"(^|\.)(embed_tokens\w*|wte|wpe|embed_in|\w*embeddings?|embed_positions)\.")
_EXPERT = re.compile(r"(^|\.)experts\.")
_SIZES = (8192, 16384, 32768, 65536)


@dataclass(frozen=True)
class Estimate:
    kept: int
    scheme: str  # "dense" leaves the rows as they are stored
    speedup: float  # the most that a decode step could gain, if its time followed its bytes


@dataclass(frozen=True)
class InspectResult:
    model: str
    architecture: str | None
    head: str
    rows: int
    full_vocab: int
    hidden_size: int
    dtype: str
    tied: bool
    body_quantization: str | None
    head_bytes: int  # read in each step
    step_bytes: int
    head_share: float
    estimates: list[Estimate]
    verdict: str
    surgery: dict[str, Any] | None  # what was done to a pruned checkpoint
    warnings: list[str]


def inspect(model: PathLike, *, trust_remote_code: bool = False) -> InspectResult:
    """Estimate what a smaller head would gain. No weight is downloaded."""
    source = open_source(model, trust_remote_code)
    warnings = [] if source.stores_weights else ["There are no weights here, so sizes are worked out from the config."]
    tensors = source.tensors if source.stores_weights else _tensors_from_config(source)
    layout, marker = find_layout(source, tensors), source.marker
    weight = next(layout.tensors[name] for name in ("weight_packed", "qweight", "weight") if name in layout.tensors)
    rows = weight.shape[-1 if "qweight" in layout.tensors else 0]
    stored = sum(tensor.nbytes for tensor in layout.tensors.values())
    screen = (source.vocab_size - rows) * screen_row_bytes(layout.hidden_size) if marker and marker.rescue else 0
    body = round(
        sum(_read_in_a_step(source, name, tensor) for name, tensor in tensors.items() if not layout.owns(name))
    )
    head = stored + screen

    surgery = None
    if marker:
        surgery = {key: value for key, value in marker.to_block().items() if key != "keep_bitmap"}
        original_rows = round(stored * source.vocab_size / rows) if marker.rescue and not marker.rescue.tied else 0
        surgery["rescue_bytes"] = screen + original_rows
    share = head / (head + body)
    return InspectResult(
        model=source.name,
        architecture=next(iter(source.config.get("architectures") or ()), None),
        head=layout.head,
        rows=rows,
        full_vocab=source.vocab_size,
        hidden_size=layout.hidden_size,
        dtype=str(DTYPES.get(weight.dtype, weight.dtype)).removeprefix("torch."),
        tied=layout.tied,
        body_quantization=body_method(source),
        head_bytes=head,
        step_bytes=head + body,
        head_share=share,
        estimates=[
            Estimate(k, name, (body + head) / (body + size)) for k, name, size in _options(source, layout, rows, stored)
        ],
        verdict="Already pruned." if rows < source.vocab_size else _verdict(share),
        surgery=surgery,
        warnings=warnings,
    )


def _read_in_a_step(source: Source, name: str, tensor: Stored) -> float:
    """For one sequence, and leaving out the KV cache."""
    if _NOT_IN_A_STEP.search(name) or _LOOKUP.search(name):
        return 0
    if not _EXPERT.search(name):
        return tensor.nbytes
    active = source.setting("num_experts_per_tok", "top_k_experts", "experts_per_token", "moe_topk")
    experts = source.setting("num_local_experts", "num_experts", "n_routed_experts")
    return tensor.nbytes * (active / experts if isinstance(active, int) and isinstance(experts, int) and experts else 1)


def _options(source: Source, layout: Layout, rows: int, stored: int) -> list[tuple[int, str, float]]:
    """Each K and scheme that `prune` would accept, with the head's bytes."""
    row_bytes = {"dense": stored / rows}
    for name in ("w8a8", "w4a16") if body_method(source) in (None, "compressed-tensors") else ():
        try:
            row_bytes[name] = choose_scheme(name, layout.hidden_size).row_bytes(layout.hidden_size)
        except SurgeryError:
            continue
    can_rescue = rows == source.vocab_size and row_bytes["dense"] >= 2 * layout.hidden_size
    options = []
    for size in [size for size in _SIZES if size < rows] or [rows // 4, rows // 2]:
        options += [(size, name, size * width) for name, width in row_bytes.items()]
        if can_rescue:
            options.append(
                (size, "rescue", size * row_bytes["dense"] + (rows - size) * screen_row_bytes(layout.hidden_size))
            )
    return options + [
        (rows, name, rows * width) for name, width in row_bytes.items() if width < 0.9 * row_bytes["dense"]
    ]


def _verdict(share: float) -> str:
    worth = "Worth it" if share >= 0.15 else "A small gain" if share >= 0.05 else "Hardly worth it"
    return f"{worth}: the head is {share:.0%} of the bytes that a decode step reads."


def _tensors_from_config(source: Source) -> dict[str, Stored]:
    model = skeleton(source)
    if model is None:
        raise SurgeryError(f"{source.name} has no weights, and transformers can't build the model from its config.")
    head = model.get_output_embeddings()
    dtype = "F32" if "float32" in str(source.setting("dtype", "torch_dtype")) else "BF16"
    width = 8 * DTYPES[dtype].itemsize
    bits = body_bits(source) if body_method(source) else width
    tensors = {}
    for name, parameter in model.named_parameters():  # a tied head is not listed
        # MXFP4 releases quantize only their experts.
        quantized = parameter.ndim > 1 and (body_method(source) != "mxfp4" or _EXPERT.search(name))
        size = (
            (head_bits(source) or width) if parameter is getattr(head, "weight", None) else bits if quantized else width
        )
        is_table = isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Embedding)
        tensors[name] = Stored(dtype, tuple(parameter.shape), parameter.numel() * (width if is_table else size) // 8)
    return tensors
