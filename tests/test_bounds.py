"""Where one side gives only its top tokens, the true figures lie within the bounds."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from logitsurgery.surgery.verify.positions import compare_positions
from logitsurgery.surgery.verify.scores import TopLogprobs

VOCAB, POSITIONS = 40, 12


@given(
    st.integers(0, 999), st.sampled_from([0, 0.1, 2]), st.integers(1, VOCAB), st.integers(1, VOCAB), st.integers(0, 4)
)
def test_bounds_hold(seed, noise, size, top, case):
    random = torch.Generator().manual_seed(seed)
    kept = torch.randperm(VOCAB, generator=random) < size
    reference = 3 * torch.randn(POSITIONS, VOCAB, generator=random)
    candidate = (reference + noise * torch.randn(POSITIONS, VOCAB, generator=random)).masked_fill(~kept, -torch.inf)
    targets = torch.randint(VOCAB, (POSITIONS,), generator=random)

    def as_served(logits):
        return TopLogprobs.of_replies(
            [dict(enumerate(row)) for row in logits.log_softmax(1).tolist()], targets.tolist(), top
        )

    ours = as_served(reference) if case in (0, 1, 2) else reference
    theirs = as_served(candidate) if case else candidate
    at, _ = compare_positions(
        ours, theirs, targets, torch.ones(1, POSITIONS, dtype=torch.bool), None if case in (2, 4) else kept, VOCAB
    )

    lost = reference.double().softmax(1)[:, ~kept].sum(1).numpy()
    log_p, log_q = (logits[:, kept].double().log_softmax(1) for logits in (reference, candidate))
    kl = (log_p.exp() * (log_p - log_q)).sum(1).numpy()
    assert (at.lost_low - 1e-5 <= lost).all() and (lost <= at.lost_high + 1e-5).all()
    assert (at.kl_low - 1e-3 <= kl).all() and (kl <= at.kl_high + 1e-3).all()
    assert at.candidate_best.tolist() == candidate.argmax(1).tolist()
