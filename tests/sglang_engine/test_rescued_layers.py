"""Rescue and draft keepsets on SGLang's real layers, for the classes and drafters that it can't serve on a CPU."""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers.logits_processor import LogitsMetadata
from sglang.srt.lora.backend.base_backend import BaseLoRABackend
from sglang.srt.lora.layers import ParallelLMHeadWithLoRA
from sglang.srt.managers.io_struct import RpcReqInput
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_loader.loader import ShardedStateLoader
from sglang.srt.utils.common import TypeBasedDispatcher
from torch._subclasses import FakeTensorMode

from logitsurgery.runtime_patch.engines.common import updates
from logitsurgery.runtime_patch.engines.common.hooks import setting
from logitsurgery.runtime_patch.engines.common.rescue import PLAN
from logitsurgery.runtime_patch.engines.sglang import drafters
from logitsurgery.runtime_patch.kernels import screen
from tests import tiny
from tests.screens import top_plan
from tests.sglang_engine.conftest import DROPPED, KEPT, assert_right
from tests.sglang_engine.loader import decode, head_of, load, rescue_of, start_runtime

pytestmark = pytest.mark.usefixtures("runtime")
TOKENS = list(range(300, 312))


@pytest.fixture(autouse=True)
def switch(monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_RESCUE", "1")


def screened(model, hidden):
    head = rescue_of(model).head
    with setting(PLAN, top_plan()):
        logits = decode(model, hidden)
    assert head.rescored is not None
    return logits


def assert_contract(found, expected):
    best = expected.topk(20).indices
    assert_right(found.gather(1, best), expected.gather(1, best))


@pytest.mark.parametrize("family", ["llama", "granite", "gemma2", "gemma3", "gemma4", "gemma4_multimodal", "gpt2"])
def test_any_class(zoo, family):
    activation = '{"hidden_act": "gelu_pytorch_tanh"}' if family == "gemma2" else "{}"  # Its releases have this key.
    model = load(zoo.path(family), model_override_args=activation)
    assert type(model).__name__ == tiny.FAMILIES[family][0] and type(model).__module__.startswith("sglang.")
    hidden, expected = zoo.run(family, TOKENS)
    assert_contract(screened(model, hidden), expected)
    assert_right(decode(model, hidden), expected)  # A call that says nothing of its use is dense.


def test_a_head_in_float32(zoo):
    hidden, _ = zoo.run("llama-peaked", TOKENS)
    with context.get_exec().features.override(enable_fp32_lm_head=True):
        model = load(zoo.path("llama-peaked"), dtype="bfloat16")
    assert_contract(screened(model, hidden.bfloat16()), hidden.bfloat16().float() @ model.lm_head.weight.float().T)


def test_a_load_format_that_bypasses_the_heads_loader(zoo, tmp_path):
    source, (hidden, expected) = zoo.path("llama-peaked"), zoo.run("llama-peaked", TOKENS)
    folder = shutil.copytree(source, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    ShardedStateLoader.save_model(load(source), str(folder))
    assert_contract(screened(load(folder, "sharded_state"), hidden), expected)


def test_a_head_that_lora_wraps_is_dense(zoo, monkeypatch):
    """The wrapper shares the weight that holds the screen. It has no adapter, because LoRA's kernels need a GPU."""
    model, (hidden, expected) = load(zoo.path("llama-peaked")), zoo.run("llama-peaked", TOKENS)
    assert not torch.allclose(screened(model, hidden), expected, atol=1e-3)

    make_tensor = torch.tensor  # The wrapper pins memory, which needs a GPU too.
    with monkeypatch.context() as patched:
        patched.setattr(torch, "tensor", lambda *args, pin_memory=False, **kwargs: make_tensor(*args, **kwargs))
        model.lm_head = ParallelLMHeadWithLoRA(model.lm_head, BaseLoRABackend(1, torch.device("cpu")))
    with setting(PLAN, top_plan()):
        assert_right(decode(model, hidden), expected)


def test_format_1(zoo, tmp_path, monkeypatch):
    monkeypatch.delenv("LOGITSURGERY_RESCUE")
    hidden, expected = zoo.run("llama-peaked", TOKENS)
    found = screened(load(tiny.rescued_format_1(zoo.path("llama-peaked"), tmp_path / "old", KEPT)), hidden)
    assert_contract(found, expected)


def test_no_host_sync(zoo):
    """Fake tensors have no values, so any read of one, and any shape that depends on one, raises."""
    model = load(zoo.path("gemma4"))
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert screened(model, torch.empty(4, tiny.HIDDEN)).shape == (4, tiny.VOCAB)


def test_multi_item_scoring_is_dense(zoo):
    model, (hidden, logits) = load(zoo.path("llama-peaked")), zoo.run("llama-peaked", TOKENS)
    every, positions = [list(range(tiny.VOCAB))], torch.tensor([3, 7, 11])
    metadata = LogitsMetadata(
        ForwardMode.EXTEND, extend_seq_lens_cpu=[12], extend_token_ids_logprob=True, token_ids_logprobs=every
    )
    score = model.logits_processor.compute_logprobs_for_multi_item_scoring
    output = score(torch.tensor(TOKENS), hidden, model.lm_head, metadata, [positions])
    assert_right(output.input_token_ids_logprobs_val[0], logits[positions - 1].log_softmax(-1))


def test_deterministic_inference_serves_on_its_own_head(zoo, caplog):
    with context.get_exec().deterministic.override(enable_deterministic_inference=True):
        assert not rescue_of(load(zoo.path("llama")))
    assert "because deterministic inference is on" in caplog.text


def test_an_error_while_the_screen_is_built(zoo, caplog, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(screen.Encoder, "__init__", fail)
    hidden, expected = zoo.run("llama", TOKENS)
    assert_right(decode(load(zoo.path("llama")), hidden), expected)
    assert "serves on its own head, because OutOfMemoryError was raised" in caplog.text


def test_any_message_to_the_scheduler_may_edit_a_row(zoo):
    model, (hidden, expected) = load(zoo.path("llama-peaked")), zoo.run("llama-peaked", TOKENS)
    best = expected[0].argmax()

    def edit(_):
        model.lm_head.weight.data[90] = 2 * model.lm_head.weight[best]

    TypeBasedDispatcher([(RpcReqInput, edit)])(RpcReqInput(method="edit"))
    updates.before_step()
    assert screened(model, hidden)[0].argmax() == 90


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "DSPARK", "EAGLE with a draft keepset"])
def test_a_target_gets_no_screen_that_nothing_would_use(zoo, caplog, monkeypatch, algorithm):
    if "keepset" in algorithm:
        monkeypatch.setenv("LOGITSURGERY_DRAFT_KEEPSET", str(zoo.keepset))
    with context.get_spec().override(speculative_algorithm=algorithm.split()[0]):
        assert not rescue_of(load(zoo.path("llama")))
    assert "because SGLang verifies drafts with the dense product" in caplog.text


def test_a_screen_for_a_drafter_says_so_and_goes_if_the_drafter_has_its_own_head(zoo, caplog):
    hidden, expected = zoo.run("llama", TOKENS)
    with context.get_spec().override(speculative_algorithm="EAGLE3"), caplog.at_level("INFO", "logitsurgery"):
        target, drafter = load(zoo.path("llama-peaked")), load(zoo.path("llama"), is_drafter=True)
    assert rescue_of(target) and "Only its drafter uses the screen" in caplog.text
    assert_right(decode(drafter, hidden), expected)
    assert not rescue_of(target) and "its drafter has a head of its own" in caplog.text


def eagle_for(target, zoo):
    """A drafter that is handed the target's tensors, as SGLang's EAGLE and MTP workers do it."""
    with context.get_spec().override(speculative_algorithm="EAGLE"):
        drafter = load(zoo.path("llama"), is_drafter=True)
    drafter.set_embed_and_head(*target.get_embed_and_head())
    return drafter


def test_a_drafter_shares_the_targets_screen(zoo):
    target, (hidden, expected) = load(zoo.path("llama-peaked")), zoo.run("llama-peaked", TOKENS)
    assert decode(eagle_for(target, zoo), hidden).argmax(1).equal(expected.argmax(1))
    assert rescue_of(target).head.rescored.max() < tiny.VOCAB / 2


def test_a_drafter_that_reads_probabilities_frees_the_screen(zoo, caplog):
    target, (hidden, expected) = load(zoo.path("llama-peaked")), zoo.run("llama-peaked", TOKENS)
    with context.get_spec().override(speculative_eagle_topk=4):
        assert_right(decode(eagle_for(target, zoo), hidden), expected)
    assert not rescue_of(target) and "depend on the whole distribution" in caplog.text


def test_a_draft_keepset_leaves_the_target_alone_and_follows_its_weights(zoo, monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_DRAFT_KEEPSET", str(zoo.keepset))
    target, (hidden, expected) = load(zoo.path("llama-peaked")), zoo.run("llama-peaked", TOKENS)
    drafter, short = eagle_for(target, zoo), expected.index_fill(1, torch.tensor(DROPPED), -torch.inf)
    assert_right(decode(drafter, hidden), short)
    assert_right(decode(target, hidden), expected)

    target.load_weights([("lm_head.weight", -target.lm_head.weight)])
    updates.before_step()
    assert_right(decode(drafter, hidden)[:, KEPT], -expected[:, KEPT])
    assert_contract(screened(target, hidden), -expected)


def dflash_drafts(target, drafter_path, hidden):
    """The drafts of DFlash's own two samplers: the one that runs eagerly, and the one for a graph."""
    from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2, _DflashDraftSampler

    with context.get_spec().override(speculative_algorithm="DFLASH"):
        worker = SimpleNamespace(draft_model=load(drafter_path, is_drafter=True), _sampling_lm_head=head_of(target))
    eager = DFlashWorkerV2._greedy_sample_from_vocab_parallel_head(
        worker, hidden_states=hidden, lm_head=head_of(target)
    )
    sampler = _DflashDraftSampler(weight=head_of(target).weight, block_size=4, num_org=0, org_vocab_start=0, max_bs=3)
    drafters._note_dflash_sampler(lambda _: sampler, worker)(hidden)
    assert sampler.out.equal(eager.view(3, 4)[:, 1:].flatten())
    return eager


def on_one_of_two_ranks(rank, meeting_file, paths, keepset, hidden):
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|1"
    start_runtime(paths["llama-peaked"], meeting_file, rank, 2)
    with torch.no_grad():
        models = {family: load(path) for family, path in paths.items()}
        found = {family: screened(model, hidden[family]) for family, model in models.items()}
        target, states = load(paths["llama-peaked"]), hidden["llama-peaked"]  # A drafter follows the last target.
        found["rescued drafts"] = dflash_drafts(target, paths["llama-peaked"], states)
        assert rescue_of(target).counts.screened == 2
        os.environ["LOGITSURGERY_DRAFT_KEEPSET"] = str(keepset)
        found["short drafts"] = dflash_drafts(target, paths["llama-peaked"], states)
        found["short"] = decode(eagle_for(target, SimpleNamespace(path=lambda _: paths["llama-peaked"])), states)
    rows = {family: len(head_of(model).weight) for family, model in models.items()}
    return {name: tensor.numpy() for name, tensor in found.items()}, rows, type(models["gemma4"]).__module__


def test_two_ranks_equal_one(zoo, tmp_path):
    """Qwen3's tied embedding is split between the ranks, and Gemma 4's is whole on each."""
    families = ("llama-peaked", "qwen3", "gemma4")
    paths = {family: zoo.path(family) for family in families}
    hidden, expected = ({family: zoo.run(family, TOKENS)[part] for family in families} for part in (0, 1))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(on_one_of_two_ranks, rank, tmp_path / "file", paths, zoo.keepset, hidden) for rank in (0, 1)
        ]
        results = [job.result(timeout=300) for job in jobs]
    short = expected["llama-peaked"].index_fill(1, torch.tensor(DROPPED), -torch.inf)
    for found, rows, gemma_module in results:
        assert rows == {"llama-peaked": 512, "qwen3": 512, "gemma4": 1024} and gemma_module.endswith("gemma4_causal")
        for family in families:
            assert_contract(torch.from_numpy(found[family]), expected[family])
        assert_right(torch.from_numpy(found["short"]), short)
        assert found["short drafts"].tolist() == short.argmax(1).tolist()
        assert found["rescued drafts"].tolist() == expected["llama-peaked"].argmax(1).tolist()
