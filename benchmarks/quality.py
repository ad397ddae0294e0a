"""Whether rescue keeps the model's answers in each domain: `verify --rescue`, and the tail of the estimates' errors."""

import math
import time

import torch

import logitsurgery
from benchmarks.common import GRANITE, parser, scratch, split_corpora, table, target
from logitsurgery.runtime_patch.heads.settings import environment_settings
from logitsurgery.runtime_patch.kernels.choose import choose_kernels
from logitsurgery.runtime_patch.kernels.reference import sigma_of
from logitsurgery.runtime_patch.kernels.screen import Encoder, build_screen
from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT, Corpus
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.scoring.scores import run_body
from tests.screens import step_of

TAIL_SIGMAS = (4, 5, 6)


@torch.inference_mode()
def count_tail(head, states):
    """The number of estimates, and how many of them are off by more than each of TAIL_SIGMAS."""
    option, count = head.options[0], len(head.rows)
    found = option.kernel.estimate(option.screen, step_of(states.contiguous(), head.rows))
    sigma = sigma_of(option.screen.error[:count], option.screen.lead_scale[:count], found.lengths)
    errors = (found.values[:, :count] - states @ head.rows.T).abs_().div_(sigma)
    return torch.tensor([errors.numel(), *(int((errors > sigmas).sum()) for sigmas in TAIL_SIGMAS)])


def count_tails(model, corpora, positions):
    """The results of `count_tail` for all the corpora."""
    checkpoint = open_checkpoint(model)
    vocabulary = load_vocabulary(checkpoint)
    runner = Runner(checkpoint, Placement.choose(dtype="float32"), environment_settings())
    head, tail = runner.head.rescued, 0
    head.borrow(runner.head.screened)
    for corpus in corpora:
        windows = Corpus([corpus], vocabulary).windows(positions // len(corpora), CONTEXT)
        states = run_body(runner, windows, corpus.stem).to(runner.device)
        tail += sum(count_tail(head, some) for some in states.split(32))
    return tail.tolist()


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
        estimates, *beyond = count_tails(options.model, unseen.values(), options.positions)
    domains = list(result.by_source.values())
    rows = [
        ["positions", *(f"{one.positions:,}" for one in domains)],
        ["with a wrong token", *(one.inexact_positions for one in domains)],
        ["rows rescored", *(f"{one.rows_rescored:,.0f}" for one in domains)],
    ]
    table([options.model.rpartition("/")[2], *unseen], rows)
    for sigmas, count in zip(TAIL_SIGMAS, beyond, strict=True):
        normal = estimates * math.erfc(sigmas / 2**0.5)
        print(f"Of {estimates:,} errors, {count:,} passed {sigmas} sigmas, where normal ones would give {normal:,.1f}.")
    seconds, share = build_a_screen(options.model)
    target("positions with a wrong token", sum(one.inexact_positions for one in domains), 0, at_least=False)
    target("seconds to build the screen", seconds, 10, at_least=False)
    target("the screen's share of a bf16 head", share, 0.15, at_least=False)


if __name__ == "__main__":
    main()
