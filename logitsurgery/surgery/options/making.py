"""The options of the commands that write a keepset or a model."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.surgery.options.fields import PathLike, Specs, check_fields, option
from logitsurgery.surgery.options.shared import CORPUS, MODEL_OR_GGUF, OUTPUT, shared


@dataclass(frozen=True)
class BuildKeepsetOptions:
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
    skip_bad_records: bool = shared("skip_bad_records")
    encoding: str | None = shared("encoding")
    fields: Sequence[str] = shared("fields")
    all_roles: bool = shared("all_roles")
    allow_framing: bool = shared("allow_framing")
    served_model: str | None = shared("served_model")
    trust_remote_code: bool = shared("trust_remote_code")
    device: str | None = shared("device")
    dtype: str | None = shared("dtype")

    def __post_init__(self) -> None:
        check_fields(self)
        generate, shard = self.generate, self.shard
        corpus, coverage, max_tokens, plot = self.corpus, self.coverage, self.max_tokens, self.plot
        saves_counts = self.save_counts is not None
        refuse_any(
            (
                not corpus and not self.counts and (not self.keep_scripts or saves_counts or coverage or plot),
                "Name text to count with --corpus, or saved counts with --counts. Only --keep-script needs neither.",
            ),
            (self.size is not None and coverage is not None, "--size and --coverage exclude each other."),
            (
                self.only_count and (not saves_counts or plot),
                "Choose the tokens with --size K, --coverage SHARE or --keep-script NAME.",
            ),
            (
                coverage is not None and not 0 < coverage <= 1,
                f"--coverage {coverage} must be a fraction, such as 0.995.",
            ),
            (not 0 <= self.holdout <= 0.5, f"--holdout {self.holdout} must lie between 0 and 0.5."),
            (max_tokens is not None and max_tokens < 1, f"--max-tokens {max_tokens} must be 1 or more."),
            (self.max_new_tokens < 1, f"--max-new-tokens {self.max_new_tokens} must be 1 or more."),
            (shard and not (corpus and saves_counts), "--shard needs --corpus and --save-counts."),
            (shard and max_tokens, "--shard excludes --max-tokens: the shards would not add up to one run."),
            (self.server and not generate, "--server needs --generate."),
            (generate and not corpus, "--generate needs prompts from --corpus."),
        )
        drafts, acceptance = self.draft_tokens, self.acceptance
        refuse_any(
            (
                drafts is not None and (not 1 <= drafts <= 64 or self.only_count),
                "--draft-tokens takes 1 to 64, with a K.",
            ),
            (
                acceptance is not None and not (drafts and 0 < acceptance <= 1),
                "--acceptance takes a fraction, with --draft-tokens.",
            ),
        )
        if plot and Path(plot).suffix.lower() not in (".png", ".svg", ".pdf"):
            raise SurgeryError(f"--plot {plot} must be .png, .svg or .pdf.")

    @property
    def only_scripts(self) -> bool:
        return bool(self.keep_scripts) and not self.corpus and not self.counts

    @property
    def only_count(self) -> bool:
        return self.size is None and self.coverage is None and not self.only_scripts


@dataclass(frozen=True)
class PruneOptions:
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
    fill: str = option("-inf", "Dropped tokens' logit: -inf, or finite for a loop of your own that mixes logits.")
    source_keepset: PathLike | None = option(None, "What PCK-04 pruned MODEL with.", "FILE")
    target: PathLike | None = option(None, "For a drafter: the model that it drafts for.", "MODEL")
    dry_run: bool = option(False, "Show the plan, and write nothing.")
    skip_bad_records: bool = shared("skip_bad_records")
    encoding: str | None = shared("encoding")
    fields: Sequence[str] = shared("fields")
    all_roles: bool = shared("all_roles")
    allow_framing: bool = shared("allow_framing")
    trust_remote_code: bool = shared("trust_remote_code")
    device: str | None = shared("device")
    dtype: str | None = shared("dtype")

    def __post_init__(self) -> None:
        check_fields(self)
        keep_all, quantize, rescue, trim, fill = (
            self.keep_all,
            self.quantize,
            self.rescue,
            self.trim,
            self.fill,
        )
        has_scheme_options = self.calibration or self.group_size is not None or not self.symmetric
        refuse_any(
            (keep_all and self.keepset is not None, "--keep-all and --keepset exclude each other."),
            (keep_all and not quantize, "--keep-all changes nothing without --quantize."),
            (has_scheme_options and not quantize, "--calibration, --group-size and --asymmetric need --quantize."),
            (self.calibration_tokens < 1, f"--calibration-tokens {self.calibration_tokens} must be 1 or more."),
            (fill not in ("-inf", "finite"), f"--fill {fill} is unknown. Use -inf or finite."),
            (rescue and quantize, "--rescue excludes --quantize, because it rescores from the original rows."),
            (rescue and fill != "-inf", "--fill does not apply to --rescue, which drops no token."),
            (trim and (keep_all or fill != "-inf"), "--trim excludes --keep-all and --fill."),
            (
                trim and (self.source_keepset or self.target),
                "--trim takes an unpruned model, so no --source-keepset or --target.",
            ),
            (
                self.size is not None and not trim and (rescue or keep_all),
                "--size resizes a keepset, so it excludes --rescue and --keep-all.",
            ),
        )


@dataclass(frozen=True)
class ExportOptions:
    keepset: PathLike = option(help="In any known format, or a pruned checkpoint.", metavar="KEEPSET")
    _: KW_ONLY
    format: str = option(help="sglang, fr-spec, eagle3, speculators, rtp-llm or pck04.")
    output: PathLike = option(help="For eagle3, a folder or a .pt file.", metavar="PATH", names=OUTPUT)
    model: PathLike | None = option(None, "Gives the vocabulary, where KEEPSET does not.")
    trust_remote_code: bool = shared("trust_remote_code")

    def __post_init__(self) -> None:
        check_fields(self)
