"""How well rescue keeps the model's answers in each domain. It is `verify --rescue`."""

import time

import logitsurgery
from benchmarks.common import GRANITE, parser, scratch, split_corpora, table, target
from logitsurgery.runtime_patch.kernels.choose import choose_kernels
from logitsurgery.runtime_patch.kernels.screen import Encoder, build_screen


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
    domains = list(result.by_source.values())
    rows = [
        ["positions", *(f"{one.positions:,}" for one in domains)],
        ["with an inexact top 20", *(one.inexact_positions for one in domains)],
        ["KL", *(f"{one.kl_kept:.5f}" for one in domains)],
        ["rows rescored", *(f"{one.rows_rescored:,.0f}" for one in domains)],
    ]
    table([options.model.rpartition("/")[2], *unseen], rows)
    seconds, share = build_a_screen(options.model)
    target("positions with an inexact top 20", sum(one.inexact_positions for one in domains), 0, at_least=False)
    target("worst KL", max(one.kl_kept for one in domains), 0.005, at_least=False)
    target("seconds to build the screen", seconds, 10, at_least=False)
    target("the screen's share of a bf16 head", share, 0.15, at_least=False)


if __name__ == "__main__":
    main()
