"""The options of the commands that write a keepset or a model."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from logitsurgery.surgery.options.fields import PathLike, Specs, option
from logitsurgery.surgery.options.shared import (
    CORPUS,
    MODEL_OR_GGUF,
    OUTPUT,
    NamingServedModel,
    ReadingText,
    Running,
    Trusting,
)


@dataclass(frozen=True)
class BuildKeepsetOptions(Running, NamingServedModel, ReadingText):
    model: PathLike = option(help=MODEL_OR_GGUF, metavar="MODEL")
    _: KW_ONLY
    corpus: Specs = option((), CORPUS, "SRC")
    size: int | None = option(None, "Keep exactly this many tokens.", "K")
    coverage: float | None = option(None, "Or the fewest that cover this share of held-out text.")
    output: PathLike = option("keepset.json", metavar="FILE", names=OUTPUT)
    max_tokens: int | None = option(None, "Count at most this many, shared among the sources.")
    weights: Mapping[str, float] | None = option(None, "Weigh a source. Repeats.", "SRC=W", names=("--weight",))
    holdout: float = option(0.1, "The share of documents kept aside to measure coverage.")
    keep: Sequence[str | int | Path] = option((), "Pin an id, a string, or a file of them. Repeats.")
    keep_scripts: Sequence[str] = option((), "Pin a script, such as Latin.", names=("--keep-script",))
    trim: bool = option(False, "For prune --trim: count the pieces that lead to a token.")
    counts: Specs = option((), "Saved counts to merge in. Repeats.", "FILE")
    save_counts: PathLike | None = option(None, "Save the counts. With no K, only count.", "FILE")
    shard: str | None = option(None, "Count part I (from 0) of N.", "I/N")
    generate: bool = option(False, "Count the model's own answers to the prompts.")
    server: str | None = option(None, "Generate on this OpenAI-compatible server.", "URL")
    answers: PathLike = option("answers", "Where answers are saved, and resumed from.", "DIR")
    max_new_tokens: int = option(256, "The longest answer to generate.")
    plot: PathLike | None = option(None, "Draw coverage against K (.png, .svg, .pdf).", "FILE")
    draft_tokens: int | None = option(None, "Estimate a drafter's accepted tokens.", "N")
    acceptance: float | None = option(None, "The chance that a draft of the full head is accepted.", shown="0.7")

    @property
    def only_scripts(self) -> bool:
        return bool(self.keep_scripts) and not self.corpus and not self.counts

    @property
    def only_count(self) -> bool:
        return self.size is None and self.coverage is None and not self.only_scripts


@dataclass(frozen=True)
class PruneOptions(Running, ReadingText):
    model: PathLike = option(help=MODEL_OR_GGUF, metavar="MODEL")
    _: KW_ONLY
    keepset: PathLike | None = option(None, metavar="FILE", shown="keepset.json")
    output: PathLike | None = option(None, metavar="PATH", names=OUTPUT, shown="MODEL-pruned")
    trim: bool = option(False, "Cut the tokenizer and the embedding too, so that no plugin is needed.")
    rescue: bool = option(False, "Keep the model's own answers. It needs no keepset.", names=("--rescue/--no-rescue",))
    quantize: str | None = option(None, "w8a8, w8a16, w4a16, fp8 or nvfp4.", "SCHEME")
    keep_all: bool = option(False, "Use no keepset: only quantize.")
    size: int | None = option(None, "Keep the first K of the keepset's ranking.", "K")
    group_size: int | None = option(None, "32, 64 or 128.", shown="the largest that fits")
    symmetric: bool = option(True, "For w4a16.", names=("--symmetric/--asymmetric",))
    calibration: Specs = option((), "Text for GPTQ. Repeats.", "SRC")
    calibration_tokens: int = option(32768, "Calibrate on at most this many.")
    fill: str = option("-inf", "Dropped tokens' logit: -inf, or finite for guidance.")
    source_keepset: PathLike | None = option(None, "What PCK-04 pruned MODEL with.", "FILE")
    target: PathLike | None = option(None, "For a drafter: the model that it drafts for.", "MODEL")
    dry_run: bool = option(False, "Show the plan, and write nothing.")


@dataclass(frozen=True)
class ExportOptions(Trusting):
    keepset: PathLike = option(help="In any known format, or a pruned checkpoint.", metavar="KEEPSET")
    _: KW_ONLY
    format: str = option(help="sglang, fr-spec, eagle3, speculators, rtp-llm or pck04.")
    output: PathLike = option(help="For eagle3, a folder or a .pt file.", metavar="PATH", names=OUTPUT)
    model: PathLike | None = option(None, "Gives the vocabulary, where KEEPSET does not.")
