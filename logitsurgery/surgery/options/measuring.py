"""The options of the commands that measure a model or a server."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from logitsurgery.errors import refuse_any
from logitsurgery.surgery.options.fields import PathLike, Specs, check_fields, is_url, option
from logitsurgery.surgery.options.shared import CORPUS, MODEL, MODEL_OR_GGUF, OUTPUT, at_least, known_dtype, shared

H100_GB_PER_S = 3000.0  # About the memory bandwidth that a large matrix product reaches on an H100.
MOST_TOP = 88  # With more listed tokens, a recorded position would take over 1 KB.


@dataclass(frozen=True)
class InspectOptions:
    model: PathLike = option(help=MODEL_OR_GGUF, metavar="MODEL")
    _: KW_ONLY
    batch: int = option(1, "The number of sequences in a decode step.", "M")
    gpu_bandwidth: float = option(H100_GB_PER_S, "Of your GPU's memory.", "GB/S", shown="an H100's")
    trust_remote_code: bool = shared("trust_remote_code")

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class CompareOptions:
    model: PathLike = option(help=MODEL, metavar="MODEL")
    _: KW_ONLY
    sizes: Sequence[int] = option((), "Prune and trim to this K. Repeats.", "K", names=("--size",), shown="a few")
    skip_bad_records: bool = shared("skip_bad_records")
    encoding: str | None = shared("encoding")
    fields: Sequence[str] = shared("fields")
    all_roles: bool = shared("all_roles")
    allow_framing: bool = shared("allow_framing")
    corpus: Specs = shared("corpus")
    max_tokens: int | None = shared("max_tokens")
    min_agreement: float = shared("min_agreement")
    max_lost_mass: float = shared("max_lost_mass")
    max_kl: float = shared("max_kl")
    max_copy_misses: float = shared("max_copy_misses")
    max_added_bits: float = shared("max_added_bits")
    max_token_growth: float = shared("max_token_growth")
    max_shattered: float = shared("max_shattered")
    min_positions: int = shared("min_positions")
    report: PathLike | None = shared("report")
    trust_remote_code: bool = shared("trust_remote_code")
    device: str | None = shared("device")
    dtype: str | None = shared("dtype")
    # The scoring code shared with `verify` reads these fields. `compare` has no flags for them.
    prompts: ClassVar[int] = 0
    new_tokens: ClassVar[int] = 32
    listed_only: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_fields(self)
        refuse_any(
            (self.sizes and not self.corpus, "--size needs a --corpus, from which a pruned head's rows are chosen.")
        )


@dataclass(frozen=True)
class RecordOptions:
    model: PathLike = option(help="The original model, or its server.", metavar="MODEL|URL")
    _: KW_ONLY
    corpus: Specs = option(help="Text that no keepset will see. Repeats.", metavar="SRC")
    output: PathLike = option("reference.safetensors", metavar="FILE", names=OUTPUT)
    top: int | None = option(None, "Tokens listed a position.", shown="64, or 20 for a URL")
    skip_bad_records: bool = shared("skip_bad_records")
    encoding: str | None = shared("encoding")
    fields: Sequence[str] = shared("fields")
    all_roles: bool = shared("all_roles")
    allow_framing: bool = shared("allow_framing")
    max_tokens: int | None = shared("max_tokens")
    new_tokens: int = shared("new_tokens")
    prompts: int = shared("prompts")
    served_model: str | None = shared("served_model")
    tokenizer: PathLike | None = shared("tokenizer")
    trust_remote_code: bool = shared("trust_remote_code")
    device: str | None = shared("device")
    dtype: str | None = shared("dtype")

    def __post_init__(self) -> None:
        check_fields(self)
        refuse_any(
            (not self.corpus, "Name the text to record with --corpus."),
            (
                self.top is not None and not 1 <= self.top <= MOST_TOP,
                f"--top {self.top} must lie between 1 and {MOST_TOP}.",
            ),
            (
                not is_url(self.model) and (self.tokenizer or self.served_model),
                "--tokenizer and --served-model are for a URL.",
            ),
        )


@dataclass(frozen=True)
class VerifyOptions:
    candidate: PathLike = option(help="The checkpoint, a trimmed GGUF file, or its server.", metavar="MODEL|URL")
    _: KW_ONLY
    reference: PathLike | None = option(None, "What to compare with.", "MODEL|FILE", shown="its source model")
    rescue: bool = option(False, "Verify an unmodified model with a rescued head.")
    listed_only: bool = option(False, "Where there are only bounds, gate on the better.")
    keepset: PathLike | None = option(None, "The checkpoint, file or keepset that URL serves.", "DIR|FILE")
    # vLLM gives no more than 20 by default.
    top: int = option(20, "Logprobs to ask the server for at each position.", check=at_least(1))
    decode_steps: bool = option(False, "Test the server's draws as --rescue does, with no proof from /metrics.")
    save_missed: PathLike | None = option(None, "Save missed tokens for --keep.", "FILE")
    update_card: bool = option(False, "Record the result in the checkpoint's model card.")
    skip_bad_records: bool = shared("skip_bad_records")
    encoding: str | None = shared("encoding")
    fields: Sequence[str] = shared("fields")
    all_roles: bool = shared("all_roles")
    allow_framing: bool = shared("allow_framing")
    corpus: Specs = shared("corpus")
    max_tokens: int | None = shared("max_tokens")
    min_agreement: float = shared("min_agreement")
    max_lost_mass: float = shared("max_lost_mass")
    max_kl: float = shared("max_kl")
    max_copy_misses: float = shared("max_copy_misses")
    max_added_bits: float = shared("max_added_bits")
    max_token_growth: float = shared("max_token_growth")
    max_shattered: float = shared("max_shattered")
    min_positions: int = shared("min_positions")
    new_tokens: int = shared("new_tokens")
    prompts: int = shared("prompts")
    served_model: str | None = shared("served_model")
    tokenizer: PathLike | None = shared("tokenizer")
    report: PathLike | None = shared("report")
    trust_remote_code: bool = shared("trust_remote_code")
    device: str | None = shared("device")
    dtype: str | None = shared("dtype")

    def __post_init__(self) -> None:
        check_fields(self)
        refuse_any(
            (
                not is_url(self.candidate) and (self.keepset or self.decode_steps or self.served_model),
                "--keepset, --decode-steps and --served-model are for a URL. A checkpoint holds its own keepset.",
            ),
        )


@dataclass(frozen=True)
class EvaluateOptions:
    candidate: PathLike = option(help="A checkpoint, or any model with --rescue.", metavar="MODEL")
    _: KW_ONLY
    tasks: Specs = option(help="lm-evaluation-harness tasks, or YAML task files.", metavar="NAME,FILE")
    reference: PathLike | None = option(None, "What to compare with.", "MODEL", shown="its source model")
    rescue: bool = option(False, "Evaluate an unmodified model with a rescued head.")
    limit: int | None = option(None, "At most this many problems of each task.")
    num_fewshot: int | None = option(None, "Examples in each prompt.", shown="the task's")
    max_new_tokens: int | None = option(None, "The longest answer.", shown="the task's")
    batch_size: int = option(8, "Problems to run at once.")
    chat_template: bool = option(False, "Ask through the model's chat template.")
    cache: PathLike | None = option(None, "Keep the original's answers for later runs.", "DIR")
    trust_remote_code: bool = shared("trust_remote_code")
    device: str | None = shared("device")
    dtype: str | None = shared("dtype")

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class BenchOptions:
    model: PathLike | None = option(None, "A folder or a Hub id, pruned or not.", "[MODEL]")
    _: KW_ONLY
    shape: str | None = option(None, "Time only the head, with no model.", "VxH")
    size: int | None = option(None, "Rows kept.", "K", shown="an eighth")
    keepset: PathLike | None = option(None, "Take K from this keepset.", "FILE")
    corpus: Specs = option((), CORPUS, "SRC")
    index: bool = option(False, "Time a faiss index over the rows too.")
    batches: Sequence[int] = option((1, 8, 64, 512), metavar="M", names=("--batch",), shown="1, 8, 64, 512")
    seconds: float = option(5.0, "To spend on each batch size, in at least three rounds.")
    dtype: str | None = option(None, shown="the model's own, or bfloat16", check=known_dtype)
    new_tokens: int = shared("new_tokens")
    trust_remote_code: bool = shared("trust_remote_code")
    device: str | None = shared("device")

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class ReplayOptions:
    log: PathLike = option(help="JSONL of chat or completion requests in OpenAI's form.", metavar="LOG")
    _: KW_ONLY
    stock: str = option(help="The server with the model's own head.", metavar="URL")
    changed: str = option(help="The server with the changed head.", metavar="URL")
    greedy: bool = option(False, "Send every request with a temperature of 0.")
    max_different: float = option(0.0, "Gate: the share of greedy answers that may differ.")
    limit: int | None = option(None, "Send at most this many requests.")
    concurrency: int = option(1, "Requests that a server is given at a time.")
    skip_bad_records: bool = shared("skip_bad_records")
    encoding: str | None = shared("encoding")

    def __post_init__(self) -> None:
        check_fields(self)
