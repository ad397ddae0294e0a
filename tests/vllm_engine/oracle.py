"""What the logits should be: the original checkpoint's, in plain transformers."""

from functools import cache

import torch
import transformers

from tests.vllm_engine.elsewhere import without_vllm
from tests.vllm_engine.zoo import KEPT

TOLERANCE = {"atol": 2e-3, "rtol": 1e-3}


@cache
def _original(source):
    architecture = transformers.AutoConfig.from_pretrained(source).architectures[0]
    return getattr(transformers, architecture).from_pretrained(source, dtype=torch.float32).eval()


@without_vllm
@torch.no_grad()
def logits_after(source, prompt, continuation):
    """[len(continuation), V]: the logits from which each token of the continuation was chosen."""
    return _original(source)(torch.tensor([[*prompt, *continuation]])).logits[0, len(prompt) - 1 : -1]


@without_vllm
@torch.no_grad()
def head_io(source, positions=6):
    """What goes into the original head, and the logits that come out of the model."""
    model, seen = _original(source), []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        logits = model(input_ids=torch.arange(300, 300 + positions)[None]).logits
    return seen[0][0], logits[0]


@without_vllm
@torch.no_grad()
def last_hidden_state(source, prompt):
    return _original(source).model(torch.tensor([prompt])).last_hidden_state[0, -1]


def dropped_mask(logits, kept=KEPT):
    return torch.ones(logits.shape[-1], dtype=torch.bool).index_fill_(0, torch.tensor(kept), False)


def limited(logits, kind, kept=KEPT):
    """The original's logits, less the tokens that this kind of head can't emit."""
    return logits if kind in ("rescued", "ordinary") else logits.masked_fill(dropped_mask(logits, kept), -torch.inf)


@without_vllm
@torch.no_grad()
def greedy(source, kind, prompt, steps):
    tokens = list(prompt)
    for _ in range(steps):
        tokens.append(int(limited(_original(source)(torch.tensor([tokens])).logits[0, -1], kind).argmax()))
    return tokens[len(prompt) :]


def check_logits(found, expected, kind, kept=KEPT):
    """The one checker for every dense head."""
    torch.testing.assert_close(found, limited(expected, kind, kept), **TOLERANCE)  # -inf matches only -inf.


def check_contract(found, expected, top_k=20):
    """For logits that may have come through a screen."""
    best = expected.topk(top_k).indices
    torch.testing.assert_close(found.gather(1, best), expected.gather(1, best), **TOLERANCE)


def check_int8_logits(found, expected, kept=KEPT):
    dropped = dropped_mask(expected, kept)
    assert found[:, dropped].isneginf().all()
    # Rounding costs 1%. Without VNNI the CPU kernel saturates, which costs up to 7%. Wrong rows would cost 140%.
    assert 1e-3 < relative_error(found[:, ~dropped], expected[:, ~dropped]) < 0.12


def relative_error(found, expected):
    return float((found.float() - expected).norm() / expected.norm())


def fits(chances, drawn, bins=12):
    """A chi-squared test at about the 0.1% level, over bins of tokens that have about equal chances."""
    order = chances.argsort(descending=True)
    bin_of = torch.empty_like(order).index_put_((order,), (chances[order].cumsum(0) * bins).long().clamp(max=bins - 1))
    expected = torch.zeros(bins).index_add_(0, bin_of, chances) * len(drawn)
    found = bin_of[torch.tensor(drawn)].bincount(minlength=bins)
    return ((found - expected).square() / expected)[expected > 0].sum() < 32
