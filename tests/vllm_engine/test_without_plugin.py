"""Stock vLLM, in an interpreter where the plugin is turned off."""

import traceback
from pathlib import Path

import pytest
import torch

import logitsurgery
from tests import tiny, tiny_trim
from tests.vllm_engine import elsewhere, oracle
from tests.vllm_engine.engine import PROMPTS, generate, rows, start
from tests.vllm_engine.zoo import DROPPED, KEPT


def outcome(folder):
    """The tokens and logits of a greedy run, or the traceback of a failed start."""
    try:
        with start(folder) as llm:
            output = generate(llm, PROMPTS[:1], logprobs=-1)[0].outputs[0]
            return list(output.token_ids), rows(output.logprobs).numpy()
    except Exception:
        return traceback.format_exc()


def outcomes(folders):
    return {name: outcome(folder) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def trimmed(tmp_path_factory):
    """A source, and the model trimmed from it."""
    folder = tmp_path_factory.mktemp("trimming")
    source, keepset = tiny_trim.save(folder / "model", "qwen3"), tiny_trim.write_keepset(folder / "keepset.json")
    return source, logitsurgery.prune(source, trim=True, keepset=keepset, size=tiny_trim.SIZE - 3).output


@pytest.fixture(scope="module")
def stock(zoo, trimmed):
    folders = {"ordinary": zoo.source(), **{kind: zoo.get(kind) for kind in ("keep-all", "pruned", "rescued")}}
    folders |= {"cohere": zoo.get("pruned", "cohere"), "opt": zoo.get("keep-all", "opt"), "trimmed": trimmed[1]}
    return elsewhere.without_plugin(outcomes, folders)


def test_a_pruned_checkpoint_fails_as_the_manual_says(stock):
    line = "assert loaded_weight.shape[output_dim] == self.org_vocab_size"
    assert line in stock["pruned"] and stock["pruned"].endswith("AssertionError\n")
    assert line in (Path(__file__).parents[2] / "docs/engines.md").read_text()


def test_a_rescued_checkpoint_is_served_as_the_original(stock):
    assert (stock["rescued"][1] == stock["ordinary"][1]).all()


def test_a_trimmed_model_has_its_sources_logits(stock, trimmed):
    tokens, logits = stock["trimmed"]
    expected = tiny_trim.expected_logits(*trimmed, PROMPTS[0] + tokens[:-1])[-len(tokens) :]
    torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=0, atol=1e-3)


def test_the_plugin_changes_no_bit_of_an_ordinary_model(zoo, stock):
    tokens, logits = outcome(zoo.source())
    assert tokens == stock["ordinary"][0]
    assert (logits == stock["ordinary"][1]).all()


def test_keep_all_needs_no_plugin(zoo, stock):
    tokens, logits = stock["keep-all"]
    expected = oracle.logits_after(zoo.source(), PROMPTS[0], tokens)
    oracle.check_int8_logits(torch.from_numpy(logits), expected, kept=list(range(tiny.VOCAB)))
    assert (outcome(zoo.get("keep-all"))[1] == logits).all()


def test_pruning_changes_no_kept_int8_logit(zoo, stock):
    first, unpruned = torch.from_numpy(outcome(zoo.get("w8a8"))[1][0]), torch.from_numpy(stock["keep-all"][1][0])
    torch.testing.assert_close(first[KEPT], unpruned[KEPT])
    assert first[DROPPED].isneginf().all()


def test_keep_all_fails_in_a_class_that_passes_no_quant_config(stock):
    assert "lm_head.weight_scale" in stock["opt"]


def test_a_class_that_never_reads_the_head_serves_the_original(zoo, stock):
    tokens, logits = stock["cohere"]
    expected = oracle.logits_after(zoo.source("cohere"), PROMPTS[0], tokens)
    oracle.check_logits(torch.from_numpy(logits), expected, "ordinary")
