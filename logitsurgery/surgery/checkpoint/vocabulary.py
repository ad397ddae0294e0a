"""A model's tokenizer, with the facts about it that surgery needs."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from logitsurgery.errors import SurgeryError, first_line
from logitsurgery.runtime_patch.format.tokens import Tokens
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.io.storage import read_json_object

_STOP_KEY = re.compile(r"(.*_)?(eos|eot|eod|stop)(_token)?_ids?")
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True, eq=False)
class Vocabulary(Tokens):
    # The checkpoint that the tokenizer came from. Its other files name stop tokens and templates.
    checkpoint: Checkpoint | None = None

    @cached_property
    def stop_strings(self) -> list[str]:
        """The added tokens that end an answer, as a chat template spells them."""
        ids = stop_tokens(self.checkpoint, self) if self.checkpoint else {self.tokenizer.eos_token_id}
        return [token.content for id, token in self.tokenizer.added_tokens_decoder.items() if id in ids]

    @cached_property
    def processor_template(self) -> str | None:
        """The chat template in a multimodal model's processor files, which the tokenizer does not read, or None."""
        for name in ("chat_template.json", "processor_config.json"):
            if self.checkpoint and (self.checkpoint.folder / name).is_file():
                template = read_json_object(self.checkpoint.folder / name).get("chat_template")
                if isinstance(template, str):
                    return template
        return None

    @cached_property
    def has_tokens_without_logit(self) -> bool:
        return len(self.pieces) < len(self.tokenizer)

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

    def spell(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self.bytes_of.get(token) or f"<id {token}>".encode() for token in tokens)

    def text(self, *tokens: int) -> str:
        """Tokens as a person would read them."""
        return self.spell(tokens).decode(errors="backslashreplace")


@stage("Loading the tokenizer")
def load_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    try:
        tokenizer = checkpoint.load_tokenizer()
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file.
        raise SurgeryError(f"Can't load the tokenizer of {checkpoint.name}: {first_line(error)}") from error
    # Without tokenizer files, transformers may build a tokenizer that holds only its special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise SurgeryError(f"{checkpoint.name} has no fast tokenizer. Put the model's tokenizer.json in its folder.")
    return Vocabulary(tokenizer, checkpoint.vocab_size, checkpoint)


def stop_tokens(checkpoint: Checkpoint, vocabulary: Vocabulary) -> set[int]:
    """Every id that ends an answer, from the config at any level, the generation config and the tokenizer."""
    text_config = checkpoint.hf_config.get_text_config() if checkpoint.hf_config else None
    defaults = [{"eos_token_id": getattr(level, "eos_token_id", None)} for level in (vocabulary.tokenizer, text_config)]
    return (
        set(ids_under(_STOP_KEY, [checkpoint.config, checkpoint.generation_config, defaults]))
        & vocabulary.pieces.keys()
    )


def ids_under(key: Any, value: Any, wanted: bool = False) -> Iterator[int]:
    """The whole numbers in a config, at any depth, whose key matches the pattern `key`."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from ids_under(key, inner, bool(key.fullmatch(name)))
    elif isinstance(value, list):
        for inner in value:
            yield from ids_under(key, inner, wanted)
    elif wanted and type(value) is int:
        yield value
