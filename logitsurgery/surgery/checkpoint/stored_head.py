"""A head as a checkpoint stores it, dense or quantized: its rows as they are, or as floats."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format import pck04
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.keepset_files import read_keepset
from logitsurgery.runtime_patch.format.marker import RescueSpec
from logitsurgery.runtime_patch.format.rescued_v1 import ORIGINAL_BIAS
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.layout import Layout, find_layout
from logitsurgery.surgery.checkpoint.quantization import body_method, head_scheme
from logitsurgery.surgery.checkpoint.schemes import decompress
from logitsurgery.surgery.checkpoint.tensors import DENSE, Stored, Streamed, batches, read_header, row_blocks
from logitsurgery.surgery.options.fields import PathLike

_ACTIVATION_SCALES = {"input_scale", "input_zero_point", "input_global_scale"}
_KNOWN = {
    "dense": {"weight", "bias"},
    "modelopt": {"weight", "bias", "weight_scale", "weight_scale_2", "input_scale"},
    "compressed-tensors": {
        *("weight", "weight_packed", "weight_shape", "bias"),
        *("weight_scale", "weight_zero_point", "weight_global_scale", *_ACTIVATION_SCALES),
    },
}


@dataclass(frozen=True)
class StoredHead:
    layout: Layout
    method: str  # A key of _KNOWN.
    scheme: Any = None  # compressed-tensors' QuantizationScheme.

    @property
    def weight(self) -> Stored:
        return self.layout.tensors.get("weight_packed") or self.layout.tensors["weight"]

    def __len__(self) -> int:
        return self.weight.shape[0]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.layout.tensors.values())

    @property
    def label(self) -> str | None:
        """How the head is quantized, in a few words."""
        if self.method == "modelopt":
            return "modelopt nvfp4" if self.weight.dtype == "U8" else "modelopt fp8"
        return self.scheme and f"compressed-tensors {self.scheme.format}"

    def select(self, rows: Sequence[int]) -> dict[str, Stored | Streamed]:
        """The tensors of a head that has only `rows`, which must ascend. No value changes."""
        selected: dict[str, Stored | Streamed] = {}
        for suffix, tensor in self.layout.tensors.items():
            if self._per_row(suffix):
                blocks = partial(row_blocks, tensor, rows)
                selected[suffix] = Streamed(tensor.dtype, (len(rows), *tensor.shape[1:]), blocks)
            else:
                selected[suffix] = Streamed.of(self._slice(suffix, rows))
        return selected

    def floats(self, rows: Sequence[int]) -> Tensor:
        """The given rows, dequantized: [len(rows), H]."""
        if self.method == "dense":
            return self.weight.rows(rows)
        state = {suffix: self._slice(suffix, rows) for suffix in self.layout.tensors}
        if self.method == "compressed-tensors":
            return decompress(state, self.scheme)
        scale = state["weight_scale"].float()
        if self.weight.dtype != "U8":
            return state["weight"].float() * scale.reshape(-1, 1)
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

        values = unpack_fp4_from_uint8(state["weight"], len(rows), self.layout.hidden_size, torch.float32)
        scale = scale * state["weight_scale_2"].float()
        return (values.unflatten(1, (scale.shape[1], -1)) * scale[..., None]).flatten(1)

    @property
    def packs_zero_points(self) -> bool:
        return {"weight_packed", "weight_zero_point"} <= self.layout.tensors.keys()

    def _per_row(self, suffix: str) -> bool:
        if suffix == "weight_shape" or (suffix == "weight_zero_point" and self.packs_zero_points):
            return False
        return self.layout.tensors[suffix].shape[:1] == (len(self),)

    def _slice(self, suffix: str, rows: Sequence[int]) -> Tensor:
        tensor = self.layout.tensors[suffix]
        if self._per_row(suffix):
            return tensor.rows(rows)
        whole = tensor.read()
        if suffix == "weight_shape":
            return torch.tensor([len(rows), self.layout.hidden_size], dtype=whole.dtype)
        if suffix == "weight_zero_point" and whole.dtype == torch.int32:  # Zero points are packed along the rows.
            from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

            bits, shape = 32 * self.weight.shape[1] // self.layout.hidden_size, torch.Size((len(self), whole.shape[1]))
            return pack_to_int32(unpack_from_int32(whole, bits, shape, packed_dim=0)[list(rows)], bits, packed_dim=0)
        return whole

    def check_finite(self, rows: Sequence[int], tokens: Sequence[int], name: str) -> None:
        """Refuse a NaN or an infinity in `rows`. `tokens` holds each row's token, for the message."""
        done = 0
        for batch in batches(rows, 8 * self.layout.hidden_size):
            refuse_broken_rows(self.floats(batch), tokens[done : done + len(batch)], name)
            done += len(batch)

    def check(self, name: str) -> None:
        """Refuse a head whose rows we can't be sure to take out correctly."""
        prefix, tensors = self.layout.head, self.layout.tensors
        if unknown := tensors.keys() - _KNOWN[self.method]:
            raise SurgeryError(
                f"{name} stores {prefix}.{min(unknown)}, and logitsurgery can't tell how that tensor depends on the "
                "head's rows. Start from a release whose head is dense, compressed-tensors or ModelOpt."
            )
        quantized = self.method != "dense"
        if quantized != ("weight_scale" in tensors) or (not quantized and self.weight.dtype not in DENSE):
            raise SurgeryError(f"{name} stores {prefix} as {self.weight.dtype}, but no scale or config explains it.")
        if len(self.weight.shape) != 2 or (not quantized and self.weight.shape[1] != self.layout.hidden_size):
            raise SurgeryError(
                f"{prefix} of {name} has shape {self.weight.shape}, not [rows, {self.layout.hidden_size}]."
            )
        for suffix, tensor in tensors.items():
            shared = suffix != "bias" and tensor.shape in ((), (1,), (1, 1))
            special = suffix == "weight_shape" or (suffix == "weight_zero_point" and self.packs_zero_points)
            if not (shared or special or self._per_row(suffix)):
                raise SurgeryError(
                    f"{prefix}.{suffix} of {name} has shape {tensor.shape} for {len(self)} rows. Rows that share "
                    "block scales can't be parted: start from a release whose head is dense or scaled by row."
                )


def refuse_broken_rows(weight: Tensor, tokens: Sequence[int], name: str) -> None:
    low, high = weight.aminmax(dim=1)
    broken = (~(low.isfinite() & high.isfinite())).nonzero()[:, 0]
    if len(broken):
        raise SurgeryError(
            f"In the head of {name}, the row of token {tokens[int(broken[0])]} holds NaN or infinity. "
            "The checkpoint is damaged: download or save it again."
        )


def open_head(checkpoint: Checkpoint) -> StoredHead:
    layout = find_layout(checkpoint)
    head = StoredHead(layout, "dense")
    if "weight_scale" in layout.tensors:
        method = body_method(checkpoint)
        if method == "modelopt":
            head = StoredHead(layout, method)
        elif method == "compressed-tensors":
            scheme = head_scheme(checkpoint, layout.head)
            head = StoredHead(layout, method, scheme) if scheme else head
    head.check(checkpoint.name)
    return head


def open_rows(checkpoint: Checkpoint, pck04_keepset: PathLike | None = None) -> tuple[StoredHead, Sequence[int]]:
    """The head to take rows from, and the token of each row. No other function decides which token a stored row is."""
    head, marker = open_head(checkpoint), checkpoint.marker
    tokens: Sequence[int] = range(checkpoint.vocab_size)
    if marker and marker.rescue and marker.replaces_head:
        head = _original_head(checkpoint, marker.rescue, head)
    elif marker:
        tokens = marker.stored_tokens
    elif len(head) < checkpoint.vocab_size:
        # PCK-04 leaves no marker. Its keepset is named by the caller, lies beside the weights, or is in a variable.
        beside = [
            checkpoint.folder / name for name in ("pck04_keepset.json", "keepset.json") if name in checkpoint.files
        ]
        path = pck04_keepset or next(iter(beside), None) or os.environ.get(pck04.VARIABLE)
        if path:
            tokens = read_keepset(path, checkpoint.vocab_size, row_order=True).keep_ids
    if len(head) != len(tokens):
        raise SurgeryError(
            f"The head of {checkpoint.name} has {len(head)} rows, but its config describes {len(tokens)}. If PCK-04 "
            "pruned it, name the keepset that it was pruned with: --source-keepset FILE."
        )
    return head, tokens


def _original_head(checkpoint: Checkpoint, spec: RescueSpec, head: StoredHead) -> StoredHead:
    """All V rows of a rescued checkpoint of format 1, as a dense head."""
    files = ModelFiles(str(checkpoint.folder))
    rows = read_header(files.need(str(spec.rows_file))).get(str(spec.rows_tensor))
    if rows is None:
        raise SurgeryError(
            f"{checkpoint.name}/{spec.rows_file} lacks {spec.rows_tensor}. Prune the source model again."
        )
    bias = read_header(files.need(str(spec.file))).get(ORIGINAL_BIAS)
    tensors = {"weight": rows, **({"bias": bias} if bias else {})}
    embedding = spec.rows_tensor if spec.tied else None
    return StoredHead(Layout(head.layout.head, tensors, embedding, head.layout.hidden_size), "dense")


def row_numbers(tokens: Sequence[int], wanted: Iterable[int], name: str) -> list[int]:
    """The row numbers of the `wanted` tokens, in a head whose rows stand for `tokens`."""
    row_of = {token: row for row, token in enumerate(tokens)}
    wanted = list(wanted)
    gone = [token for token in wanted if token not in row_of]
    if gone:
        raise SurgeryError(
            f"The head of {name} has no row for {len(gone)} of these ids (first {gone[:5]}): they were pruned, or "
            "lie outside the vocabulary. Use the unpruned model."
        )
    return [row_of[token] for token in wanted]
