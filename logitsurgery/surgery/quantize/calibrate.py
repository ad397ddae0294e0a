"""Runs the model over calibration text, for the statistics of its final hidden states that GPTQ needs."""

from collections.abc import Iterable, Sequence

import torch

from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.inference.runner import Runner
from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.quantize.gptq import Calibration

_POSITIONS = 256  # The number of positions to run at a time. Their logits are the largest temporary.


@torch.inference_mode()
def calibrate(runner: Runner, windows: Iterable[Document], keep_ids: Sequence[int], hidden_size: int) -> Calibration:
    device = runner.device
    ids = torch.tensor(keep_ids, device=device)
    second = torch.zeros(hidden_size, hidden_size, dtype=torch.float64, device=device)
    states, mass = torch.zeros(len(ids), hidden_size, device=device), torch.zeros(len(ids), device=device)
    positions = 0
    with progress("Calibrating", "tokens") as advance:
        for window in windows:
            for hidden in runner.hidden(window.ids)[window.positions].split(_POSITIONS):
                # Floored, because products of denormal numbers are many times slower.
                probabilities = runner.head(hidden)[:, ids].softmax(-1).clamp_(min=1e-20)  # [N, K]
                hidden = hidden.float()
                second += hidden.T @ hidden
                states.addmm_(probabilities.T, hidden)
                mass += probabilities.sum(0)
                positions += len(hidden)
                advance(len(hidden))
    return Calibration.from_moments(second / positions, states.div_(mass[:, None]), positions)
