"""Reads a GGUF model, whole or split: its heads, and the bytes that a decode step reads."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.gguf_file import Field, GgufTensor, read_gguf

PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_EMBEDDING, _OUTPUT, _MTP_HEAD = "token_embd.weight", "output.weight", ".nextn.shared_head_head.weight"


@dataclass(frozen=True)
class GgufModel:
    parts: list[Path]
    fields: dict[str, Field]
    tensors: dict[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return str(self.value("general.architecture"))

    def value(self, key: str, default: Any = None) -> Any:
        return self.fields[key].value if key in self.fields else default

    def setting(self, key: str) -> Any:
        return self.value(f"{self.architecture}.{key}")

    def tokenizer_setting(self, key: str, default: Any = None) -> Any:
        return self.value(f"tokenizer.ggml.{key}", default)

    @property
    def head(self) -> GgufTensor | None:
        """The output tensor, or else the tied embedding. None for an adapter or a projector."""
        return self.tensors.get(_OUTPUT) or self.tensors.get(_EMBEDDING)

    @property
    def is_tied(self) -> bool:
        return _OUTPUT not in self.tensors

    @property
    def heads(self) -> list[GgufTensor]:
        """The model's own head, and those of its MTP layers."""
        of_mtp = [tensor for name, tensor in self.tensors.items() if name.endswith(_MTP_HEAD)]
        return [self.head, *of_mtp] if self.head else of_mtp

    @property
    def body_quantization(self) -> str | None:
        """The tensor type that holds most of the layers' bytes, or None if that type is a plain float."""
        sizes: Counter[str] = Counter()
        for name, tensor in self.tensors.items():
            sizes[tensor.kind.name] += tensor.content.nbytes if name.startswith("blk.") else 0
        return next((kind for kind, _ in sizes.most_common(1) if kind not in ("F32", "F16", "BF16")), None)

    def body_bytes(self, batch: int) -> int:
        """The bytes that a step reads beside the head. Embeddings are left out, and only the active experts count."""
        layers = (self.setting("block_count") or 0) - (self.setting("nextn_predict_layers") or 0)
        unused_share = 1 - (self.setting("expert_used_count") or 1) / (self.setting("expert_count") or 1)
        total = 0.0
        for name, tensor in self.tensors.items():
            is_mtp = name.startswith("blk.") and int(name.split(".")[1]) >= layers
            if name != _OUTPUT and not name.endswith(_EMBEDDING) and not is_mtp:
                total += tensor.content.nbytes * (1 - unused_share**batch if "_exps." in name else 1)
        return round(total)


def shape_of(head: GgufTensor) -> tuple[int, int]:
    """The rows and the hidden size."""
    return head.shape[0], head.shape[1]


def open_gguf(path: Path) -> GgufModel:
    """Open a GGUF model. `path` may be any part of a split model."""
    parts = [path]
    if match := PART.fullmatch(path.name):
        parts = [path.with_name(f"{match[1]}-{at:05}-of-{match[2]}.gguf") for at in range(1, int(match[2]) + 1)]
    contents = [read_gguf(part) for part in parts]
    fields = contents[0][0] if contents else {}
    if "general.architecture" not in fields or ("split.count" in fields and fields["split.count"].value > len(parts)):
        raise SurgeryError(f"{path} is no whole model. If it is part of a split model, give it its own name back.")
    tensors = {tensor.name: tensor for _, of_part in contents for tensor in of_part}
    return GgufModel(parts, fields, tensors)
