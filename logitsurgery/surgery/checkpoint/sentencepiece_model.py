"""A folder's `tokenizer.model`, in SentencePiece's own schema. llama.cpp's converter reads its scores."""

from pathlib import Path
from typing import Any

from logitsurgery.runtime_patch.format.limits import MAX_SMALL_FILE, read_limited

FILE = "tokenizer.model"


def read_sentencepiece(folder: Path) -> Any:
    """The `ModelProto` of `tokenizer.model`. None if the file is missing, or is another tokenizer's, like Llama 3's."""
    if not (folder / FILE).is_file():
        return None
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        model = ModelProto.FromString(read_limited(folder / FILE, MAX_SMALL_FILE))
    except DecodeError:
        return None
    return model if model.pieces else None
