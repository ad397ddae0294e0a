"""`--quantize`, `--calibration`, and heads that come already quantized."""

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams

import logitsurgery
from logitsurgery.surgery.checkpoint import tensors as tensor_files
from logitsurgery.surgery.checkpoint.schemes import choose_scheme
from tests import tiny
from tests.checks import (
    check_checkpoint,
    copy_of,
    edit_json,
    edit_tensors,
    logits_of,
    read,
    same_bytes,
    stock,
    tensors_of,
)

KEPT = tiny.keep_ids(512)
SCHEMES = {
    "w8a8": {"quantize": "w8a8"},
    "w8a16": {"quantize": "w8a16"},
    "w4a16": {"quantize": "w4a16"},
    "w4a16-asymmetric": {"quantize": "w4a16", "symmetric": False, "group_size": 32},
    "fp8": {"quantize": "fp8"},
    "nvfp4": {"quantize": "nvfp4"},
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that a tiny head is handled in several blocks, as a real one is."""
    monkeypatch.setattr(tensor_files, "CHUNK_BYTES", 1 << 16)


def decompressed(folder):
    """The head by compressed-tensors alone, and the size of one step for each value."""
    scheme = QuantizationConfig.model_validate(read(folder / "config.json")["quantization_config"]).config_groups[
        "lm_head"
    ]
    state = {name.removeprefix("lm_head."): t for name, t in tensors_of(folder).items() if name.startswith("lm_head.")}
    weight = BaseCompressor.get_value_from_registry(scheme.format).decompress(state, scheme)["weight"].float()
    step = state["weight_scale"].float() / state.get("weight_global_scale", 1)
    step = step.repeat_interleave(weight.shape[1] // step.shape[1], 1)
    if scheme.weights.type == "float":  # a step grows with the value
        step = 2 * step if scheme.weights.num_bits == 4 else torch.maximum(weight.abs() / 8, step / 512)
    return weight, step


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize(("family", "dtype"), [("phi", torch.float32), ("qwen3", torch.bfloat16)])
def test_every_scheme_decompresses_and_runs(saved, keepset, tmp_path, name, family, dtype):
    source, output = saved(family, dtype=dtype), tmp_path / "out"
    logitsurgery.prune(source, keepset=keepset, output=output, **SCHEMES[name])
    check_checkpoint(source, output, KEPT)
    original, (weight, step) = stock(source), decompressed(output)
    assert ((weight - original.lm_head.weight[KEPT].float()).abs() <= step).all()
    torch.testing.assert_close(logitsurgery.head_rows(output, KEPT[::-1]), weight.flip(0), rtol=1e-2, atol=1e-6)

    expected, logits = logits_of(original)[:, KEPT], logits_of(logitsurgery.load_model(output))
    assert (logits[:, KEPT] - expected).norm() < (0.15 if "4" in name else 0.06) * expected.norm()
    assert logits.isneginf().sum(1).eq(tiny.VOCAB - len(KEPT)).all()


@pytest.mark.parametrize("name", SCHEMES)
def test_a_quantized_head_is_sliced_without_loss(saved, keepset, tmp_path, name):
    logitsurgery.prune(saved(), keep_all=True, output=tmp_path / "all", **SCHEMES[name])
    logitsurgery.prune(tmp_path / "all", keepset=keepset, output=tmp_path / "some")
    assert decompressed(tmp_path / "some")[0].equal(decompressed(tmp_path / "all")[0][KEPT])
    whole, some = (logits_of(logitsurgery.load_model(tmp_path / one))[:, KEPT] for one in ("all", "some"))
    torch.testing.assert_close(some, whole)


def test_requantizing(saved, keepset, tmp_path):
    logitsurgery.prune(saved(), keep_all=True, output=tmp_path / "int8", quantize="w8a8")
    logitsurgery.prune(tmp_path / "int8", keepset=keepset, output=tmp_path / "int4", quantize="w4a16")
    weight, step = decompressed(tmp_path / "int4")
    assert ((weight - decompressed(tmp_path / "int8")[0][KEPT]).abs() <= step).all()
    assert list(read(tmp_path / "int4/config.json")["quantization_config"]["config_groups"]) == ["lm_head"]
    assert logits_of(logitsurgery.load_model(tmp_path / "int4"))[:, KEPT].isfinite().all()


def test_keep_all_needs_no_patch_and_a_pruned_head_fails_without_it(saved, keepset, tmp_path):
    logitsurgery.prune(saved("qwen3"), keep_all=True, output=tmp_path / "all", quantize="w8a16")
    torch.testing.assert_close(logits_of(stock(tmp_path / "all")), logits_of(stock(saved("qwen3"))), rtol=0, atol=0.05)
    for name in ("w8a8", "w4a16"):
        logitsurgery.prune(saved("qwen3"), keepset=keepset, output=tmp_path / name, quantize=name)
        with pytest.raises(OSError, match="needs-logitsurgery"):
            stock(tmp_path / name)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "w4a16")
    assert logits_of(logitsurgery.load_model(tmp_path / "w4a16", config=config)).shape[1] == tiny.VOCAB


@pytest.mark.parametrize("ignore", ["lm_head", "re:.*(lm_head|o_proj)$"])
def test_beside_a_compressed_tensors_body_in_another_format(saved, keepset, tmp_path, ignore):
    model, source = stock(saved()), copy_of(saved(), tmp_path / "source")
    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=[ignore]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.data.unflatten(1, (-1, 128))
            module.weight_scale.data = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)[0]
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(source)
    compressor.update_config(source)
    edit_json(source / "config.json", lambda config: config["quantization_config"].update(ignore=[ignore]))
    expected = logits_of(stock(source))[:, KEPT]

    for name, options, tolerance in (("pruned", {}, 1e-5), ("int8", {"quantize": "w8a8"}, 0.1)):
        logitsurgery.prune(source, keepset=keepset, output=tmp_path / name, **options)
        check_checkpoint(source, tmp_path / name, KEPT)
        found = logits_of(logitsurgery.load_model(tmp_path / name))[:, KEPT]
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    settings = read(tmp_path / "int8/config.json")["quantization_config"]
    assert settings["format"] == "mixed-precision"
    assert [group["format"] for group in settings["config_groups"].values()] == ["int-quantized", "pack-quantized"]


def with_modelopt_head(saved, folder, head):
    source = copy_of(saved(), folder)
    edit_tensors(source, lambda tensors: tensors.update({f"lm_head.{name}": tensor for name, tensor in head.items()}))
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "MIXED_PRECISION"}}')
    return source


def test_modelopt_nvfp4_head(saved, keepset, tmp_path):
    torch.manual_seed(0)
    codes, scales = torch.randint(16, (tiny.VOCAB, 128)), torch.rand(tiny.VOCAB, 8).add(1).to(torch.float8_e4m3fn)
    head = {
        "weight": (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8),
        "weight_scale": scales,
        "weight_scale_2": torch.tensor(0.25),
        "input_scale": torch.tensor(2.0),
    }
    source = with_modelopt_head(saved, tmp_path / "source", head)
    logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out")
    stored = check_checkpoint(source, tmp_path / "out", KEPT)
    assert all(same_bytes(stored[name], tensor[KEPT] if tensor.ndim else tensor) for name, tensor in head.items())
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    expected = e2m1[codes] * scales.float().repeat_interleave(16, 1) * 0.25
    assert logitsurgery.head_rows(tmp_path / "out", KEPT).equal(expected[KEPT])


def test_modelopt_fp8_head_and_block_scales(saved, keepset, tmp_path):
    weight = torch.randn(tiny.VOCAB, 128).to(torch.float8_e4m3fn)
    source = with_modelopt_head(saved, tmp_path / "tensor", {"weight": weight, "weight_scale": torch.tensor(0.5)})
    logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out")
    assert logitsurgery.head_rows(tmp_path / "out", KEPT).equal(weight.float()[KEPT] * 0.5)
    source = with_modelopt_head(saved, tmp_path / "block", {"weight": weight, "weight_scale": torch.ones(8, 1)})
    with pytest.raises(logitsurgery.SurgeryError, match="block scales"):
        logitsurgery.prune(source, keepset=keepset, output=tmp_path / "refused")


@pytest.mark.parametrize("name", ["w4a16", "w4a16-asymmetric", "nvfp4", "w8a16"])
def test_calibration_beats_round_to_nearest_on_unseen_text(trained, texts, keepset, tmp_path, name):
    ids = torch.tensor([tiny.tokenizer().encode("".join(tiny.sentences(15, 77)))[:400]])
    expected = logits_of(stock(trained), ids)[:, KEPT].double().log_softmax(1)
    kl = []
    for folder, extra in (("nearest", {}), ("calibrated", {"calibration": texts.seen, "calibration_tokens": 2000})):
        result = logitsurgery.prune(trained, keepset=keepset, output=tmp_path / folder, **SCHEMES[name], **extra)
        found = logits_of(logitsurgery.load_model(result.output), ids)[:, KEPT].double().log_softmax(1)
        kl.append(torch.nn.functional.kl_div(found, expected, log_target=True, reduction="batchmean"))
    assert result.calibration_tokens == 2000 and kl[1] < 0.6 * kl[0]


@pytest.mark.parametrize(("hidden", "group"), [(2560, 128), (576, 64), (2880, 64), (96, 32)])
def test_default_group_size_divides_the_hidden_size(hidden, group):
    assert choose_scheme("w4a16", hidden).group_size == group


def test_zero_points_need_a_multiple_of_eight_rows(saved, tmp_path):
    odd = tiny.write_keepset(tmp_path / "odd.json", tiny.keep_ids(501))
    with pytest.raises(logitsurgery.SurgeryError, match="multiple of 8"):
        logitsurgery.prune(saved(), keepset=odd, output=tmp_path / "out", quantize="w4a16", symmetric=False)
