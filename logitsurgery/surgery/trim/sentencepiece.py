"""Trims a SentencePiece model, so that programs which read `tokenizer.model` tokenize as `tokenizer.json` does."""

import copy
from typing import Any

from logitsurgery.errors import SurgeryError, first_line
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.sentencepiece_model import FILE
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.trim.ids import IdMap


def special_pieces(model: Any) -> set[int]:
    """The ids of the pieces that SentencePiece matches by their text, or can't load without."""
    return {token for token, piece in enumerate(model.pieces) if piece.type not in (piece.NORMAL, piece.UNUSED)}


def trimmed_sentencepiece(checkpoint: Checkpoint, vocabulary: Vocabulary, ids: IdMap) -> bytes:
    from sentencepiece import SentencePieceProcessor

    source, added = checkpoint.sentencepiece, vocabulary.tokenizer.added_tokens_decoder
    for token, piece in enumerate(source.pieces):
        # A tokenizer's config may give a spare piece another text.
        if (
            piece.type == piece.NORMAL
            and token not in added
            and vocabulary.pieces.get(token, piece.piece) != piece.piece
        ):
            raise SurgeryError(
                f"Can't trim {checkpoint.name}: the id {token} is {piece.piece!r} in its {FILE}, and "
                f"{vocabulary.pieces[token]!r} in its tokenizer. If no program reads that file, trim a copy without it."
            )
    model = copy.deepcopy(source)
    del model.pieces[:]
    model.pieces.extend(piece for token, piece in enumerate(source.pieces) if token in ids)
    model.trainer_spec.vocab_size = len(model.pieces)
    for role in ("unk_id", "bos_id", "eos_id", "pad_id"):
        setattr(model.trainer_spec, role, ids.new(getattr(source.trainer_spec, role)))
    if hasattr(model, "self_test_data"):  # Older releases test a model on these samples. Newer ones lack the field.
        model.ClearField("self_test_data")
    model.DiscardUnknownFields()
    content: bytes = model.SerializeToString()
    try:
        SentencePieceProcessor(model_proto=content)
    except RuntimeError as error:
        raise SurgeryError(f"Can't trim {checkpoint.name}: its {FILE} would not load ({first_line(error)}).") from error
    return content
