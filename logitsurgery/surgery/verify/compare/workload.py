"""The text on which the heads are compared, and the order in which a pruned head would keep its tokens."""

from dataclasses import dataclass

from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT, Corpus
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.keepset.counts import count
from logitsurgery.surgery.keepset.pins import required_tokens
from logitsurgery.surgery.keepset.selection import FEWEST_DOCUMENTS, rank_vocabulary, use_small_sources_whole
from logitsurgery.surgery.options.making import BuildKeepsetOptions
from logitsurgery.surgery.options.measuring import CompareOptions
from logitsurgery.surgery.verify.texts import Text, choose_text, held_out_text


@dataclass(frozen=True)
class Workload:
    text: Text
    # The pinned tokens. The keepset's origin holds the ranking of the others. None if pruning can't be judged.
    keepset: Keepset | None
    warnings: list[str]


def read_workload(options: CompareOptions, checkpoint: Checkpoint, vocabulary: Vocabulary) -> Workload:
    """The ranking is the one that `build-keepset` would make, and the text is what `verify` would then score."""
    if not options.corpus:
        text = choose_text(options, checkpoint, vocabulary, CONTEXT)
        return Workload(text, None, [*text.warnings, "Pruning is not offered without a --corpus to choose its rows."])
    corpus = Corpus(options.corpus, vocabulary, options=ReadOptions.of(options))
    counts = use_small_sources_whole(count(corpus, BuildKeepsetOptions.holdout))
    weights = {source.name: 1.0 for source in counts.sources}
    ranked = rank_vocabulary(vocabulary, counts, weights, required_tokens(checkpoint, vocabulary))
    keepset = ranked.keepset(ranked.pinned, checkpoint.name)
    text = held_out_text(options, checkpoint, vocabulary, CONTEXT, keepset)
    if ranked.curves is None or text.unscored:
        text = choose_text(options, checkpoint, vocabulary, CONTEXT)
        too_small = (
            f"Pruning is not offered, because a source has no document held out. Each needs {FEWEST_DOCUMENTS} or more."
        )
        return Workload(text, None, [*text.warnings, too_small])
    return Workload(text, keepset, [*corpus.warnings(), *ranked.warnings(None), *text.warnings])
