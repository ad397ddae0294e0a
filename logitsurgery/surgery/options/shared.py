"""The options that several commands share."""

from collections.abc import Sequence
from dataclasses import dataclass

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.surgery.options.fields import PathLike, Specs, option

MODEL, MODEL_OR_GGUF = "A folder or a Hub id.", "A folder, a Hub id or a GGUF file."
CORPUS = "A file, folder, glob, hf:owner/name[:config[:split]], or - for stdin. Repeats."
OUTPUT = ("--output", "-o")
DTYPES = ("auto", "float32", "bfloat16", "float16")


class Checked:
    """Options are checked as they are made, which is before torch or a model is loaded."""

    def __post_init__(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class Trusting(Checked):
    trust_remote_code: bool = option(False, "Run Python code that comes with the model.")


@dataclass(frozen=True, kw_only=True)
class Running(Trusting):
    device: str | None = option(None, "Where to run the model.", shown="the GPU if there is one")
    dtype: str | None = option(
        None, "auto, float32, bfloat16 or float16.", shown="float32 on the CPU, the model's own on a GPU"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_any((self.dtype not in (None, *DTYPES), f"--dtype {self.dtype} is unknown. Use {', '.join(DTYPES)}."))


@dataclass(frozen=True, kw_only=True)
class ReadingFiles(Checked):
    skip_bad_records: bool = option(False, "Skip and count bad records, in place of stopping.")
    encoding: str | None = option(None, "Of files that are neither UTF-8 nor UTF-16, such as cp1252.")

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError) as error:
            raise SurgeryError(f"--encoding {self.encoding} is unknown. Try utf-8, utf-16 or cp1252.") from error


@dataclass(frozen=True, kw_only=True)
class ReadingText(ReadingFiles):
    fields: Sequence[str] = option((), "Read this field of each record (a.b nests). Repeats.", names=("--field",))
    all_roles: bool = option(False, "Count prompts too, not only what the assistant writes.")
    allow_framing: bool = option(False, "The model really writes what looks like logged messages, events or ids.")


@dataclass(frozen=True, kw_only=True)
class Scoring(ReadingText):
    corpus: Specs = option((), CORPUS, "SRC")
    max_tokens: int | None = option(None, "Score at most this many positions.", shown="32768")

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_any((self.max_tokens is not None and self.max_tokens < 1, "--max-tokens must be 1 or more."))


@dataclass(frozen=True, kw_only=True)
class Decoding(Checked):
    new_tokens: int = option(32, "Tokens to decode for each prompt.")


@dataclass(frozen=True, kw_only=True)
class Prompting(Decoding):
    prompts: int = option(4, "Prompts to decode greedily.")

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_any(
            (self.new_tokens < 1, "--new-tokens must be 1 or more."), (self.prompts < 0, "--prompts must be 0 or more.")
        )


@dataclass(frozen=True, kw_only=True)
class NamingServedModel:
    served_model: str | None = option(None, "The model's name on the server.", shown="its first")


@dataclass(frozen=True, kw_only=True)
class ScoringServer(NamingServedModel):
    tokenizer: PathLike | None = option(None, "Where to find the server's tokenizer.", "MODEL")


@dataclass(frozen=True, kw_only=True)
class Gates(Checked):
    min_agreement: float = option(0.99, "Gate: the share of top tokens that are the same.")
    max_lost_mass: float = option(0.01, "Gate: the mean probability of dropped tokens.")
    max_kl: float = option(0.02, "Gate: the mean KL over kept tokens.")
    max_copy_misses: float = option(
        0.05, "Gate: the share of values copied from a prompt that come out otherwise. 1 if your answers copy none."
    )
    max_added_bits: float = option(0.3, "Gate for trimming: the rise in bits per byte.")
    max_token_growth: float = option(0.15, "Gate for trimming: the growth in tokens.")
    max_shattered: float = option(0.05, "Gate for trimming: the share of text in documents that grow by 25%.")
    min_positions: int = option(3000, "A source with fewer is inconclusive, unless it lies well clear of each limit.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("min_agreement", "max_lost_mass", "max_copy_misses", "max_shattered"):
            value, flag = getattr(self, name), name.replace("_", "-")
            refuse_any((not 0 <= value <= 1, f"--{flag} {value} must be a fraction, like {getattr(Gates, name)}."))
        for name in ("max_kl", "max_added_bits", "max_token_growth", "min_positions"):
            value, flag = getattr(self, name), name.replace("_", "-")
            refuse_any((not value >= 0, f"--{flag} {value} must be 0 or more, like {getattr(Gates, name)}."))


@dataclass(frozen=True, kw_only=True)
class Reporting:
    report: PathLike | None = option(None, "Write an HTML page.", "FILE")
