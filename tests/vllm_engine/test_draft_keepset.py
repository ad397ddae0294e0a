"""Drafters with a short or a rescued head, in a real engine. Speculation never changes the target's answers."""

import pytest
import torch

import logitsurgery
from logitsurgery.runtime_patch.heads.draft import DraftRows
from tests import tiny
from tests.vllm_engine import IS_OLD, elsewhere, oracle
from tests.vllm_engine.engine import PROMPTS, generate, start, tokens
from tests.vllm_engine.test_speculative import STEPS, speculate
from tests.vllm_engine.zoo import KEPT, eagle_drafter, glm_with_mtp, with_mtp

extended = pytest.mark.extended


@pytest.fixture
def short_calls(monkeypatch, tmp_path):
    """Sets the draft keepset, and lists the number of rows of each call of a short head."""
    monkeypatch.setenv("LOGITSURGERY_DRAFT_KEEPSET", str(tiny.write_keepset(tmp_path / "keepset.json", KEPT)))
    calls, call = [], DraftRows.__call__
    monkeypatch.setattr(DraftRows, "__call__", lambda head, *args: calls.append(len(head.rows)) or call(head, *args))
    return calls


def greedy(source):
    return [oracle.greedy(source, "ordinary", prompt, STEPS) for prompt in PROMPTS]


def test_a_draft_model_with_both_switches(zoo, short_calls, monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_RESCUE", "1")
    source = zoo.source("llama_tied")
    output, accepted = speculate(source, method="draft_model", model=str(source))
    assert output == greedy(source) and set(short_calls) == {len(KEPT)} and accepted < 1


@pytest.mark.also_on_0_32
def test_rescued_drafts_are_the_dense_heads(zoo, monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_RESCUE", "1")
    output, accepted = speculate(zoo.peaked(), method="draft_model", model=str(zoo.peaked()), num_speculative_tokens=3)
    assert output == greedy(zoo.peaked()) and accepted == 1


def test_eagle(zoo, short_calls, tmp_path):
    output, _ = speculate(zoo.source(), method="eagle", model=str(eagle_drafter(zoo, tmp_path / "eagle")))
    assert output == greedy(zoo.source()) and set(short_calls) == {len(KEPT)}


def is_greedy_but_for_rounding(source, output):
    """In bf16 two tokens may tie. So each token must be the target's best, or within rounding of it."""
    for prompt, written in zip(PROMPTS, output, strict=True):
        logits = oracle.logits_after(source, prompt, written)
        behind = logits.amax(1) - logits[range(len(written)), written]
        if behind.max() > 0.15 * logits.std():
            return False
    return True


def test_glm_mtp(zoo, short_calls):
    """The CPU build runs experts only in bf16."""
    output, _ = speculate(glm_with_mtp(zoo), {"dtype": "bfloat16"}, method="mtp")
    assert is_greedy_but_for_rounding(glm_with_mtp(zoo), output) and set(short_calls) == {len(KEPT)}


@extended
@pytest.mark.also_on_0_32
@pytest.mark.skipif(not IS_OLD, reason="0.36 calls linear attention with arguments that 0.32's CPU operators lack")
def test_qwen3_5_mtp(zoo, short_calls, tmp_path):
    source, settings = with_mtp(zoo.source("qwen3_5_wide"), tmp_path / "mtp"), {"dtype": "bfloat16"}
    settings["language_model_only"] = True
    settings["enable_prefix_caching"] = False  # For this model it needs a Triton kernel.
    output, _ = speculate(source, settings, method="mtp")
    assert is_greedy_but_for_rounding(source, output) and set(short_calls) == {len(KEPT)}


@extended
def test_two_ranks(zoo, short_calls):
    one = speculate(zoo.source(), method="draft_model", model=str(zoo.source()))
    assert speculate(zoo.source(), {"tensor_parallel_size": 2}, method="draft_model", model=str(zoo.source())) == one


@pytest.fixture
def true_temperatures(monkeypatch):
    """0.32's CPU build expands temperatures into an int64 copy, and drops it. Its sampler then reads stray memory."""

    def expand(values, ends, total, replace_from=0, replace_to=0):
        expanded = values.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)))
        return expanded.masked_fill(expanded == replace_from, replace_to)

    if IS_OLD:
        monkeypatch.setattr("vllm.v1.sample.rejection_sampler.expand_batch_to_tokens", expand)


@pytest.mark.usefixtures("true_temperatures")
@extended
@pytest.mark.parametrize("drafts", ["probabilistic", "greedy"])
def test_sampling_through_a_short_head_keeps_the_targets_distribution(zoo, short_calls, drafts):
    """The second token is the first that is drafted. Half of its probability lies on tokens that the drafter drops."""
    source = zoo.peaked()
    config = {"method": "draft_model", "model": str(source), "num_speculative_tokens": 1, "draft_sample_method": drafts}
    with start(source, speculative_config=config, max_num_seqs=64, max_num_batched_tokens=512, seed=0) as llm:
        results = generate(llm, PROMPTS[:1] * 1200, temperature=2, max_tokens=3)
    pairs = torch.tensor(tokens(results))[:, :2]
    assert short_calls

    # Each second token has its own context, so each is placed in the target's distribution for that context.
    places, generator, kept = [], torch.Generator().manual_seed(0), 0.0
    for token in pairs[:, 0].unique().tolist():
        chances = (oracle.logits_after(source, [*PROMPTS[0], token], [0])[0] / 2).softmax(0)
        order = torch.tensor([*KEPT, *sorted(set(range(tiny.VOCAB)) - set(KEPT))])
        above = torch.zeros(tiny.VOCAB).index_put((order,), chances[order].cumsum(0))
        seconds = pairs[pairs[:, 0] == token, 1]
        places += (above[seconds] - chances[seconds] * torch.rand(len(seconds), generator=generator)).tolist()
        kept += chances[KEPT].sum() * len(seconds) / len(pairs)
    assert 0.2 < kept < 0.8
    assert oracle.fits(torch.full((120,), 1 / 120), [min(119, int(place * 120)) for place in places])


def stock_speculation(target, drafter):
    config = {"method": "eagle3", "model": str(drafter), "num_speculative_tokens": 1}
    with start(target, speculative_config=config) as llm:
        output = tokens(generate(llm, max_tokens=STEPS))
        (logits,) = llm.collective_rpc(
            lambda worker: worker.get_draft_model().compute_logits(torch.ones(1, tiny.HIDDEN))
        )
    return output, logits[0].tolist()


def test_a_pruned_eagle3_drafter_needs_no_plugin(zoo, tmp_path):
    trained = tiny.keep_ids(700, seed=3)
    drafter = tiny.save_drafter(tmp_path / "eagle3", "eagle3", trained, speculators=True)
    keepset = tiny.write_keepset(tmp_path / "keepset.json", KEPT)
    pruned = logitsurgery.prune(drafter, keepset=keepset, output=tmp_path / "pruned").output
    output, logits = elsewhere.without_plugin(stock_speculation, zoo.source(), pruned)
    assert output == greedy(zoo.source())
    kept, expected = sorted(set(KEPT) & set(trained)), tiny.drafter_head(drafter, trained).sum(1)
    assert torch.tensor(logits).isfinite().nonzero()[:, 0].tolist() == kept
    torch.testing.assert_close(torch.tensor(logits)[kept], expected[kept], **oracle.TOLERANCE)
