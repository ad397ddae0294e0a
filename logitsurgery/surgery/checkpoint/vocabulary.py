"""A model's tokenizer, with the facts about it that surgery needs."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.source import Source, first_line

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True, eq=False)
class Vocabulary:
    tokenizer: Any
    size: int  # V: the width of the logits, which may exceed the number of tokens

    @cached_property
    def pieces(self) -> dict[int, str]:
        """Every id that has both a token and a logit."""
        return dict(sorted((token, piece) for piece, token in self.tokenizer.get_vocab().items() if token < self.size))

    @cached_property
    def fingerprint(self) -> str:
        return "sha256:" + hashlib.sha256(json.dumps(list(self.pieces.items())).encode()).hexdigest()

    @cached_property
    def backend(self) -> Any:
        """The `tokenizers` object, without any truncation or padding that its file may have stored."""
        backend = self.tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def definition(self) -> dict[str, Any]:
        return dict(json.loads(self.backend.to_str()))

    @cached_property
    def start(self) -> list[int]:
        """What the tokenizer puts before plain text: a BOS token or nothing."""
        bos = self.tokenizer.bos_token_id
        return [bos] if self.backend.encode("a").ids[:1] == [bos] else []

    @cached_property
    def bytes_of(self) -> dict[int, bytes]:
        """The bytes that each token writes."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        added = self.tokenizer.added_tokens_decoder
        byte_level = "ByteLevel" in json.dumps([self.definition["decoder"], self.definition["pre_tokenizer"]])
        alphabet = {char: byte for byte, char in bytes_to_unicode().items()}

        def spell(token: int, piece: str) -> bytes:
            if byte_level and token not in added and all(char in alphabet for char in piece):
                return bytes(alphabet[char] for char in piece)
            if match := _BYTE_PIECE.fullmatch(piece):
                return bytes.fromhex(match[1])
            return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

        return {token: spell(token, piece) for token, piece in self.pieces.items()}

    def encode(self, text: str) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=False).ids)

    def text(self, *tokens: int) -> str:
        """Tokens as a person would read them."""
        spelled = b"".join(self.bytes_of.get(token, f"<id {token}>".encode()) for token in tokens)
        return spelled.decode(errors="backslashreplace")


def load_vocabulary(source: Source) -> Vocabulary:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=source.trust_remote_code)
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file
        raise SurgeryError(f"Can't load the tokenizer of {source.name}: {first_line(error)}") from error
    # Without tokenizer files, transformers may build a tokenizer that holds only its special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise SurgeryError(f"{source.name} has no fast tokenizer. Put the model's tokenizer.json in its folder.")
    return Vocabulary(tokenizer, source.vocab_size)
