"""Models, folders and outputs that are not what they seem."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import save_file

import logitsurgery
from logitsurgery import SurgeryError
from tests import tiny
from tests.checks import copy_of, edit_json, edit_tensors, run_printed

KEPT = tiny.keep_ids(512)
OWN_CLASS = """import torch, transformers
class Doubled(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)
"""


def test_a_copy_of_the_weights_is_left_behind_whatever_its_name(saved, keepset, tmp_path):
    source = copy_of(saved(), tmp_path / "source")
    for name in ("model.fp16.safetensors", "backup.safetensors"):
        (source / name).write_bytes((source / "model.safetensors").read_bytes())
    save_file({"adapter.weight": torch.ones(2)}, source / "extra.safetensors")
    result = logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out")
    assert {file.name for file in (tmp_path / "out").glob("*.safetensors")} == {
        "model.safetensors",
        "extra.safetensors",
    }
    assert any("backup.safetensors, model.fp16.safetensors" in line for line in result.warnings)


def test_a_class_that_stands_in_is_named(cli, saved, keepset, texts, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    source = copy_of(saved(), tmp_path / "source")
    (source / "own.py").write_text(OWN_CLASS)
    edit_json(source / "config.json", lambda config: config.update(auto_map={"AutoModelForCausalLM": "own.Doubled"}))
    assert "--trust-remote-code" in cli("prune", source, "--keepset", keepset, "-o", "out").stderr
    stood_in = cli("verify", "out", "--prompts", 0, "--json", code=1)
    assert any("--trust-remote-code" in line for line in stood_in["warnings"])

    output = cli("prune", source, "--keepset", keepset, "-o", "trusted", "--trust-remote-code").stdout
    own = run_printed(cli, f"{output.partition('Next: ')[2]} --prompts 0", code=1)
    assert not any("--trust-remote-code" in line for line in own["warnings"])
    assert own["reference_perplexity"] > 2 * stood_in["reference_perplexity"]


def test_a_nested_language_model_is_refused_with_the_true_cause(keepset, tmp_path):
    import transformers

    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    thinker = {
        "text_config": {**tiny.FAMILIES["mistral"][1], "rope_parameters": rope},
        "vision_config": {"depth": 1, "hidden_size": 32, "num_heads": 2, "fullatt_block_indexes": [0]},
        "audio_config": {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "d_model": 32},
    }
    config = transformers.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    transformers.Qwen2_5OmniForConditionalGeneration(config).save_pretrained(tmp_path / "omni")
    with pytest.raises(SurgeryError, match="its part `thinker`"):
        logitsurgery.prune(tmp_path / "omni", keepset=keepset)


def test_a_peft_adapter_is_called_one(cli, tmp_path):
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/adapter_config.json").write_text('{"peft_type": "LORA"}')
    for command in ("inspect", "compare", "prune", "verify"):
        assert "PEFT adapter" in cli(command, "tuned", code=2).stderr


def test_the_hubs_own_cause_is_shown_and_the_cache_is_used(saved, tmp_path, monkeypatch):
    def gated(*_, **__):
        response = httpx.Response(401, request=httpx.Request("GET", "https://hub.invalid"))
        raise GatedRepoError("401 Client Error.\n\nAccess to this model is restricted.", response=response)

    monkeypatch.setattr("huggingface_hub.model_info", gated)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(SurgeryError, match="Access to this model is restricted"):
        logitsurgery.inspect("someone/tiny")
    copy_of(saved(), tmp_path / "models--someone--tiny/snapshots/0123")
    (tmp_path / "models--someone--tiny/refs").mkdir()
    (tmp_path / "models--someone--tiny/refs/main").write_text("0123")
    assert logitsurgery.inspect("someone/tiny").rows == tiny.VOCAB


def test_a_marker_with_no_source_asks_for_a_reference(cli, saved, keepset, tmp_path):
    cli("prune", saved(), "--keepset", keepset, "-o", "out")
    assert "rows of " + str(saved()) in cli("inspect", "out").stdout
    edit_json(tmp_path / "out/config.json", lambda config: config["logitsurgery"].update(source=None))
    assert "--reference" in cli("verify", "out", code=2).stderr
    assert "None" not in cli("inspect", "out").stdout
    cli("prune", "out", "--keepset", keepset, "-o", "again")
    assert not cli("verify", "again", "--reference", saved(), "--prompts", 0, "--json", code=1)["problems"]


def test_a_row_that_is_not_finite_is_named(cli, saved, keepset, tmp_path):
    dropped = max(set(range(tiny.TOKENS)) - set(KEPT))
    source = copy_of(saved(), tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors["lm_head.weight"][dropped, 3].fill_(torch.inf))
    for command in (("prune", source, "--rescue"), ("compare", source)):
        assert f"row of token {dropped} holds NaN or infinity" in cli(*command, code=2).stderr
    edit_tensors(source, lambda tensors: tensors["lm_head.weight"][KEPT[400], 3].fill_(torch.nan))
    assert f"row of token {KEPT[400]} holds" in cli("prune", source, "--keepset", keepset, code=2).stderr
    assert not (tmp_path / "source-pruned").exists()


def test_a_stream_reports_the_same_bytes_as_a_file(saved, texts, tmp_path):
    options = {"corpus": texts.unseen, "max_tokens": 20, "prompts": 0}
    as_file = logitsurgery.record(saved(), output=tmp_path / "file", **options)
    with (tmp_path / "stream").open("wb") as stream:
        streamed = logitsurgery.record(saved(), output=f"/dev/fd/{stream.fileno()}", **options)
    positions = as_file.positions + as_file.built_in_positions
    assert streamed.bytes_per_position == as_file.bytes_per_position == os.path.getsize(tmp_path / "file") / positions


# One short prompt stands for the built-in ones, which would take minutes at this size.
_PEAK_GROWTH = """
import re, sys, pathlib, logitsurgery
from logitsurgery.surgery.verify import texts
texts.BUILT_IN_FOLDER = pathlib.Path(sys.argv[1])
def peak_after(model):
    assert logitsurgery.verify(model, rescue=True, prompts=0).positions > 300
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
small = peak_after(sys.argv[2])
print(peak_after(sys.argv[3]) - small)
"""


@pytest.mark.extended
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_verify_of_a_rescued_head_of_a_million_rows_needs_little_memory(saved, tmp_path):
    tiny.write_jsonl(tmp_path / "names.jsonl", [{"text": " ".join(tiny.sentences(20))}])
    large = tiny.save(tmp_path / "large", "llama_tied", vocab_size=1_000_000, hidden_size=32)
    command = [sys.executable, "-c", _PEAK_GROWTH, tmp_path, saved(), large]
    output = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1], check=False)
    assert output.returncode == 0, output.stderr
    assert int(output.stdout) < 1.2e9  # The logits of all 300 positions would take that alone.


READS_ROWS = """import transformers
class ReadsRows(transformers.LlamaForCausalLM):
    def forward(self, input_ids, **options):
        states = self.model(input_ids, **options)[0]
        return states @ getattr(self.get_output_embeddings(), "weight")[input_ids[0]].T
"""


def test_a_class_that_reads_head_rows_is_found_by_running_it(saved, keepset, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = copy_of(saved(), tmp_path / "model")
    (model / "reads.py").write_text(READS_ROWS)
    names = {"architectures": ["ReadsRows"], "auto_map": {"AutoModelForCausalLM": "reads.ReadsRows"}}
    edit_json(model / "config.json", lambda config: config.update(names))
    with pytest.raises(SurgeryError, match="by token id"):
        logitsurgery.prune(model, keepset=keepset, output=tmp_path / "out", trust_remote_code=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("has_centroids", [True, False])
def test_gemma_4s_assistant_is_refused_only_with_centroids(keepset, tmp_path, has_centroids):
    """Its forward pass needs the target's states, so here the source of `forward` must tell."""
    text = {
        "vocab_size": tiny.VOCAB, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32,
        "num_attention_heads": 2, "num_key_value_heads": 2, "model_type": "gemma4_text", "global_head_dim": 32,
        "layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 2,
    }  # fmt: skip
    settings = {"backbone_hidden_size": 64, "num_centroids": 8, "centroid_intermediate_top_k": 2}
    config = transformers.Gemma4AssistantConfig(text_config=text, use_ordered_embeddings=has_centroids, **settings)
    transformers.Gemma4AssistantForCausalLM(config).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    if has_centroids:
        with pytest.raises(SurgeryError, match="by token id"):
            logitsurgery.prune(tmp_path / "model", keepset=keepset)
    else:
        assert logitsurgery.prune(tmp_path / "model", keepset=keepset).kept == 512
