"""SGLang's real loader, ParallelLMHead and LogitsProcessor in this process, on the source model's hidden states."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from sglang.srt import runtime_context as context
from sglang.srt.beam_search.trie_config import TRIE_OUTPUT_HEAD_CONFIG_KEY
from sglang.srt.layers.logits_processor import LogitsMetadata, LogitsProcessor
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.speculative.spec_utils import load_token_map
from torch._subclasses import FakeTensorMode

import logitsurgery
from logitsurgery import SurgeryError
from logitsurgery.runtime_patch import sglang_adapter
from tests import tiny
from tests.sglang_engine.conftest import DROPPED, KEPT, SCHEMES, assert_right
from tests.sglang_engine.loader import decode, load, rescue_of

TOKENS = list(range(300, 312))
DENSE = ["pruned", "finite"]
every_head = pytest.mark.parametrize("head", DENSE)


pytestmark = pytest.mark.usefixtures("runtime")


def edited(path, folder, **changes):
    shutil.copytree(path, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    return folder


@every_head
@pytest.mark.parametrize("family", ["llama", "qwen3", "granite", "gemma4"])  # granite scales, gemma4 caps
def test_next_token_logits(zoo, family, head):
    model = load(zoo.path(family, head))
    hidden, expected = zoo.run(family, TOKENS, head)
    assert type(model).__name__ == tiny.FAMILIES[family][0] and type(model).__module__.startswith("sglang.")
    assert model.lm_head.weight.shape == (512, tiny.HIDDEN)
    assert_right(decode(model, hidden), expected)


def test_multimodal_wrapper(zoo):
    hidden, expected = zoo.run("gemma4_multimodal", TOKENS, "pruned")
    assert_right(decode(load(zoo.path("gemma4_multimodal", "pruned")), hidden), expected)


@every_head
def test_bfloat16(zoo, head):
    hidden, expected = zoo.run("llama", TOKENS, head)
    logits = decode(load(zoo.path("llama", head), dtype="bfloat16"), hidden.bfloat16())
    torch.testing.assert_close(logits, expected, atol=0.05, rtol=0)


@every_head
@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_shared_buffer(zoo, family, head):
    model = load(zoo.path(family, head))
    hidden, expected = zoo.run(family, TOKENS, head)
    buffer = torch.full_like(expected, torch.nan)  # whatever a sampler left in it
    logits = decode(model, hidden, next_token_logits_buffer=buffer)
    assert_right(logits, expected)
    assert logits is buffer

    before = buffer.clone()
    assert_right(decode(model, hidden[:3], next_token_logits_buffer=buffer), expected[:3])
    metadata = LogitsMetadata(ForwardMode.DECODE, next_token_logits_buffer=buffer)
    model.logits_processor._get_logits(-hidden, model.lm_head, metadata, use_logits_buffer=False)
    assert torch.equal(buffer, before)


def test_shared_buffer_when_the_padded_head_is_as_wide_as_the_vocabulary(zoo, tmp_path):
    keepset = tiny.write_keepset(tmp_path / "keepset.json", [*range(400), *range(410, tiny.VOCAB)])
    logitsurgery.prune(zoo.path("llama"), keepset=keepset, output=tmp_path / "model")
    hidden, expected = zoo.run("llama", TOKENS)
    expected[:, 400:410] = -torch.inf
    logits = decode(load(tmp_path / "model"), hidden, next_token_logits_buffer=torch.empty_like(expected))
    assert_right(logits, expected)


def test_no_host_sync(zoo):
    """Fake tensors have no values, so any read of one, and any shape that depends on one, raises."""
    model = load(zoo.path("gemma4", "pruned"))
    with FakeTensorMode(allow_non_fake_inputs=True):
        logits = decode(model, torch.empty(4, tiny.HIDDEN), next_token_logits_buffer=torch.empty(4, tiny.VOCAB))
    assert logits.shape == (4, tiny.VOCAB)


@every_head
@pytest.mark.parametrize(
    ("method", "offset"), [("compute_logprobs_for_multi_item_scoring", -1), ("compute_logprobs_at_positions", 0)]
)
def test_multi_item_scoring(zoo, head, method, offset):
    model = load(zoo.path("gemma4", head))
    hidden, logits = zoo.run("gemma4", TOKENS, head)
    positions = torch.tensor([3, 7, 11])
    metadata = LogitsMetadata(
        ForwardMode.EXTEND,
        extend_seq_lens_cpu=[len(TOKENS)],
        extend_token_ids_logprob=True,
        token_ids_logprobs=[list(range(tiny.VOCAB))],
    )
    output = getattr(model.logits_processor, method)(torch.tensor(TOKENS), hidden, model.lm_head, metadata, [positions])
    assert_right(output.input_token_ids_logprobs_val[0], logits[positions + offset].log_softmax(-1))


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE"])
def test_verify_logits(zoo, algorithm):
    hidden, expected = zoo.run("llama", TOKENS, "pruned")
    with context.get_spec().override(speculative_algorithm=algorithm):
        assert_right(decode(load(zoo.path("llama", "pruned")), hidden, ForwardMode.TARGET_VERIFY), expected)


def test_a_quantized_head_loads(zoo):
    """SGLang's only CPU kernel for it needs AMX, so the product is not run."""
    head = load(zoo.path("llama", "w8a8"), dtype="bfloat16").lm_head
    assert (head.weight.dtype, type(head.scheme).__name__) == (torch.int8, "CompressedTensorsW8A8Int8")
    rows = load_file(zoo.path("llama") / "model.safetensors")["lm_head.weight"][KEPT]
    torch.testing.assert_close((head.weight * head.weight_scale)[: len(KEPT)], rows, atol=0.003, rtol=0)
    assert head.scatter.keep_ids.tolist() == KEPT


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_reaches_the_head(zoo, scheme, monkeypatch):
    """With the GPU check passed over and the repacking for GPU kernels left out, the stored tensors arrive whole."""
    module = "sglang.srt.layers.quantization.compressed_tensors.compressed_tensors"
    monkeypatch.setattr(f"{module}._is_cpu", False)
    monkeypatch.setattr(f"{module}.CompressedTensorsConfig._check_scheme_supported", lambda *_, **__: True)
    monkeypatch.setattr("sglang.srt.model_loader.loader.DefaultModelLoader.postprocess_weights", lambda *_: None)
    path = zoo.path("qwen3", scheme)
    head = load(path, dtype="bfloat16").lm_head
    stored = {name: tensor for shard in path.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    for name, parameter in head.named_parameters():
        tensor = stored.pop(f"lm_head.{name}").to(parameter.dtype)
        assert torch.equal(parameter.data[: len(tensor)].float(), tensor.float()), name
    assert not [name for name in stored if name.startswith("lm_head.")]


def test_the_marlin_repack_of_an_nvfp4_head(zoo, monkeypatch):
    """Its Python runs. Only the two calls that need a GPU are replaced."""
    module = "sglang.srt.layers.quantization.compressed_tensors.compressed_tensors"
    monkeypatch.setattr(f"{module}._is_cpu", False)
    monkeypatch.setattr(f"{module}.CompressedTensorsConfig._check_scheme_supported", lambda *_, **__: True)
    marlin, repacked = "sglang.srt.layers.quantization.marlin_utils_fp4", []
    monkeypatch.setattr(f"{marlin}.marlin_make_workspace", lambda *_: None)
    repack = lambda b_q_weight, **sizes: repacked.append(sizes["size_n"]) or b_q_weight  # noqa: E731
    monkeypatch.setattr(f"{marlin}.gptq_marlin_repack", repack, raising=False)
    load(zoo.path("qwen3", "nvfp4"), dtype="bfloat16")
    assert repacked == [512]


def test_an_ordinary_model_beside_a_pruned_one(zoo):
    sglang_adapter.register()  # again
    pruned = load(zoo.path("llama", "pruned"))
    with context.get_spec().override(speculative_algorithm="EAGLE"):
        ordinary, gemma = load(zoo.path("llama")), load(zoo.path("gemma3"))
    for model, family, head in ((ordinary, "llama", None), (pruned, "llama", "pruned"), (gemma, "gemma3", None)):
        hidden, expected = zoo.run(family, TOKENS, head)
        assert_right(decode(model, hidden), expected)


def test_pck04_checkpoint(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("PCK04_KEEPSET", str(zoo.keepset))
    hidden, expected = zoo.run("llama", TOKENS, "pruned")
    model = load(edited(zoo.path("llama", "pruned"), tmp_path, logitsurgery=None))
    assert_right(decode(model, hidden), expected)


def test_dummy_weights(zoo):
    logits = decode(load(zoo.path("llama", "pruned"), "dummy"), torch.ones(1, tiny.HIDDEN))
    assert logits[0].isinf().nonzero()[:, 0].tolist() == DROPPED


def test_exported_token_map(zoo, tmp_path):
    logitsurgery.export(zoo.keepset, format="sglang", output=tmp_path / "map.pt")
    token_map = load_token_map(str(tmp_path / "map.pt"))
    assert (token_map.dtype, token_map.tolist()) == (torch.int64, KEPT)


SETTINGS = {
    **{
        name: (context.get_spec, {"speculative_algorithm": name}, f"{name}.*LOGITSURGERY_DRAFT_KEEPSET")
        for name in ("EAGLE", "EAGLE3", "FROZEN_KV_MTP", "DFLASH", "DSPARK")
    },
    "lora": (context.get_lora, {"enable_lora": True}, "--lora-target-modules"),
    "lora_all": (context.get_lora, {"enable_lora": True, "lora_target_modules": {"all"}}, "LoRA"),
    "lora_head": (context.get_lora, {"enable_lora": True, "lora_target_modules": {"o_proj", "lm_head"}}, "LoRA"),
    "dp_head": (context.get_parallel, {"enable_dp_lm_head": True}, "data-parallel attention"),
    "vocab_parallel": (context.get_parallel, {"lm_head_vp_size": 2}, "--lm-head-vp-size"),
    "overlap": (context.get_model, {"is_startup_weight_load_overlap": True}, "--startup-weight-load-mode serial"),
    "megakernel": (lambda: context.get_exec().kernel, {"enable_nvidia_megakernel": True}, "fused model kernel"),
    "diffusion": (lambda: context.get_exec().dllm, {"dllm_algorithm": "LowConfidence"}, "--dllm-algorithm"),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_refused_setting(zoo, name):
    settings, values, message = SETTINGS[name]
    with settings().override(**values), pytest.raises(SurgeryError, match=message):
        load(zoo.path("llama", "pruned"))


def test_sharded_verify_is_refused(zoo, monkeypatch):
    monkeypatch.setenv("SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION", "1")
    with pytest.raises(SurgeryError, match="sharded verify"):
        load(zoo.path("llama", "pruned"))


def test_a_beam_trie_is_refused(zoo, tmp_path):
    with pytest.raises(SurgeryError, match="beam trie"):
        load(edited(zoo.path("llama", "pruned"), tmp_path, **{TRIE_OUTPUT_HEAD_CONFIG_KEY: True}))


@pytest.mark.parametrize("load_format", ["layered", "runai_streamer"])
def test_refused_loader(zoo, load_format):
    with pytest.raises(SurgeryError, match="Use the default load format"):
        load(zoo.path("llama", "pruned"), load_format)


def test_lora_on_the_body_is_not_refused(zoo):
    with context.get_lora().override(enable_lora=True, lora_target_modules={"qkv_proj", "o_proj"}):
        load(zoo.path("llama", "pruned"))


@every_head
def test_fp32_head(zoo, head):
    hidden, expected = zoo.run("llama", TOKENS, head)
    with context.get_exec().features.override(enable_fp32_lm_head=True):
        logits = decode(load(zoo.path("llama", head), dtype="bfloat16"), hidden.bfloat16())
        torch.testing.assert_close(logits, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("gemma3", "did not load the stored head"),
        ("gpt2", "builds no separate head"),
        ("phi", "leaves out a head's bias"),
    ],
)
def test_refused_family(zoo, family, message):
    with pytest.raises(SurgeryError, match=f"{message}.*vLLM or transformers"):
        load(zoo.path(family, "pruned"))


def test_stock_sglang_leaves_out_the_bias(zoo):
    """The reason for refusing Phi. When this fails, that refusal can go."""
    model = load(zoo.path("phi"))
    hidden, expected = zoo.run("phi", TOKENS)
    assert_right(decode(model, hidden) + model.lm_head.bias, expected)


def test_a_tie_forced_back_on_is_refused(zoo):
    with pytest.raises(SurgeryError, match="builds no separate head"):
        load(zoo.path("llama_tied", "pruned"), model_override_args='{"tie_word_embeddings": true}')


def test_scoring_with_another_module_is_refused(zoo):
    model = load(zoo.path("llama", "pruned"))
    with pytest.raises(SurgeryError, match="not with its stored head"):
        model.logits_processor(None, torch.ones(1, 128), model.model.embed_tokens, LogitsMetadata(ForwardMode.DECODE))


def test_a_padded_vocabulary_is_refused(zoo, monkeypatch):
    class Padded(LogitsProcessor):
        def __init__(self, config):
            super().__init__(config)
            self.valid_vocab_size = tiny.TOKENS

    monkeypatch.setattr("sglang.srt.models.llama.LogitsProcessor", Padded)
    with pytest.raises(SurgeryError, match="pads its vocabulary"):
        load(zoo.path("llama", "pruned"))


def test_a_processor_with_arithmetic_of_its_own(zoo, monkeypatch):
    class Halved(LogitsProcessor):
        def _compute_lm_head(self, *args, **kwargs):
            return super()._compute_lm_head(*args, **kwargs) / 2

    monkeypatch.setattr("sglang.srt.models.llama.LogitsProcessor", Halved)
    hidden, expected = zoo.run("llama", TOKENS, "pruned")
    assert_right(decode(load(zoo.path("llama", "pruned")), hidden), expected / 2)
    assert not rescue_of(load(zoo.path("llama", "rescued")))
