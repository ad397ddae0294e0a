"""Whether rescue keeps the model's answers in each domain: `verify --rescue`, and the tail of the estimates' errors."""

import math
import time

import torch

import logitsurgery
from benchmarks.common import GRANITE, parser, scratch, split_corpora, table, target
from logitsurgery.runtime_patch.heads.settings import environment_settings
from logitsurgery.runtime_patch.kernels.check import readings_of
from logitsurgery.runtime_patch.kernels.choose import choose_kernels
from logitsurgery.runtime_patch.kernels.screen import Encoder, build_screen
from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT, Corpus
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.verify.scores import run_body
from tests.screens import step_of

TAIL_SIGMAS = (4, 5, 6)


@torch.inference_mode()
def count_tail(head, states):
    """For each reading of the screen: the number of estimates, and how many are off by each of TAIL_SIGMAS."""
    option, exact, counts = head.options[0], states @ head.rows.T, []
    rows = torch.arange(len(head.rows), device=states.device)
    for found in readings_of(option.kernel, option.screen, step_of(states.contiguous(), head.rows), rows):
        errors = (found.values - exact).abs_().div_(found.sigma)
        counts.append([errors.numel(), *(int((errors > sigmas).sum()) for sigmas in TAIL_SIGMAS)])
    return torch.tensor(counts)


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
        tails = count_tails(options.model, unseen.values(), options.positions)
    domains = list(result.by_source.values())
    rows = [
        ["positions", *(f"{one.positions:,}" for one in domains)],
        ["with a wrong token", *(one.inexact_positions for one in domains)],
        ["rows rescored", *(f"{one.rows_rescored:,.0f}" for one in domains)],
    ]
    table([options.model.rpartition("/")[2], *unseen], rows)
    rows = [
        [f"reading {at}, of {estimates:,}", *(f"{count:,}" for count in beyond)]
        for at, (estimates, *beyond) in enumerate(tails, 1)
    ]
    normal = ["normal errors", *(f"{tails[0][0] * math.erfc(sigmas / 2**0.5):,.1f}" for sigmas in TAIL_SIGMAS)]
    table(["Errors beyond", *(f"{sigmas} sigmas" for sigmas in TAIL_SIGMAS)], [*rows, normal])
    seconds, share = build_a_screen(options.model)
    target("positions with a wrong token", sum(one.inexact_positions for one in domains), 0, at_least=False)
    target("seconds to build the screen", seconds, 10, at_least=False)
    target("the screen's share of a bf16 head", share, 0.15, at_least=False)


if __name__ == "__main__":
    main()
