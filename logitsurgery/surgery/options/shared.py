"""The options that several commands share. Each command lists its own in one flat dataclass."""

import copy
from typing import Any

from logitsurgery.surgery.options.fields import Check, option

MODEL, MODEL_OR_GGUF = "A folder or a Hub id.", "A folder, a Hub id or a GGUF file."
CORPUS = "A file, folder, glob, hf:owner/name[:config[:split]], or - for stdin. Repeats."
OUTPUT = ("--output", "-o")
DTYPES = ("auto", "float32", "bfloat16", "float16")


def at_least(least: int) -> Check:
    return lambda value: None if value >= least else f"must be {least} or more"


def _fraction(value: float) -> str | None:
    return None if 0 <= value <= 1 else "must be a fraction from 0 to 1, like 0.05"


def known_dtype(name: str) -> str | None:
    return None if name in DTYPES else f"is unknown. Use {', '.join(DTYPES)}"


def _known_encoding(name: str) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        return "is unknown. Try utf-8, utf-16 or cp1252"
    return None


_SHARED = {
    "trust_remote_code": option(False, "Run Python code that comes with the model."),
    "device": option(None, "Where to run the model.", shown="the GPU if there is one"),
    "dtype": option(
        None,
        "auto, float32, bfloat16 or float16.",
        shown="float32 on the CPU, the model's own on a GPU",
        check=known_dtype,
    ),
    "skip_bad_records": option(False, "Skip and count bad records, in place of stopping."),
    "encoding": option(None, "Of files that are neither UTF-8 nor UTF-16, such as cp1252.", check=_known_encoding),
    "fields": option((), "Read this field of each record (a.b nests). Repeats.", names=("--field",)),
    "all_roles": option(False, "Count prompts too, not only what the assistant writes."),
    "allow_framing": option(False, "The model really writes what looks like logged messages, events or ids."),
    "corpus": option((), CORPUS, "SRC"),
    "max_tokens": option(None, "Score at most this many positions.", shown="32768", check=at_least(1)),
    "new_tokens": option(32, "Tokens to decode for each prompt.", check=at_least(1)),
    "prompts": option(4, "Prompts to decode greedily.", check=at_least(0)),
    "served_model": option(None, "The model's name on the server.", shown="its first"),
    "tokenizer": option(None, "Where to find the server's tokenizer.", "MODEL"),
    "min_agreement": option(0.99, "Gate: the share of top tokens that are the same.", check=_fraction),
    "max_lost_mass": option(0.01, "Gate: the mean probability of dropped tokens.", check=_fraction),
    "max_kl": option(0.02, "Gate: the mean KL over kept tokens.", check=at_least(0)),
    "max_copy_misses": option(
        0.05,
        "Gate: the share of values copied from a prompt that come out otherwise. 1 if your answers copy none.",
        check=_fraction,
    ),
    "max_added_bits": option(0.3, "Gate for trimming: the rise in bits per byte.", check=at_least(0)),
    "max_token_growth": option(0.15, "Gate for trimming: the growth in tokens.", check=at_least(0)),
    "max_shattered": option(
        0.05, "Gate for trimming: the share of text in documents that grow by 25%.", check=_fraction
    ),
    "min_positions": option(
        3000, "A source with fewer is inconclusive, unless it lies well clear of each limit.", check=at_least(0)
    ),
    "report": option(None, "Write an HTML page.", "FILE"),
}


def shared(name: str) -> Any:
    """The field of this name, with its default, its help and its check."""
    return copy.copy(_SHARED[name])
