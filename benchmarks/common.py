"""What the benchmarks share: their options, one split of the public corpora, and how they report."""

import argparse
import json
import statistics
import tempfile
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Decoded:
    """One generation, with its mean times for a decode step. The ending is the step's head and sampler."""

    step_seconds: float
    ending_seconds: float
    tokens: list


def compare_requests(decode_both, names, batch, rounds):
    """`decode_both` takes a request's name and the round, and returns a `Decoded` for stock and one for rescue."""
    results = [{name: decode_both(name, turn) for name in names} for turn in range(rounds)]
    rows, cost, gain = [], {}, {}
    for name in names:
        pairs = [result[name] for result in results]
        endings = [statistics.mean(pair[side].ending_seconds for pair in pairs) for side in (0, 1)]
        cost[name] = endings[1] / statistics.mean(result["greedy"][1].ending_seconds for result in results)
        gain[name] = statistics.median(stock.step_seconds / ours.step_seconds for stock, ours in pairs)
        same = sum(one == other for stock, ours in pairs for one, other in zip(stock.tokens, ours.tokens, strict=True))
        times = [f"{1e3 * seconds:.1f} ms" for seconds in endings]
        rows.append([name, *times, f"{cost[name]:.2f}", f"{gain[name]:.2f}x", f"{same} of {rounds * batch}"])
    table([f"{batch} at once", "Stock's ending", "Rescue's", "Over greedy's", "Decoding", "Same answers"], rows)
    for name in list(names)[1:]:
        target(f"the ending of {name} over a greedy one", cost[name], 1.25, at_least=False)
    if batch > 1:
        target("the least gain of a sampled request", min(list(gain.values())[1:]), 1.15, at_least=True)
    target("the least gain of any request", min(gain.values()), 1, at_least=True)
