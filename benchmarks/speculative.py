"""SmolLM2-135M drafts for SmolLM2-360M in real vLLM: on its dense head, with a draft keepset, and with rescue.

The keepset is chosen from English chat and code. German and Russian are only held out, to show what it costs there.
"""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import logitsurgery
from benchmarks.common import SMOLLM2, parser, read_records, scratch, table, target, write_records
from benchmarks.engine import Stopwatch, replaced, start_engine, without_screens
from logitsurgery.runtime_patch.engines.common.state import state_of
from logitsurgery.runtime_patch.format.keepset_files import read_keepset
from logitsurgery.surgery.keepset.acceptance import tokens_a_step

DRAFT_TOKENS = 3


@dataclass(frozen=True)
class Run:
    tokens_a_step: float
    head_seconds: float  # In the drafter's head, for each token that came out.
    tokens_per_second: float
    tokens: list


def domains(corpora):
    """For each domain: records to count, and other prompts to ask."""
    chat = read_records(corpora, "chat_oasst1_messages")
    code = read_records(corpora, "code_gpteacher_codegen")
    found = {
        "chat": (chat, [one["prompt"][:400] for one in read_records(corpora, "chat_gpt35_responses")]),
        "code": (code, [one["text"] for one in read_records(corpora, "code_mbpp")]),
    }
    for name, language, ask in (("German", "de", "Fasse zusammen"), ("Russian", "ru", "Перескажи по-русски")):
        passages = [one["context"] for one in read_records(corpora, f"multilingual_xquad_{language}")]
        prompts = [f"{ask}: {passage[:100]}" for passage in passages[:80:5]]
        found[name] = ([{"text": passage} for passage in passages[80:]], prompts)
    return found


def speculate(llm, stopwatch, prompts, new_tokens):
    from vllm import SamplingParams

    def counts():
        values = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        return values["vllm:spec_decode_num_accepted_tokens"], values["vllm:spec_decode_num_drafts"]

    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    before, start = counts(), time.perf_counter()
    stopwatch.take()
    results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=new_tokens), use_tqdm=False)
    seconds, tokens = time.perf_counter() - start, [list(result.outputs[0].token_ids) for result in results]
    accepted, steps = (now - then for now, then in zip(counts(), before, strict=True))
    total = sum(map(len, tokens))
    return Run(1 + accepted / steps, stopwatch.take() / total, total / seconds, tokens)


def chance_for(measured):
    """The chance for each draft that would give so many tokens a step. It is what `--acceptance` asks for."""
    chances = (thousandths / 1000 for thousandths in range(1, 1000))
    return min(chances, key=lambda chance: abs(tokens_a_step(chance, DRAFT_TOKENS) - measured))


def main():
    options = parser(__doc__, corpora=True, model="HuggingFaceTB/SmolLM2-360M-Instruct")
    options.add_argument("--size", type=int, default=16384)
    options.add_argument("--prompts", type=int, default=8)
    options.add_argument("--new-tokens", type=int, default=48)
    options.add_argument("--dtype", default="float32")
    options = options.parse_args()
    found = domains(options.corpora)
    with scratch() as folder:
        paths = {name: str(write_records(Path(folder, f"{name}.jsonl"), found[name][0])) for name in found}
        built = logitsurgery.build_keepset(
            options.model,
            corpus=list(paths.values()),
            weights={paths["German"]: 0, paths["Russian"]: 0},
            size=options.size,
            draft_tokens=DRAFT_TOKENS,
            output=Path(folder, "keepset.json"),
        )
        keep_ids = read_keepset(built.output, built.full_vocab).keep_ids
    coverage = {Path(one.source).stem: one.coverage for one in built.acceptance}

    config = {"method": "draft_model", "model": SMOLLM2, "num_speculative_tokens": DRAFT_TOKENS}
    llm, runner = start_engine(options.model, dtype=options.dtype, speculative_config=config, disable_log_stats=False)
    draft_model, stopwatch = runner.get_draft_model(), Stopwatch()
    stopwatch.watch(draft_model, "compute_logits")

    def run(kind, prompts):
        with ExitStack() as stack:
            if kind != "rescue":
                stack.enter_context(without_screens(runner.get_model(), draft_model))
            if kind == "keepset":
                stack.enter_context(replaced(state_of(draft_model).drafter, "keep_ids", keep_ids))
            return speculate(llm, stopwatch, prompts, options.new_tokens)

    rows, rescue_gaps, estimate_gaps = [], [], []
    for name, (_, prompts) in found.items():
        # Acceptance needs many prompts, which run at once. Speed is for one, whose text the engine has then cached.
        many = {kind: run(kind, prompts[: options.prompts]) for kind in ("dense", "keepset", "rescue")}
        alone = {kind: run(kind, prompts[:1]) for kind in many}
        estimate = tokens_a_step(chance_for(many["dense"].tokens_a_step) * coverage[name], DRAFT_TOKENS)
        rescue_gaps.append(abs(many["rescue"].tokens_a_step / many["dense"].tokens_a_step - 1))
        estimate_gaps.append(abs(estimate / many["keepset"].tokens_a_step - 1))
        for kind, one in many.items():
            same = sum(ours == theirs for ours, theirs in zip(one.tokens, many["dense"].tokens, strict=True))
            speed = [f"{1e3 * alone[kind].head_seconds:.2f} ms", f"{alone[kind].tokens_per_second:.1f}"]
            estimated = f"{estimate:.2f}, from {coverage[name]:.1%}" if kind == "keepset" else ""
            rows.append([name, kind, f"{one.tokens_a_step:.2f}", estimated, *speed, f"{same} of {len(one.tokens)}"])
    table(["text", "head", "tokens a step", "estimate", "draft head, a token", "tok/s", "same output"], rows)
    target("rescue's acceptance against the dense head's, at worst", max(rescue_gaps), 0.01, at_least=False)
    target("the estimate against the keepset's acceptance, at worst", max(estimate_gaps), 0.05, at_least=False)


if __name__ == "__main__":
    main()
