"""How a request turns logits into a token, and a plain sampler that is the definition.

Every engine draws by the Gumbel-max rule: of the tokens that the cut-offs keep, it takes the one with the highest
*score*, which is `logit / temperature - log(q)`. `q` is exponential noise that does not depend on the logits.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# To certify a list of more top tokens than this, so many rows would be rescored that the dense product is faster.
LARGEST_TOP_K = 256
# Flags for the cut-offs that come before top-p. Top-p is a share of the probability that those cut-offs have kept.
AFTER_TOP_K, AFTER_MIN_P = 1, 2


class Sampling(NamedTuple):
    """One request's settings. An engine's adapter makes this value, and the kernels read its numbers as they are."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 is no cut-off. Tokens that tie with the k-th best are kept.
    top_p: float = 1.0  # Of tokens that tie, the one with the lower id is cut first.
    min_p: float = 0.0
    top_p_order: int = AFTER_TOP_K
    edits: tuple[str, ...] = ()  # The engine's names for the masks, biases and penalties that change logits first.

    def simplified(self, vocab: int) -> "Sampling":
        """The same request without the settings that have no effect. Adapters call it on an engine's settings."""
        if self.temperature == 0:
            return GREEDY._replace(edits=self.edits)
        return self if 0 < self.top_k < vocab else self._replace(top_k=0)

    @property
    def numbers(self) -> tuple[float, ...]:
        return self[:5]

    @property
    def has_top_p_of_all(self) -> bool:
        """Whether top-p depends on logits outside the top k."""
        return self.top_p < 1 and not (self.top_k and self.top_p_order & AFTER_TOP_K)

    @property
    def reads_only_top_k(self) -> bool:
        """Whether a short list of the best logits decides the request's whole distribution."""
        return 0 < self.top_k <= LARGEST_TOP_K and not self.has_top_p_of_all

    @property
    def kind(self) -> tuple[object, ...]:
        """A key that is equal for requests which pass through the same code of an engine."""
        return self.temperature == 0, self.top_k > 0, self.top_p < 1, self.min_p > 0, self.edits


GREEDY = Sampling(temperature=0.0, top_k=1)


def kept_tokens(logits: Tensor, sampling: Sampling) -> Tensor:
    """[V] bool: the tokens that the cut-offs keep, for one state's [V] logits."""
    possible = logits > -math.inf
    if sampling.temperature == 0:
        return possible & (logits == logits.max())
    scaled = (logits.double() - logits.max()) / sampling.temperature
    in_top_k = logits >= logits.topk(min(sampling.top_k, len(logits))).values[-1] if sampling.top_k else possible
    in_min_p = scaled >= math.log(sampling.min_p) if sampling.min_p else possible
    kept = possible & in_top_k & in_min_p
    if sampling.top_p < 1:
        counted = in_top_k if sampling.top_p_order & AFTER_TOP_K else possible
        counted = counted & in_min_p if sampling.top_p_order & AFTER_MIN_P else counted
        chances = scaled.masked_fill(~counted, -math.inf).softmax(0)
        # Tokens this unlikely add up to less than top-p cuts, which spares sorting them.
        in_top_p = chances >= min((1 - sampling.top_p) / len(logits), float(chances.max()))
        tokens = in_top_p.nonzero()[:, 0]
        tokens = tokens[logits[tokens].argsort(stable=True).flip(0)]
        in_top_p[tokens[1:][chances[tokens].cumsum(0)[:-1] >= sampling.top_p]] = False
        kept &= in_top_p
    return kept


def scores_of(logits: Tensor, noise: Tensor, sampling: Sampling) -> Tensor:
    """Each token's Gumbel-max score, [V] float64, from one state's logits and its exponential noise."""
    if sampling.temperature == 0:
        return logits.double()
    return (logits.double() / sampling.temperature - noise.double().log()).masked_fill(logits == -math.inf, -math.inf)


def plain_draw(logits: Tensor, noise: Tensor, sampling: Sampling) -> int:
    """The token for one state. Of equal scores the lowest id wins."""
    scores = scores_of(logits, noise, sampling)
    return int(torch.where(kept_tokens(logits, sampling), scores, -math.inf).argmax())


def is_right_token(token: int, logits: Tensor, noise: Tensor | None, sampling: Sampling, slack: float) -> bool:
    """Whether `plain_draw` could give this token, if each logit were moved by up to half of `slack`.

    With no `noise`, any token is right that the cut-offs could keep.
    """
    top_p, temperature = sampling.top_p, sampling.temperature
    # Most often the best logit has the best score too. No cut-off drops that token, so none needs working out.
    is_best = 0 <= token < len(logits) and logits[token] == logits.max()
    if is_best and (noise is None or temperature == 0 or (logits / temperature - noise.log()).argmax() == token):
        return True
    # Moving the logits moves the sums that top-p compares, and an engine adds those up in fp32.
    margin = min(top_p, 1 - top_p) * slack / temperature + 1e-4 if top_p < 1 else 0.0
    ratio = math.exp(min(slack / temperature, 50)) if sampling.min_p else 1.0
    loosest = sampling._replace(top_p=top_p + margin, min_p=sampling.min_p / ratio)
    strictest = sampling._replace(top_p=top_p - margin, min_p=sampling.min_p * ratio)
    lowest_kept = logits[kept_tokens(logits, loosest)].min()
    if not 0 <= token < len(logits) or not logits[token] >= lowest_kept - slack:
        return False
    if noise is None or temperature == 0:
        return True
    surely_kept = logits > logits.masked_fill(kept_tokens(logits, strictest), -math.inf).max() + slack
    scores = scores_of(logits, noise, sampling)
    return bool(scores[token] >= scores.masked_fill(~surely_kept, -math.inf).max() - slack / temperature - 1e-4)
