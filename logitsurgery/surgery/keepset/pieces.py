"""What a trimmed tokenizer needs beside the tokens that were asked for.

BPE reaches a token through a chain of merges, so every piece on that chain must stay. And any tokenizer needs an
alphabet in which to spell the rest.
"""

import math
from collections.abc import Callable, Iterable
from functools import cached_property

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.gguf_tokenizer import split_merge
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary

Order = Callable[[str, str], float]  # Of all neighbours, the two with the lowest value merge. Infinity means never.


class Pieces:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._model = vocabulary, vocabulary.definition["model"]
        self._ids = {piece: token for token, piece in vocabulary.pieces.items()}
        kind, name = self._model["type"], vocabulary.checkpoint.name if vocabulary.checkpoint else "this model"
        affixes = [key for key in ("continuing_subword_prefix", "end_of_word_suffix") if self._model.get(key)]
        if kind not in ("BPE", "Unigram") or affixes:
            found = f"BPE with {affixes[0]}" if affixes else kind
            raise SurgeryError(f"The tokenizer of {name} is {found}, and only plain BPE and Unigram can be trimmed.")

    def alphabet(self) -> set[int]:
        """The tokens of single characters that bytes can't stand in for, and the token for unknown ones."""
        has_bytes = self._model.get("byte_fallback")

        def is_spelled_in_bytes(character: str) -> bool:
            return bool(has_bytes) and all(f"<0x{byte:02X}>" in self._ids for byte in character.encode())

        letters = {token for piece, token in self._ids.items() if len(piece) == 1 and not is_spelled_in_bytes(piece)}
        unknown = self._ids.get(self._model.get("unk_token"), self._model.get("unk_id"))
        return letters if unknown is None else letters | {unknown}

    def closed(self, tokens: Iterable[int]) -> list[int]:
        """`tokens` in their order, each after the pieces that lead to it. So no prefix of the list lacks a piece."""
        ordered: dict[int, None] = {}

        def add(token: int) -> None:
            if token not in ordered:
                for part in self._parts(token):
                    add(part)
                ordered[token] = None

        for token in tokens:
            add(token)
        return list(ordered)

    def _parts(self, token: int) -> list[int]:
        piece = self._vocabulary.pieces.get(token, "")
        return [self._ids[part] for order in self._orders for part in _last_merge(piece, order) if part in self._ids]

    @cached_property
    def _orders(self) -> list[Order]:
        """llama.cpp merges a SentencePiece vocabulary by its scores, and may break a tie otherwise than we do."""
        if self._model["type"] != "BPE":
            return []
        ranks = {merge_parts(merge): rank for rank, merge in enumerate(self._model["merges"])}
        orders: list[Order] = [lambda left, right: ranks.get((left, right), math.inf)]
        scores = self._vocabulary.checkpoint.piece_scores if self._vocabulary.checkpoint else {}
        if scores:
            orders.append(lambda left, right: -scores.get(left + right, -math.inf))
        return orders


def merge_parts(merge: str | list[str]) -> tuple[str, str]:
    """Older files write a merge as one string."""
    return split_merge(merge) if isinstance(merge, str) else (merge[0], merge[1])


def _last_merge(piece: str, order: Order) -> list[str]:
    """The two parts from which BPE makes `piece`, or none if it never does.

    Many pairs may spell a piece. But no merge crosses its edges, so it is made in any text as it is made alone.
    """
    parts = list(piece)
    values = list(map(order, parts, parts[1:]))
    while values and min(values) < math.inf:
        if len(parts) == 2:
            return parts
        at = values.index(min(values))
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
        del values[at]
        for beside in range(max(0, at - 1), min(at + 1, len(values))):
            values[beside] = order(parts[beside], parts[beside + 1])
    return []
