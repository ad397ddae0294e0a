"""Which tokens a trimmed model keeps: the keepset's, and whatever the model and its tokenizer can't do without."""

from collections.abc import Iterable

from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.keepset.origin import ranking_of
from logitsurgery.surgery.keepset.pieces import Pieces
from logitsurgery.surgery.keepset.pins import required_tokens
from logitsurgery.surgery.trim.gguf import DEFAULT_IDS, settings_of
from logitsurgery.surgery.trim.named import rows_for_processor, tokens_known_by_text
from logitsurgery.surgery.trim.sentencepiece import special_pieces
from logitsurgery.surgery.trim.settings import named_ids
from logitsurgery.surgery.trim.side_files import settings_files


def required_for_trimming(checkpoint: Checkpoint, vocabulary: Vocabulary, pieces: Pieces) -> dict[str, set[int]]:
    """The tokens that trimming must keep, by reason. An id that a config names is included even if it has no token."""
    if isinstance(checkpoint, GgufCheckpoint):
        settings = [settings_of(checkpoint.gguf)]
    else:
        settings = [checkpoint.config, *settings_files(checkpoint).values()]
    named = set().union(*map(named_ids, settings), rows_for_processor(checkpoint, vocabulary))
    named.update(tokens_known_by_text(checkpoint, vocabulary, settings))
    named.update(special_pieces(checkpoint.sentencepiece) if checkpoint.sentencepiece else ())
    named.update(DEFAULT_IDS)  # A folder keeps llama.cpp's default ids too, so that one keepset serves its GGUF file.
    named.update(vocabulary.backend.encode("").ids)  # The ids that the tokenizer's post-processor adds.
    required = required_tokens(checkpoint, vocabulary)
    required["special"] |= {token for token in named if 0 <= token < vocabulary.size} - required["byte"]
    required["alphabet"] = pieces.alphabet() - required["byte"]
    return required


@stage("Finding the pieces of each token")
def complete_for_trimming(checkpoint: Checkpoint, vocabulary: Vocabulary, tokens: Iterable[int]) -> list[int]:
    """`tokens`, the tokens that the model needs, and every piece that the tokenizer merges to reach any of them."""
    pieces = Pieces(vocabulary)
    return pieces.closed([*_required(checkpoint, vocabulary, pieces), *filter(vocabulary.pieces.__contains__, tokens)])


@stage("Finding the pieces of each token")
def rank_for_trimming(checkpoint: Checkpoint, vocabulary: Vocabulary, keepset: Keepset) -> tuple[list[int], int]:
    """The keepset's ranking with each token after its pieces, and how many tokens at its start must be kept."""
    pieces = Pieces(vocabulary)
    pins = set().union(*keepset.pinned.values()) if "ranking" in keepset.origin else keepset.keep_ids
    pinned = pieces.closed([*_required(checkpoint, vocabulary, pieces), *sorted(vocabulary.pieces.keys() & pins)])
    ranked = filter(vocabulary.pieces.__contains__, ranking_of(keepset, vocabulary.size).tolist())
    return pieces.closed([*pinned, *ranked]), len(pinned)


def _required(checkpoint: Checkpoint, vocabulary: Vocabulary, pieces: Pieces) -> list[int]:
    return sorted(set().union(*required_for_trimming(checkpoint, vocabulary, pieces).values()))
