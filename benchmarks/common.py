"""What the benchmarks share: their options, one split of the public corpora, and how they report."""

import argparse
import json
import tempfile
from pathlib import Path

import transformers

GRANITE = "ibm-granite/granite-4.0-350m"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser(description, corpora=False, model=SMOLLM2):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--model", default=model)
    if corpora:
        options.add_argument("corpora", type=Path, help="a folder with the files that docs/results.md lists")
    return options


def scratch():
    return tempfile.TemporaryDirectory(prefix="logitsurgery-benchmark-")


def read_records(corpora, name):
    return [json.loads(line) for line in (corpora / f"{name}.jsonl").read_bytes().splitlines()]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def split_corpora(corpora, folder):
    """English chat, math and code to build from, and unseen text by domain. Both map a name to a file."""

    def records(name):
        return read_records(corpora, name)

    def passages(*languages):
        rows = zip(*(records(f"multilingual_xquad_{language}") for language in languages), strict=True)
        return [{"text": record["context"][:400]} for row in rows for record in row]

    def write(prefix, named):
        return {name: write_records(Path(folder, f"{prefix}{name}.jsonl"), named[name]) for name in named}

    chat, math = records("chat_oasst1_messages"), records("math_gsm8k_train")
    seen = {
        "chat": chat[:450],
        "roleplay": records("chat_gpteacher_roleplay"),
        "math": math[:4000],
        "code": records("code_gpteacher_codegen"),
    }
    unseen = {
        "chat": records("chat_gpt35_responses"),
        "math": math[4000:],
        "code": [{"prompt": one["text"], "completion": one["code"]} for one in records("code_mbpp")],
        "prose": records("prose_wikitext2_test"),
        "de-es": passages("de", "es"),
        "other-languages": passages("vi", "ru", "zh", "ar", "hi", "th"),
    }
    return write("seen-", seen), write("", unseen)


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def target(name, value, limit, at_least):
    met = value >= limit if at_least else value <= limit
    print(
        f"{'met   ' if met else 'MISSED'} {name}: {value:.4g} (at {'least' if at_least else 'most'} {limit})",
        flush=True,
    )
