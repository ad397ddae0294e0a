import pytest
import transformers

import logitsurgery
from tests import tiny
from tests.checks import copy_of, stock


def test_share_of_a_dense_tied_model(saved):
    result, model = logitsurgery.inspect(saved("qwen3")), stock(saved("qwen3"))
    assert (result.rows, result.hidden_size, result.dtype, result.tied) == (tiny.VOCAB, tiny.HIDDEN, "float32", True)
    assert result.head_bytes == model.lm_head.weight.nbytes
    assert result.step_bytes == sum(parameter.nbytes for parameter in model.parameters())
    half = next(one for one in result.estimates if (one.kept, one.scheme) == (512, "dense"))
    assert half.speedup == pytest.approx(1 / (1 - result.head_share / 2))


def test_experts_lookup_tables_and_towers_are_allowed_for(saved):
    model = stock(saved("gpt_oss"))
    idle = sum(p.nbytes for name, p in model.named_parameters() if ".experts." in name) // 2
    total = sum(parameter.nbytes for parameter in model.parameters())
    assert logitsurgery.inspect(saved("gpt_oss")).step_bytes == total - idle - model.model.embed_tokens.weight.nbytes

    text = stock(saved("gemma4"))
    expected = sum(p.nbytes for p in text.parameters()) - text.model.embed_tokens_per_layer.weight.nbytes
    assert logitsurgery.inspect(saved("gemma4_multimodal")).step_bytes == pytest.approx(expected, abs=16)


def test_a_batch_reads_more_experts(saved):
    """Each sequence picks half of the experts, so three sequences leave an eighth unread."""
    experts = sum(p.nbytes for name, p in stock(saved("gpt_oss")).named_parameters() if ".experts." in name)
    one, three = (logitsurgery.inspect(saved("gpt_oss"), batch=batch).step_bytes for batch in (1, 3))
    assert three - one == experts * (1 / 2 - 1 / 8)


def test_rescue_gains_less_with_a_batch_and_with_a_gpus_launches(tmp_path):
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "vocab_size": 151936}
    transformers.Qwen3Config(**sizes, architectures=["Qwen3ForCausalLM"], dtype="bfloat16").save_pretrained(tmp_path)

    def rescue(**options):
        return next(one for one in logitsurgery.inspect(tmp_path, **options).estimates if one.scheme == "rescue")

    one, eight, many = (rescue(batch=batch) for batch in (1, 8, 512))
    assert one.speedup > eight.speedup > many.speedup == 1
    assert one.speedup > one.gpu_speedup > eight.gpu_speedup > many.gpu_speedup == 1
    # On slow memory only a GPU's second bit counts, and on very fast memory the launches leave nothing to gain.
    assert rescue(gpu_bandwidth=20).gpu_speedup == pytest.approx(one.speedup, abs=0.008)
    assert rescue(gpu_bandwidth=1e6).gpu_speedup == 1
    gpu = logitsurgery.inspect(tmp_path, gpu_bandwidth=1000).gpu
    assert gpu.head_us == pytest.approx(151936 * 2560 * 2 / 1e6 + gpu.launch_us)


def test_the_command_marks_its_estimates_and_refuses_bad_sizes(cli, saved):
    shown = cli("inspect", saved(), "--batch", 8, "--gpu-bandwidth", 900).stdout
    assert "for 8 sequences" in shown and "not a measurement: on a GPU with 900 GB/s" in shown
    for flag, value in (("--batch", 0), ("--batch", 10**400), ("--gpu-bandwidth", 3.35), ("--gpu-bandwidth", "nan")):
        assert flag in cli("inspect", saved(), flag, value, "--json", code=2)["error"]


def test_a_config_alone_gives_the_same(saved, tmp_path):
    folder = copy_of(saved(), tmp_path / "config")
    (folder / "model.safetensors").unlink()
    assert logitsurgery.inspect(folder).estimates == logitsurgery.inspect(saved()).estimates


def test_a_pruned_checkpoint_shows_what_was_done(cli, saved, keepset):
    pruned = cli("prune", saved(), "--keepset", keepset, "-o", "out", "--rescue", "--json")
    done = cli("inspect", "out", "--json")["surgery"]
    assert (done["kind"], done["kept"]) == ("rescue", 0) and "keepset is not used" in pruned["warnings"][0]
    assert done["rescue_bytes"] == pruned["rescue_bytes"] > tiny.VOCAB * tiny.HIDDEN / 4
    assert "of memory" in cli("inspect", "out").stdout


def test_a_hub_id_downloads_no_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    result = logitsurgery.inspect("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (result.head_bytes, result.step_bytes) == (49152 * 576 * 2, 134_515_008 * 2)
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("*.safetensors"))


def test_real_configs(shared):
    # Qwen-7B's class is remote code, so its config alone does not give its shapes.
    folders = [folder for folder in (shared / "configs").iterdir() if folder.name != "Qwen-7B-Chat-Int4"]
    results = {folder.name: logitsurgery.inspect(folder) for folder in folders}
    assert all(0.005 < result.head_share < 0.5 and result.rows == result.full_vocab for result in results.values())
    assert results["gemma-3-4b-it"].full_vocab == 262208
    assert results["gemma-4-E4B-it-qat-w4a16-ct"].head_bytes == 262144 * 2560 * 2
    assert results["Qwen3.5-35B-A3B"].step_bytes == pytest.approx(2 * 3e9, rel=0.15)  # "A3B": 3 billion active
