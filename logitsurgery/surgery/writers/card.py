"""The text that `prune` adds to a new checkpoint's model card."""

import re

from logitsurgery import __version__
from logitsurgery.surgery.checkpoint.card import NOT_VERIFIED, card_with_section
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.origin import name_to_credit, revision_of
from logitsurgery.surgery.checkpoint.trim_map import FILE as TRIM_MAP
from logitsurgery.surgery.writers.plan import BuiltHead, PruneJob, Summary

_PLUGIN = (
    "Install logitsurgery in the engine's environment, with `pip install --no-deps` and its wheel or its checkout. "
    "Then, where MODEL is this folder or its Hub id:"
)
_SERVE = "```sh\nvllm serve MODEL\npython -m sglang.launch_server --model-path MODEL\n```"
_NEW_IDS = (
    "**Its token ids differ from the original's.** So drafters, adapters, `logit_bias` tables and stored token ids "
    f"don't carry over. `{TRIM_MAP}` has each token's old id."
)


def model_card(job: PruneJob, summary: Summary, built: BuiltHead, warnings: list[str]) -> bytes:
    checkpoint = job.checkpoint
    name = name_to_credit(checkpoint)
    is_local = name is None or name.startswith("/")
    revision = revision_of(checkpoint)
    model = _code(str(name)) + (f" at revision {_code(str(revision))}" if revision else "")
    if is_local:
        model = f"the local model {_code(name.rpartition('/')[2])}" if name else "a model that it does not name"
    done, cost, serving = _describe(summary, built.calibration_tokens)
    is_trimmed = summary.kind == "trimmed" or TRIM_MAP in checkpoint.files
    paragraphs = [
        "# This model's vocabulary was trimmed" if is_trimmed else "# This model's output head was changed",
        f"logitsurgery {__version__} made this checkpoint from {model}. {done}",
        f"**What it costs.** {cost}",
        NOT_VERIFIED,
        *([f"{_NEW_IDS} {route_to_gguf(checkpoint)}"] if is_trimmed else []),
        f"**How to serve it.** {serving}",
        *warnings,
        "The original's licence still applies. Its card follows, and any results there are the original's.",
    ]
    return card_with_section(checkpoint, "\n\n".join(paragraphs), None if is_local else name)


def route_to_gguf(source: Checkpoint) -> str:
    if source.sentencepiece:
        return "llama.cpp's converter can make a GGUF file of it, from its trimmed tokenizer.model."
    return (
        "llama.cpp's converter knows such a tokenizer by its ids, so it can't convert this folder. For a GGUF file, "
        "convert the original, and trim that file with the same keepset."
    )


def _code(name: str) -> str:
    """`name` as a Markdown code span. Characters that could end the span, the line or the section are escaped."""
    return "`" + re.sub(r"[`<\n]", lambda match: f"\\x{ord(match[0]):02x}", name) + "`"


def _describe(summary: Summary, calibration_tokens: int) -> tuple[str, str, str]:
    """Three paragraphs: what was done to the model, what that costs, and how to serve the result."""
    rows = f"{summary.kept:,} of {summary.full_vocab:,}"
    if summary.kind == "rescue":
        return (
            "No weight differs. Its config asks for a rescued head, which estimates every logit from a small copy of "
            "the head, and computes exactly those that decide the token.",
            f"That copy takes {summary.rescue_bytes / 1e6:,.1f} MB of memory, or twice that in 4 bits.",
            f"Without logitsurgery it runs as the original does. {_PLUGIN}\n\n{_SERVE}",
        )
    if summary.kind == "trimmed":
        return _describe_trimmed(summary)
    if summary.kind == "drafter":
        return (
            f"This drafter's head has rows for {rows} tokens.",
            "It can't propose the other tokens, so fewer drafts may be accepted. The target's answers do not change.",
            "Name it in the engine's speculative decoding settings, in place of the original drafter.",
        )
    done, cost = f"Its head keeps {rows} rows", []
    if summary.quantization:
        done += f", quantized to {summary.quantization}"
        done += f" and calibrated on {calibration_tokens:,} tokens" if calibration_tokens else ""
        cost.append("Quantization changes the logits, and so some answers.")
    if summary.kept < summary.full_vocab:
        cost.append(
            f"It can never write the other {summary.full_vocab - summary.kept:,} tokens, even where a prompt has them, "
            "so names and identifiers may come out wrong."
        )
    cost.append("`logitsurgery verify MODEL --corpus TEXT` measures that on your own text.")
    sizes = f"{summary.head_bytes_before / 1e6:,.1f} MB to {summary.head_bytes_after / 1e6:,.1f} MB"
    serving = f"{_PLUGIN}\n\n{_SERVE}\n\nIn transformers, use `logitsurgery.load_model(MODEL)`."
    if summary.kept < summary.full_vocab:
        serving += " llama.cpp and Ollama can't load it."
    return f"{done}, which takes it from {sizes}.", " ".join(cost), serving


def _describe_trimmed(summary: Summary) -> tuple[str, str, str]:
    done = (
        f"Its tokenizer, embedding and head keep {summary.kept:,} of {summary.full_vocab:,} tokens, which takes "
        f"{-summary.added_bytes / 1e6:,.1f} MB off its weights."
    )
    cost = (
        "It can still spell any text. But text that needs a dropped token is cut into more, smaller ones, which is "
        "slower and which the model reads and writes less well. A language that the keepset lacked suffers most. "
        "`logitsurgery verify MODEL --corpus TEXT` measures that on your own text."
    )
    serving = f"It is an ordinary checkpoint, and needs no plugin. MODEL is this folder or its Hub id:\n\n{_SERVE}"
    if summary.quantization:
        done += f" Its head is quantized to {summary.quantization}, which changes the logits."
        serving = f"{_PLUGIN}\n\n{_SERVE}\n\nStock vLLM and transformers load it too."
    if summary.rescue_bytes:
        done += " Where `logitsurgery` is installed, its config asks for a rescued head."
    return done, cost, serving
