"""Finds out what a server serves before it is trusted: whose tokenizer, and which tokens it can emit."""

from dataclasses import dataclass

import numpy as np

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint, open_checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT
from logitsurgery.surgery.inference.apis import DROPPED
from logitsurgery.surgery.inference.server import Server

_PROBE = 48  # A probe asks about this many kept tokens, and as many dropped ones.


def served_checkpoint(server: Server, trust_remote_code: bool) -> Checkpoint:
    try:
        return open_checkpoint(server.root, trust_remote_code)
    except SurgeryError as error:
        raise SurgeryError(
            f"The tokenizer of {server.url} is not at hand. Name it with --tokenizer MODEL. {error}"
        ) from error


def window_length(server: Server) -> int:
    """The most tokens to send at once. The server must have room left for one token of an answer."""
    return min(CONTEXT, server.context - 1) if server.context else CONTEXT


def check_served_tokenizer(server: Server, vocabulary: Vocabulary, name: str) -> None:
    spread = list(vocabulary.pieces)[:: max(1, len(vocabulary.pieces) // 64)]
    text = "The naïve parser read 1,024 tokens:\n\tПривет, 世界! " + " ".join(map(vocabulary.text, spread))
    ours, theirs = vocabulary.encode(text), server.tokenize(text)
    # Our tokenizer for a GGUF file may cut a text otherwise than llama.cpp does. Each id must still mean the same.
    is_gguf = isinstance(vocabulary.checkpoint, GgufCheckpoint)
    agrees = vocabulary.spell(ours).split() == vocabulary.spell(theirs).split() if is_gguf else ours == theirs
    if not agrees or server.vocab_size not in (None, vocabulary.size):
        raise SurgeryError(
            f"{server.url} serves {server.model} with another tokenizer than that of {name}, so token ids would mean "
            "other text. Check the URL and the reference."
        )


@dataclass(frozen=True)
class TokenProbe:
    """What a server says of a sample of tokens."""

    scored: set[int]
    dropped: set[int]


def probe_tokens(server: Server, vocabulary: Vocabulary, keepset: Keepset | None, stop_ids: list[int]) -> TokenProbe:
    # Of the added tokens only the stop tokens are sent. Others may stand for pictures or sounds.
    ordinary = np.setdiff1d(list(vocabulary.pieces), list(vocabulary.tokenizer.added_tokens_decoder))
    kept = np.isin(ordinary, keepset.keep_ids if keepset else ())
    count = min(_PROBE, (server.context or 1024) // 4)
    random = np.random.default_rng(0)
    ids = [token for part in (ordinary[kept], ordinary[~kept]) for token in random.permutation(part)[:count].tolist()]
    ids += stop_ids
    replies = server.prompt_logprobs([ids[0], *ids], 1)
    dropped = {token for token, reply in zip(ids, replies, strict=True) if reply.get(token, DROPPED) <= DROPPED}
    return TokenProbe(set(ids) - dropped, dropped)
