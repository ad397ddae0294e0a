"""What a keepset is checked against: which token each id stands for."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True, eq=False)
class Tokens:
    tokenizer: Any
    size: int  # V, the width of the logits. It may exceed the number of tokens.

    @cached_property
    def pieces(self) -> dict[int, str]:
        """Every id that has both a token and a logit."""
        return dict(sorted((token, piece) for piece, token in self.tokenizer.get_vocab().items() if token < self.size))

    @cached_property
    def fingerprint(self) -> str:
        return "sha256:" + hashlib.sha256(json.dumps(list(self.pieces.items())).encode()).hexdigest()
