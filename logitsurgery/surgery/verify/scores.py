"""What a model says at each scored position: all its logits, or a list of its likeliest tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.inference.apis import DROPPED, Logprobs
from logitsurgery.surgery.inference.runner import Head, Runner
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.progress import progress

TOP, DRAWS = 64, 32  # For each stored position: the number of top tokens, and of tokens sampled from the rest.


@dataclass(frozen=True)
class TopLogprobs:
    """The top tokens of N positions. A dropped token's logprob is -inf, and an unknown one is NaN."""

    top_ids: Tensor  # [N, top]
    top_logprobs: Tensor
    target_logprobs: Tensor  # [N]
    rest_mass: Tensor  # [N] holds the probability outside the top.
    tail_ids: Tensor  # [N, draws] are drawn from that rest, each by its probability. A server gives none.
    tail_logprobs: Tensor

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __getitem__(self, rows: slice) -> "TopLogprobs":
        return TopLogprobs(**{name: tensor[rows] for name, tensor in self.tensors().items()})

    def to(self, device: torch.device) -> "TopLogprobs":
        return TopLogprobs(**{name: tensor.to(device) for name, tensor in self.tensors().items()})

    @classmethod
    def join(cls, parts: Sequence["TopLogprobs"]) -> "TopLogprobs":
        return cls(**{name: torch.cat([part.tensors()[name] for part in parts]) for name in parts[0].tensors()})

    @property
    def all_ids(self) -> Tensor:
        """[N, top + draws] holds the listed tokens, and then the drawn ones."""
        return torch.cat([self.top_ids, self.tail_ids], 1).long()

    @property
    def best(self) -> Tensor:
        """[N]. The top token. In a tie the lowest id, as argmax picks."""
        tied = self.top_logprobs == self.top_logprobs.amax(1, keepdim=True)
        return self.top_ids.long().masked_fill(~tied, 2**31).amin(1)

    @classmethod
    def of_logits(cls, logits: Tensor, targets: Tensor, top: int, draws: int, random: torch.Generator) -> "TopLogprobs":
        logprobs = logits.log_softmax(1)
        top_logprobs, top_ids = logprobs.topk(min(top, logits.shape[1]))
        cumulative = logprobs.exp().scatter_(1, top_ids, 0).double().cumsum_(1)
        rest = cumulative[:, -1:]
        # Stratified sampling: one token from each of `draws` equal slices of the remaining mass, for less variance.
        points = (torch.arange(draws) + torch.rand(len(logits), draws, generator=random, dtype=torch.float64)) / draws
        tail_ids = torch.searchsorted(cumulative, points.to(logits.device) * rest, right=True)
        tail_ids = tail_ids.clamp(max=logits.shape[1] - 1)
        target, tail = logprobs.gather(1, targets[:, None])[:, 0], logprobs.gather(1, tail_ids)
        return cls(top_ids.int(), top_logprobs, target, rest[:, 0].float(), tail_ids.int(), tail).to(
            torch.device("cpu")
        )

    @classmethod
    def of_replies(cls, replies: Sequence[Logprobs], targets: Sequence[int], top: int) -> "TopLogprobs":
        ranked = [sorted(reply.items(), key=lambda item: (-item[1], item[0]))[:top] for reply in replies]
        ranked = [row + [(0, -math.inf)] * (top - len(row)) for row in ranked]
        logprobs = torch.tensor([[value for _, value in row] for row in ranked])
        target = torch.tensor([reply.get(token, math.nan) for reply, token in zip(replies, targets, strict=True)])
        logprobs, target = (values.masked_fill(values <= DROPPED, -math.inf) for values in (logprobs, target))
        ids = torch.tensor([[token for token, _ in row] for row in ranked], dtype=torch.int32)
        rest = (1 - logprobs.double().exp().sum(1)).clamp(min=0).float()
        return cls(ids, logprobs, target, rest, ids[:, :0], logprobs[:, :0])


@dataclass(frozen=True)
class FullLogits:
    """Logits made on demand from stored hidden states, so that memory grows with H, never with V."""

    hidden: Tensor  # [N, H] on the CPU
    head: Head
    device: torch.device

    def __getitem__(self, rows: slice) -> Tensor:
        return self.head(self.hidden[rows].to(self.device))

    def screen_figures(self, rows: slice) -> dict[str, Tensor]:
        """For a rescued head: whether it drew a wrong token at each position, and the rows that it rescored."""
        return self.head.check_draws(self.hidden[rows].to(self.device), rows.start)


Scores = TopLogprobs | FullLogits


def chunks(positions: int, vocab: int) -> Iterator[slice]:
    step = max(8, min(512, 6_500_000 // vocab))
    return (slice(start, min(start + step, positions)) for start in range(0, positions, step))


def run_body(runner: Runner, windows: Sequence[Document], label: str) -> Tensor:
    """[N, H] the hidden state at every scored position."""
    states = []
    with progress(label, "tokens", sum(len(window.ids) for window in windows)) as advance:
        for window in windows:
            states.append(runner.hidden(window.ids)[window.positions].cpu())
            advance(len(window.ids))
    return torch.cat(states)


def ask_server(server: Server, windows: Sequence[Document], top: int) -> TopLogprobs:
    parts = []
    with progress("Asking the server", "positions", sum(len(window.positions) for window in windows)) as advance:
        for window in windows:
            every = server.prompt_logprobs(window.ids, top)
            replies = [every[position] for position in window.positions]
            advance(len(replies))
            parts.append(TopLogprobs.of_replies(replies, window.targets, top))
    return TopLogprobs.join(parts)
