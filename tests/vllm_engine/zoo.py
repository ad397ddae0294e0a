"""The checkpoints under test, each written once."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import logitsurgery
from tests import tiny
from tests.vllm_engine.elsewhere import without_vllm

KEPT = tiny.keep_ids(504)  # no multiple of 64, so vLLM pads the head
DROPPED = sorted(set(range(tiny.VOCAB)) - set(KEPT))
KINDS = {
    "pruned": {},
    "rescued": {"rescue": True, "keepset": None},
    "finite": {"fill": "finite"},
    "w4a16-asymmetric": {"quantize": "w4a16", "group_size": 32, "symmetric": False},
    **{scheme: {"quantize": scheme} for scheme in ("w8a8", "w8a16", "w4a16", "fp8", "nvfp4")},
    "keep-all": {"quantize": "w8a8", "keep_all": True, "keepset": None},
}
_TEXT = tiny.FAMILIES["llama_tied"][1]
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_CLASS, _QWEN = tiny.FAMILIES["qwen3_5"]
_WIDE_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_UNTIED = {"tie_word_embeddings": False}
_ONLY_ATTENTION = {"layer_types": ["full_attention"] * 2, **_UNTIED}
FAMILIES = {
    **tiny.FAMILIES,
    "qwen3_untied": ("Qwen3ForCausalLM", tiny.FAMILIES["llama"][1]),
    # The CPU build's linear attention takes no heads as narrow as the tiny model's.
    "qwen3_5_wide": (_QWEN_CLASS, {**_QWEN, "text_config": _QWEN["text_config"] | _WIDE_HEADS}),
    # With no linear attention it runs in float32, where no two logits tie.
    "qwen3_5_attention": (_QWEN_CLASS, {**_QWEN, **_UNTIED, "text_config": _QWEN["text_config"] | _ONLY_ATTENTION}),
    # 0.35 has no CPU kernel for GPT-2's own activation.
    "gpt2": ("GPT2LMHeadModel", {**tiny.FAMILIES["gpt2"][1], "activation_function": "relu"}),
    # vLLM's class ties its head whatever the config says.
    "lfm2": (
        "Lfm2ForCausalLM",
        {**_TEXT, "layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128},
    ),
    # vLLM's class passes its head no quant_config.
    "opt": ("OPTForCausalLM", {**_TEXT, "ffn_dim": 256, "word_embed_proj_dim": tiny.HIDDEN, "init_std": 0.1}),
    # vLLM's class drops the stored head.
    "cohere": ("CohereForCausalLM", _TEXT),
    # vLLM's class scales and caps the logits after its processor.
    "muse_glimmer": (
        "MuseGlimmerForConditionalGeneration",
        {
            "text_config": {**_TEXT, "tie_word_embeddings": False, "final_logit_softcapping": 2.0},
            "vision_config": {**_VISION, "output_dim": 128},
            "out_hidden_size": 128,
            "projector_hidden_size": 32,
        },
    ),
}


@without_vllm
def _save(folder, family, seed):
    tiny.build(*FAMILIES[family], seed).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)


@without_vllm
def _save_peaked(folder, family, seed):
    tiny.save_peaked(folder, family, seed, families=FAMILIES)


@without_vllm
def _prune(source, **options):
    logitsurgery.prune(source, **options)


class Zoo:
    def __init__(self, root):
        self.root = root

    def source(self, family="llama", seed=0):
        folder = self.root / f"{family}-{seed}"
        if not folder.exists():
            _save(folder, family, seed)
        return folder

    def peaked(self, family="llama", seed=0):
        folder = self.root / f"{family}-{seed}-peaked"
        if not folder.exists():
            _save_peaked(folder, family, seed)
        return folder

    def get(self, kind, family="llama", seed=0):
        return self.operate(self.source(family, seed), kind)

    def operate(self, source, kind, kept=KEPT):
        folder = source.with_name(f"{source.name}-{kind}-{abs(hash(tuple(kept)))}")
        if not folder.exists():
            keepset = tiny.write_keepset(self.root / "keepset.json", kept)
            _prune(source, output=folder, **{"keepset": keepset, **KINDS[kind]})
        return folder


def edited_copy(source, target, config=None, tensors=None):
    """Copy a checkpoint, with functions that change its config and its tensors in place."""
    shutil.copytree(source, target)
    if config:
        settings = json.loads(Path(target, "config.json").read_text())
        config(settings)
        Path(target, "config.json").write_text(json.dumps(settings))
    if tensors:
        stored = load_file(source / "model.safetensors")
        tensors(stored)
        save_file(stored, target / "model.safetensors", {"format": "pt"})
    return target


def eagle_drafter(zoo, folder, target=None):
    """A one-layer EAGLE drafter with no head of its own."""

    def tensors(stored):
        layer = {name.removeprefix("model."): tensor for name, tensor in stored.items() if ".layers.0." in name}
        del layer["layers.0.input_layernorm.weight"]
        stored.clear()
        stored.update(layer, **{"fc.weight": torch.eye(tiny.HIDDEN).repeat(1, 2)})

    return edited_copy(target or zoo.source(), folder, lambda config: config.update(num_hidden_layers=1), tensors)


def int8_body(zoo, folder):
    """The tiny Llama with a compressed-tensors W8A8 body and a dense head."""
    integers = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**integers, "strategy": "channel", "dynamic": False},
        "input_activations": {**integers, "strategy": "token", "dynamic": True},
    }
    quantization = {"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": ["lm_head"]}
    quantization |= {"quantization_status": "compressed", "config_groups": {"group_0": group}}

    def tensors(stored):
        for name in [name for name in stored if name.endswith("_proj.weight")]:
            scale = stored[f"{name}_scale"] = stored[name].abs().amax(1, keepdim=True) / 127
            stored[name] = (stored[name] / scale).round().to(torch.int8)

    return edited_copy(zoo.source(), folder, lambda config: config.update(quantization_config=quantization), tensors)


def with_mtp(source, folder):
    """A tiny Qwen3.5 with a multi-token prediction layer in its checkpoint."""

    def tensors(stored):
        for name in [name for name in stored if "language_model.layers.1." in name]:
            stored[f"mtp.layers.0.{name.partition('layers.1.')[2]}"] = stored[name].clone()
        stored["mtp.fc.weight"] = torch.eye(tiny.HIDDEN).repeat(1, 2)
        for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
            stored[f"mtp.{norm}.weight"] = torch.zeros(tiny.HIDDEN)

    def config(settings):
        settings["text_config"]["mtp_num_hidden_layers"] = 1

    return edited_copy(source, folder, config, tensors)


@without_vllm
def _save_glm(folder):
    # Every expert is used, so that rounding can't change which are.
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64, "first_k_dense_replace": 1}
    settings = {**tiny.FAMILIES["llama"][1], **experts, "num_hidden_layers": 3}
    tiny.build("Glm4MoeForCausalLM", settings).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)


def glm_with_mtp(zoo):
    """A GLM whose third layer is its MTP layer. vLLM's drafter loads `lm_head.weight` into a second head."""

    def tensors(stored):
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            stored[f"model.layers.2.{norm}.weight"] = torch.ones(tiny.HIDDEN)
        stored["model.layers.2.eh_proj.weight"] = torch.eye(tiny.HIDDEN).repeat(1, 2)

    def config(settings):
        settings.update(num_hidden_layers=2, num_nextn_predict_layers=1)

    if not (zoo.root / "glm-mtp").exists():
        _save_glm(zoo.root / "glm")
        edited_copy(zoo.root / "glm", zoo.root / "glm-mtp", config, tensors)
    return zoo.root / "glm-mtp"


def as_pck04(pruned, folder):
    """PCK-04 leaves no marker, and leaves a tied model's config tied."""

    def config(settings):
        del settings["logitsurgery"]
        settings["tie_word_embeddings"] = True

    return edited_copy(pruned, folder, config)
