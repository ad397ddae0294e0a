"""A head as a checkpoint stores it, dense or quantized: its rows as they are, or as floats."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.pck04 import find_marker
from logitsurgery.surgery.checkpoint.layout import Layout, find_layout
from logitsurgery.surgery.checkpoint.quantization import body_method, head_scheme
from logitsurgery.surgery.checkpoint.schemes import decompress
from logitsurgery.surgery.checkpoint.source import Source, open_source
from logitsurgery.surgery.checkpoint.tensors import DENSE, Stored, Streamed, batches, read_header
from logitsurgery.surgery.io.storage import PathLike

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
    method: str  # a key of _KNOWN
    scheme: Any = None  # compressed-tensors' QuantizationScheme

    @property
    def weight(self) -> Stored:
        return self.layout.tensors.get("weight_packed") or self.layout.tensors["weight"]

    def __len__(self) -> int:
        return self.weight.shape[0]

    @property
    def label(self) -> str | None:
        """How the head is quantized, in a few words."""
        if self.method == "modelopt":
            return "modelopt nvfp4" if self.weight.dtype == "U8" else "modelopt fp8"
        return self.scheme and f"compressed-tensors {self.scheme.format}"

    def select(self, rows: Sequence[int]) -> dict[str, Stored | Streamed]:
        """The tensors of a head that has only these rows, which ascend. No value changes."""
        selected: dict[str, Stored | Streamed] = {}
        for suffix, tensor in self.layout.tensors.items():
            if self._per_row(suffix):
                blocks = partial(_row_blocks, tensor, rows)
                selected[suffix] = Streamed(tensor.dtype, (len(rows), *tensor.shape[1:]), blocks)
            else:
                selected[suffix] = Streamed.of(self._slice(suffix, rows))
        return selected

    def floats(self, rows: Sequence[int]) -> Tensor:
        """[len(rows), H], dequantized. The rows ascend."""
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
        if suffix == "weight_zero_point" and whole.dtype == torch.int32:  # packed along the rows
            from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

            bits, shape = self.scheme.weights.num_bits, torch.Size((len(self), whole.shape[1]))
            return pack_to_int32(unpack_from_int32(whole, bits, shape, packed_dim=0)[list(rows)], bits, packed_dim=0)
        return whole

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


def _row_blocks(tensor: Stored, rows: Sequence[int]) -> Iterable[Tensor]:
    return map(tensor.rows, batches(rows, tensor.row_bytes))


def open_head(source: Source) -> StoredHead:
    layout = find_layout(source)
    head = StoredHead(layout, "dense")
    if "weight_scale" in layout.tensors:
        method = body_method(source)
        if method == "modelopt":
            head = StoredHead(layout, method)
        elif method == "compressed-tensors" and (scheme := head_scheme(source, layout.head)):
            head = StoredHead(layout, method, scheme)
    head.check(source.name)
    return head


def row_numbers(held: Sequence[int], token_ids: Iterable[int], name: str) -> list[int]:
    """Where these tokens lie in a head whose rows are the tokens `held`."""
    position = {token: row for row, token in enumerate(held)}
    token_ids = list(token_ids)
    if gone := [token for token in token_ids if token not in position]:
        raise SurgeryError(
            f"The head of {name} has no row for {len(gone)} of these ids (first {gone[:5]}): they were pruned, or "
            "lie outside the vocabulary. Use the unpruned model."
        )
    return [position[token] for token in token_ids]


def original_head(source: Source, head: StoredHead) -> StoredHead:
    """All V rows of a rescued checkpoint, as a dense head."""
    assert source.marker is not None and source.marker.rescue is not None
    spec, files = source.marker.rescue, ModelFiles(str(source.folder))
    rows = read_header(files.need(spec.rows_file)).get(spec.rows_tensor)
    if rows is None:
        raise SurgeryError(f"{source.name}/{spec.rows_file} lacks {spec.rows_tensor}. Prune the source model again.")
    bias = read_header(files.need(spec.file)).get("original.bias")
    tensors = {"weight": rows, **({"bias": bias} if bias else {})}
    embedding = spec.rows_tensor if spec.tied else None
    return StoredHead(Layout(head.layout.head, tensors, embedding, head.layout.hidden_size), "dense")


def head_rows(path: PathLike, token_ids: Iterable[int], *, trust_remote_code: bool = False) -> Tensor:
    """The head's rows for these original token ids, in their order: [len(token_ids), H].

    A dense head keeps its dtype, and a quantized one is dequantized to float32. A pruned id raises SurgeryError.
    """
    source = open_source(path, trust_remote_code).with_weights()
    head, marker = open_head(source), source.marker
    if marker is None and source.hf_config is not None:
        marker = find_marker(source.hf_config, ModelFiles(str(source.folder)))
    held: Sequence[int] = marker.keep_ids if marker else range(source.vocab_size)
    if marker and marker.rescue:
        head, held = original_head(source, head), range(source.vocab_size)
    if len(head) != len(held):
        raise SurgeryError(f"The head of {source.name} has {len(head)} rows, but its config describes {len(held)}.")
    rows = row_numbers(held, map(int, token_ids), source.name)
    if not rows:
        return head.floats([0])[:0]
    ascending, order = torch.tensor(rows).unique(return_inverse=True)
    return head.floats(ascending.tolist())[order]
