"""How well rescue keeps the model's answers in each domain: `verify --rescue`, and what the estimates change."""

import math
import time

import torch

import logitsurgery
from benchmarks.common import GRANITE, parser, scratch, split_corpora, table, target
from logitsurgery.runtime_patch.format.marker import DEFAULT_EXACT_TOP
from logitsurgery.runtime_patch.heads.demand import Demand, Sampling, need_of
from logitsurgery.runtime_patch.heads.settings import settings_of
from logitsurgery.runtime_patch.kernels.choose import choose_kernels
from logitsurgery.runtime_patch.kernels.reference import sigma_of
from logitsurgery.runtime_patch.kernels.screen import Encoder, build_screen
from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT, Corpus
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.scoring.scores import run_body
from tests.screens import step_of, total_variation

TAIL_SIGMAS = (4, 5, 6)
WITH_LOGPROBS = Demand((need_of(Sampling(temperature=0, logprobs=DEFAULT_EXACT_TOP), DEFAULT_EXACT_TOP),))


@torch.inference_mode()
def errors_of(head, states):
    """[3, M]: the total variation of rescue, that of rounding to bf16, and the error of a returned logprob."""
    exact = head.dense(states)
    sampled = head(states)
    assert head.rescued.rescored is not None, "The step did not go through the screen."
    # A returned token's logit is exact, so all of its logprob's error is the normalizer's.
    normalizer = head.transform(head.rescued(states, WITH_LOGPROBS)).logsumexp(-1)
    by_rounding = total_variation(exact.bfloat16().float(), exact)
    return torch.stack([total_variation(sampled, exact), by_rounding, (normalizer - exact.logsumexp(-1)).abs()])


@torch.inference_mode()
def count_tail(head, states):
    """The number of estimates, and how many of them are off by more than each of TAIL_SIGMAS."""
    option, count = head.options[0], len(head.rows)
    found = option.kernel.estimate(option.screen, step_of(states.contiguous(), head.rows))
    sigma = sigma_of(option.screen.error[:count], option.screen.lead_scale[:count], found.lengths)
    errors = (found.values[:, :count] - states @ head.rows.T).abs_().div_(sigma)
    return torch.tensor([errors.numel(), *(int((errors > sigmas).sum()) for sigmas in TAIL_SIGMAS)])


def errors_by_corpus(model, corpora, positions):
    """The results of `errors_of` for each corpus, and those of `count_tail` for all."""
    checkpoint = open_checkpoint(model)
    vocabulary = load_vocabulary(checkpoint)
    runner = Runner(checkpoint, Placement.choose(dtype="float32"), settings_of(None))
    found, tail = [], 0
    for corpus in corpora:
        windows = Corpus([corpus], vocabulary).windows(positions // len(corpora), CONTEXT)
        states = run_body(runner, windows, corpus.stem).to(runner.device)
        found.append(torch.cat([errors_of(runner.head, some) for some in states.split(32)], 1))
        tail += sum(count_tail(runner.head.rescued, some) for some in states.split(32))
    return found, tail.tolist()


def build_a_screen(model):
    """The seconds that it takes, and its share of the memory of a bf16 head."""
    rows = logitsurgery.load_model(model, dtype="bfloat16").get_output_embeddings().weight.detach()
    kernels, _ = choose_kernels(rows.device)
    start = time.perf_counter()
    screen = build_screen(rows, Encoder(rows), kernels[0])
    return time.perf_counter() - start, screen.nbytes / rows.nbytes


def main():
    options = parser(__doc__, corpora=True, model=GRANITE)
    options.add_argument("--positions", type=int, default=9000)
    options = options.parse_args()
    with scratch() as folder:
        _, unseen = split_corpora(options.corpora, folder)
        result = logitsurgery.verify(
            options.model, rescue=True, corpus=list(unseen.values()), max_tokens=options.positions, prompts=0
        )
        errors, (estimates, *beyond) = errors_by_corpus(options.model, unseen.values(), options.positions)
    by_rescue, by_rounding, of_logprobs = zip(*errors, strict=True)
    domains = list(result.by_source.values())
    rows = [
        ["positions", *(f"{one.positions:,}" for one in domains)],
        ["with an inexact top 20", *(one.inexact_positions for one in domains)],
        ["KL", *(f"{one.kl_kept:.5f}" for one in domains)],
        ["rows rescored", *(f"{one.rows_rescored:,.0f}" for one in domains)],
        ["total variation", *(f"{one.mean():.4f}" for one in by_rescue)],
        ["the same, at the worst position", *(f"{one.max():.4f}" for one in by_rescue)],
        ["total variation of rounding to bf16", *(f"{one.mean():.4f}" for one in by_rounding)],
        ["a logprob's error, at the worst position", *(f"{one.max():.4f}" for one in of_logprobs)],
    ]
    table([options.model.rpartition("/")[2], *unseen], rows)
    for sigmas, count in zip(TAIL_SIGMAS, beyond, strict=True):
        normal = estimates * math.erfc(sigmas / 2**0.5)
        print(f"Of {estimates:,} errors, {count:,} passed {sigmas} sigmas, where normal ones would give {normal:,.1f}.")
    seconds, share = build_a_screen(options.model)
    target("positions with an inexact top 20", sum(one.inexact_positions for one in domains), 0, at_least=False)
    target("worst KL", max(one.kl_kept for one in domains), 0.005, at_least=False)
    worst_ratio = max(ours.mean() / rounding.mean() for ours, rounding in zip(by_rescue, by_rounding, strict=True))
    target("worst total variation, over that of rounding to bf16", worst_ratio, 1, at_least=False)
    target("worst error of a logprob", max(one.max() for one in of_logprobs), 0.01, at_least=False)
    target("seconds to build the screen", seconds, 10, at_least=False)
    target("the screen's share of a bf16 head", share, 0.15, at_least=False)


if __name__ == "__main__":
    main()
