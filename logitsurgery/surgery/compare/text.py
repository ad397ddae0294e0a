"""The text on which the heads are compared, and the order in which a pruned head would keep its tokens."""

from dataclasses import dataclass, replace

from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT, Corpus
from logitsurgery.surgery.keepset.counts import count
from logitsurgery.surgery.keepset.pins import required_tokens
from logitsurgery.surgery.keepset.selection import FEWEST_DOCUMENTS, rank_vocabulary, use_small_sources_whole
from logitsurgery.surgery.options.making import BuildKeepsetOptions
from logitsurgery.surgery.scoring.texts import Text, TextOptions, choose_text


@dataclass(frozen=True)
class Workload:
    text: Text
    # The pinned tokens, with the others ranked in its origin. None if pruning can't be judged.
    keepset: Keepset | None
    warnings: list[str]


def read_workload(options: TextOptions, checkpoint: Checkpoint, vocabulary: Vocabulary) -> Workload:
    """The ranking is the one that `build-keepset` would make, and the text is what `verify` would then score."""
    if not options.corpus:
        text = choose_text(options, checkpoint, vocabulary, CONTEXT, None)
        return Workload(text, None, [*text.warnings, "Pruning is not offered without a --corpus to choose its rows."])
    corpus = Corpus(options.corpus, vocabulary, options=options.reading)
    counts = use_small_sources_whole(count(corpus, BuildKeepsetOptions.holdout))
    weights = {source.name: 1.0 for source in counts.sources}
    ranked = rank_vocabulary(vocabulary, counts, weights, required_tokens(checkpoint, vocabulary))
    keepset = ranked.keepset(ranked.pinned, checkpoint.name)
    text = choose_text(replace(options, corpus=()), checkpoint, vocabulary, CONTEXT, keepset)
    if ranked.curves is None or text.unscored:
        text = choose_text(options, checkpoint, vocabulary, CONTEXT, None)
        too_small = (
            f"Pruning is not offered, because a source has no document held out. Each needs {FEWEST_DOCUMENTS} or more."
        )
        return Workload(text, None, [*text.warnings, too_small])
    return Workload(text, keepset, [*corpus.warnings(), *ranked.warnings(None), *text.warnings])
