"""What trimming gains and costs: the file's size, text a second in stock llama.cpp, copied names, and bits per byte.

    tests/llama_engine/install.sh .venv-llama 1.0
    pip install sentencepiece    # llama.cpp's converter imports it
    python -m benchmarks.trimming CORPORA [--only speed|quality]

The keepset comes from English chat, tool calls, math and code. With --keep FOLDER the models stay, for `evaluate`.
"""

import os
import statistics
from contextlib import nullcontext
from pathlib import Path

import logitsurgery
from benchmarks.common import GRANITE, parser, read_records, scratch, split_corpora, table, target, write_records
from benchmarks.copying import ORDERS, copied_values
from benchmarks.llama_cpp import RELEASE, gguf_of
from tests.llama_engine.server import serve

TOOL_CALLS_SEEN, QUESTIONS, TOKENS = 200, 8, 96


def corpora_of(corpora, folder):
    seen, unseen = split_corpora(corpora, folder)
    tools = read_records(corpora, "tools_glaive_sharegpt")
    seen["tools"] = write_records(folder / "seen-tools.jsonl", tools[:TOOL_CALLS_SEEN])
    return seen, {"tools": write_records(folder / "tools.jsonl", tools[TOOL_CALLS_SEEN:]), **unseen}


def text_per_second(server, question):
    prompt = server.post("/apply-template", {"messages": [{"role": "user", "content": question}]})["prompt"]
    reply = server.post("/completion", {"prompt": prompt, "temperature": 0, "n_predict": TOKENS, "cache_prompt": False})
    return len(reply["content"].encode()) / reply["timings"]["predicted_ms"] * 1000, reply["timings"]


def speed(model, keepset, folder):
    source = gguf_of(model, "Q4_K_M")
    small = Path(logitsurgery.prune(source, trim=True, keepset=keepset, output=folder / "small.gguf"))
    questions = {
        "chat": [record["prompt"] for record in read_records(folder, "chat")],
        "math": [record["question"] for record in read_records(folder, "math")],
        "code": [record["prompt"] for record in read_records(folder, "code")],
    }
    program, flags = [RELEASE / "bin/llama-server"], ("--threads", len(os.sched_getaffinity(0)), "--ctx-size", 2048)
    flags += ("--parallel", 1, "--cache-ram", 0)
    rows, ratios = [], []
    with serve(program, "-m", source, *flags) as before, serve(program, "-m", small, *flags) as after:
        for domain, asked in questions.items():
            pairs = []
            for turn, question in enumerate(asked[: QUESTIONS + 1]):  # The first warms both up.
                found = {one: text_per_second(one, question) for one in ((before, after), (after, before))[turn % 2]}
                pairs.append([(found[one][0], found[one][1]["predicted_per_second"]) for one in (before, after)])
            of_text, of_tokens = (statistics.median(new[at] / old[at] for old, new in pairs[1:]) for at in (0, 1))
            stock = statistics.median(old[0] for old, _ in pairs[1:])
            rows.append([domain, f"{stock:.0f}", f"{of_text:.2f}x", f"{of_tokens:.2f}x"])
            ratios.append(of_text)
    table(["", "the source's bytes a second", "text a second", "tokens a second"], rows)
    print(f"The file has {source.stat().st_size / 1e6:.0f} MB, and trimmed {small.stat().st_size / 1e6:.0f} MB.")
    target("the share of the file that is gone", 1 - small.stat().st_size / source.stat().st_size, 0.25, at_least=True)
    target("text a second, in the worst domain", min(ratios), 1.1, at_least=True)


def quality(model, keepset, unseen, folder, positions):
    small = logitsurgery.prune(model, trim=True, keepset=keepset, output=folder / "trimmed")
    result = logitsurgery.verify(small, corpus=list(unseen.values()), max_tokens=positions)
    columns = {"reference_bits_per_byte": "{:.2f}", "added_bits": "{:+.2f}"}
    columns |= {"bits_growth": "{:+.1%}", "token_growth": "{:+.1%}", "shattered": "{:.1%}", "top1_agreement": "{:.1%}"}
    rows = [
        [name, *(form.format(getattr(one, name)) for one in result.by_source.values())]
        for name, form in columns.items()
    ]
    table(["", *unseen], rows)
    print(f"Of verify's own values, {len(result.copy_misses)} of {result.copied_values} are missed.")
    pruned = logitsurgery.prune(model, keepset=keepset, output=folder / "pruned")
    copied = [copied_values(one) for one in (model, small.output, pruned.output)]
    table(["", "the source", "trimmed", "pruned"], [[f"names copied into tool calls, of {3 * len(ORDERS)}", *copied]])
    target("the share of names that the trimmed model copies", copied[1] / (3 * len(ORDERS)), 0.8, at_least=True)


def main():
    options = parser(__doc__, corpora=True, model=GRANITE)
    options.add_argument("--size", type=int, default=28160)
    options.add_argument("--positions", type=int, default=14000)
    options.add_argument("--only", choices=("speed", "quality"))
    options.add_argument("--keep", type=Path, metavar="FOLDER")
    options = options.parse_args()
    with nullcontext(options.keep) if options.keep else scratch() as name:
        folder = Path(name)
        folder.mkdir(exist_ok=True)
        seen, unseen = corpora_of(options.corpora, folder)
        keepset = logitsurgery.build_keepset(
            options.model, corpus=list(seen.values()), size=options.size, trim=True, output=folder / "keepset.json"
        )
        if options.only != "quality":
            speed(options.model, keepset, folder)
        if options.only != "speed":
            quality(options.model, keepset, unseen, folder, options.positions)


if __name__ == "__main__":
    main()
