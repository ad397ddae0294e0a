"""A GGUF file as a `Checkpoint`, for the commands that take a model in either form."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.folder import Checkpoint, model_name, open_checkpoint
from logitsurgery.surgery.checkpoint.gguf_model import GgufModel, open_gguf
from logitsurgery.surgery.checkpoint.gguf_tokenizer import WORD_PATTERNS, build_tokenizer, tokens_of
from logitsurgery.surgery.io.paths import starts_as_gguf
from logitsurgery.surgery.options.fields import PathLike


@dataclass(frozen=True, eq=False, kw_only=True)
class GgufCheckpoint(Checkpoint):
    """A GGUF model. `folder` is the file itself, and `files` is empty."""

    gguf: GgufModel

    @cached_property
    def config(self) -> dict[str, Any]:
        """The sizes and the special ids, under transformers' names."""
        gguf = self.gguf
        ids = {key.rpartition(".")[2]: gguf.value(key) for key in gguf.fields if key.endswith("_token_id")}
        vocab = len(gguf.tokenizer_setting("tokens"))
        return {**ids, "vocab_size": vocab, "max_position_embeddings": gguf.setting("context_length")}

    @property
    def is_encoder_decoder(self) -> bool:
        return any(name.startswith("enc.") for name in self.gguf.tensors)

    @property
    def warnings(self) -> list[str]:
        pre = self.gguf.tokenizer_setting("pre")
        if self.gguf.tokenizer_setting("model") != "gpt2" or pre in WORD_PATTERNS:
            return []
        return [
            f"{self.name} cuts text into words by a rule ({pre}) that logitsurgery does not know, so Llama 3's stands "
            "in for it. Counts and scores are a little off. A trimmed file is right all the same."
        ]

    @cached_property
    def piece_scores(self) -> dict[str, float]:
        if self.gguf.tokenizer_setting("model") != "llama":
            return {}
        return dict(zip(tokens_of(self.gguf), self.gguf.tokenizer_setting("scores"), strict=False))

    def load_tokenizer(self) -> Any:
        return build_tokenizer(self.gguf)


def has_gguf_suffix(model: PathLike) -> bool:
    return Path(model_name(model)).suffix.lower() == ".gguf"


def is_gguf(model: PathLike) -> bool:
    """Whether `model` is a GGUF file, by suffix or first bytes.

    The Hub's cache and Ollama store files with no suffix.
    """
    return has_gguf_suffix(model) or starts_as_gguf(os.path.expanduser(model))


def as_checkpoint(gguf: GgufModel) -> GgufCheckpoint:
    path = gguf.parts[0].resolve() if len(gguf.parts) == 1 else gguf.parts[0].absolute()
    if not gguf.tokenizer_setting("tokens"):
        raise SurgeryError(f"{path} has no vocabulary. Name a language model, not an adapter or a projector.")
    return GgufCheckpoint(str(path), path, (), gguf=gguf)


def open_model(model: PathLike, trust_remote_code: bool = False, revision: str | None = None) -> Checkpoint:
    """Open a GGUF file, a folder or a Hub id."""
    path = Path(os.path.expanduser(model_name(model)))
    if is_gguf(path) and not path.is_dir():
        return as_checkpoint(open_gguf(path))
    return open_checkpoint(model, trust_remote_code, revision)
