"""Finds the tensors of a checkpoint that are indexed by token id, and slices them.

The model's class is built with the old config and with the new config. Any tensor whose shape changes is per token.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.layout import EMBEDDING_NAMES, HEAD_NAMES, Layout, check_linear_head, skeleton
from logitsurgery.surgery.checkpoint.quantization import body_method
from logitsurgery.surgery.checkpoint.saving import Tensors
from logitsurgery.surgery.checkpoint.stored_head import StoredHead
from logitsurgery.surgery.checkpoint.tensors import Stored, read_header
from logitsurgery.surgery.trim.ids import IdMap


@dataclass(frozen=True)
class _Shapes:
    """Which modules depend on the vocabulary.

    The key is a module's last name, since checkpoints nest it differently.
    """

    tables: dict[str, tuple[int, int]]  # The old shape of each module that has a row for each token.
    fixed: set[str]  # The modules and parameters that do not depend on the vocabulary.


def built_class(checkpoint: Checkpoint) -> Any:
    model = skeleton(checkpoint)
    if model is None:
        raise SurgeryError(
            f"Can't trim {checkpoint.name}: transformers can't build its class, so nothing says which tensors are "
            "indexed by token id. If the class comes with the model, pass --trust-remote-code."
        )
    check_linear_head(checkpoint, model)
    return model


def token_tables(source: Checkpoint, trimmed: Checkpoint, ids: IdMap) -> list[StoredHead]:
    """The source's modules that have a row for each token. Of `trimmed` only the config is read."""
    shapes = _compare_classes(source, trimmed, ids)
    sizes = {rows for rows, _ in shapes.tables.values()} | {ids.vocab}
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in source.tensors.items():
        prefix, _, suffix = name.rpartition(".")
        modules[prefix][suffix] = tensor
    tables = []
    for prefix, tensors in modules.items():
        leaf, weight = prefix.rpartition(".")[2], tensors.get("weight_packed") or tensors.get("weight")
        if leaf in shapes.tables and leaf not in shapes.fixed:
            tables.append(_table(source, prefix, tensors, shapes.tables[leaf][1], sizes))
        # The class may know a table by another name, or not at all, as with an MTP layer's tables.
        elif leaf in (*shapes.tables, *HEAD_NAMES, *EMBEDDING_NAMES) and weight and weight.shape[0] in sizes:
            tables.append(_table(source, prefix, tensors, weight.shape[-1], sizes))
        else:
            named = {f"{prefix}.{suffix}".lstrip("."): tensor for suffix, tensor in tensors.items()}
            _refuse_unknown(source.name, named, sizes, shapes.fixed)
    for file in source.companions:
        if file.endswith(".safetensors") and source.has_weights:
            _refuse_unknown(f"{source.name}/{file}", read_header(source.folder / file), sizes, shapes.fixed)
    return tables


def sliced(tables: list[StoredHead], ids: IdMap) -> Tensors:
    tensors: Tensors = {}
    for table in tables:
        rows = ids.rows(len(table))
        if table.packs_zero_points and len(rows) % 8:
            raise SurgeryError(f"Engines pack zero points 8 rows at a time, and K = {len(rows)}. Use a multiple of 8.")
        tensors |= {f"{table.layout.head}.{suffix}": tensor for suffix, tensor in table.select(rows).items()}
    return tensors


def _compare_classes(source: Checkpoint, trimmed: Checkpoint, ids: IdMap) -> _Shapes:
    before, after = built_class(source), built_class(trimmed)
    old, new = (
        dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers()]) for model in (before, after)
    )
    shapes = _Shapes({}, set())
    for name, tensor in old.items():
        prefix, _, suffix = name.rpartition(".")
        leaf = prefix.rpartition(".")[2]
        if name in new and new[name].shape == tensor.shape:
            shapes.fixed.add(leaf if suffix in ("weight", "bias") else suffix)
            continue
        is_table = isinstance(before.get_submodule(prefix), nn.Embedding | nn.Linear) and suffix in ("weight", "bias")
        if not is_table or name not in new or new[name].shape != (ids.count_below(len(tensor)), *tensor.shape[1:]):
            raise SurgeryError(
                f"Can't trim {source.name}: {name} depends on the vocabulary's size, but is no plain table of tokens."
            )
        if suffix == "weight":
            shapes.tables[leaf] = (tensor.shape[0], tensor.shape[1])
    if after.get_input_embeddings().weight.shape == before.get_input_embeddings().weight.shape:
        raise SurgeryError(f"Can't trim {source.name}: the size of its embedding does not follow its vocab_size.")
    return shapes


def _table(source: Checkpoint, prefix: str, tensors: dict[str, Stored], width: int, sizes: set[int]) -> StoredHead:
    method = str(body_method(source)) if "weight_scale" in tensors else "dense"
    if "weight_shape" in tensors and source.has_weights:
        width = int(tensors["weight_shape"].read()[1])
    table = StoredHead(Layout(prefix, tensors, None, width), method)
    if method not in ("dense", "compressed-tensors", "modelopt") or not tensors.keys() & {"weight", "weight_packed"}:
        raise SurgeryError(
            f"Can't trim {source.name}: {prefix} is stored as {', '.join(tensors)}, whose rows can't be parted. Start "
            "from a release in which it is dense, compressed-tensors or ModelOpt."
        )
    table.check(source.name)
    if len(table) not in sizes:
        raise SurgeryError(
            f"Can't trim {source.name}: {prefix} has {len(table):,} rows, and the config describes {max(sizes):,}."
        )
    return table


def _refuse_unknown(where: str, tensors: dict[str, Stored], sizes: set[int], fixed: set[str]) -> None:
    for name, tensor in tensors.items():
        if (sizes.intersection(tensor.shape) and fixed.isdisjoint(name.split(".")[-3:])) or name.endswith("d2t"):
            raise SurgeryError(
                f"Can't trim {where}: {name} has the shape {tensor.shape}, so it may be indexed by token id or hold "
                "ids, and logitsurgery does not know it."
            )
