"""Tiny real checkpoints: two-layer random models of real architectures, with a real byte-level tokenizer.

Imports only torch and transformers (with tokenizers), so that every test environment can use it.
"""

import base64
import json
import random
import shutil
import zlib
from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB = 1024  # the config's. The tokenizer has fewer, as in many real models.
TOKENS = 1000
HIDDEN = 128
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
STOP = 2
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LETTERS = {"english": "etaoinshrdlucmfw", "russian": "оеаинтсрвлкм"}


def sentences(count, seed=0, language="english"):
    """Text in a made-up language whose words follow Zipf's law."""
    lexicon = random.Random(language)
    words = ["".join(lexicon.choices(LETTERS[language], k=lexicon.randint(2, 7))) for _ in range(300)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, weights, k=rng.randint(8, 24))) + "." for _ in range(count)]


@cache
def _tokenizer_json(seed):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sentences(600, seed) + sentences(300, seed, "russian"), trainer)
    return tokenizer.to_str()


def tokenizer(seed=0, chat_template=CHATML):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_tokenizer_json(seed)),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=chat_template,
    )


_TOKENS = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": STOP, "pad_token_id": 0}
_TEXT = {
    **_TOKENS,
    "hidden_size": HIDDEN,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA4 = {
    **_TEXT,
    "final_logit_softcapping": 5.0,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 64,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 16,
}
_QWEN35 = {**_TEXT, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_QWEN35 |= {"linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
FAMILIES = {
    "llama": ("LlamaForCausalLM", {**_TEXT, "tie_word_embeddings": False}),
    "llama_tied": ("LlamaForCausalLM", {**_TEXT, "tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", _TEXT),
    "qwen3": ("Qwen3ForCausalLM", {**_TEXT, "tie_word_embeddings": True}),
    "qwen3_5": (
        "Qwen3_5ForConditionalGeneration",
        {
            "text_config": {**_QWEN35, "tie_word_embeddings": True},
            "vision_config": {
                "depth": 1,
                "hidden_size": 32,
                "intermediate_size": 32,
                "num_heads": 2,
                "out_hidden_size": HIDDEN,
            },
            "tie_word_embeddings": True,
        },
    ),
    "phi": ("PhiForCausalLM", _TEXT),  # its head has a bias
    "phi3": ("Phi3ForCausalLM", _TEXT),
    "granite": ("GraniteForCausalLM", {**_TEXT, "logits_scaling": 4.0}),
    "gpt_oss": ("GptOssForCausalLM", {**_TEXT, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "gpt_neox": ("GPTNeoXForCausalLM", _TEXT),
    "gpt2": ("GPT2LMHeadModel", {**_TOKENS, "n_embd": HIDDEN, "n_layer": 2, "n_head": 2, "initializer_range": 0.1}),
    "gemma2": ("Gemma2ForCausalLM", {**_TEXT, "final_logit_softcapping": 5.0}),
    "gemma3": ("Gemma3ForCausalLM", _TEXT),
    "gemma3_multimodal": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _TEXT,
            "vision_config": {**_VISION, "image_size": 28, "patch_size": 14},
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4": ("Gemma4ForCausalLM", _GEMMA4),
    "gemma4_multimodal": (
        "Gemma4ForConditionalGeneration",
        {
            "text_config": _GEMMA4,
            "vision_config": {**_VISION, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64},
        },
    ),
}


def build(architecture, settings, seed=0):
    torch.manual_seed(seed)
    model_class = getattr(transformers, architecture)
    model = model_class(model_class.config_class(**json.loads(json.dumps(settings))))
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model.eval()


def save(folder, family="llama", dtype=torch.float32, seed=0, max_shard_size="1GB", **overrides):
    """Write a checkpoint with its tokenizer, and return its folder."""
    architecture, settings = FAMILIES[family]
    build(architecture, {**settings, **overrides}, seed).to(dtype).save_pretrained(
        folder, max_shard_size=max_shard_size
    )
    tokenizer().save_pretrained(folder)
    return Path(folder)


def keep_ids(size=500, seed=0):
    """The special and byte tokens, and others from all over the vocabulary."""
    return sorted([*range(259), *random.Random(seed).sample(range(259, TOKENS), size - 259)])


def write_keepset(path, ids):
    Path(path).write_text(json.dumps({"keep_ids": list(ids), "full_vocab": VOCAB}))
    return Path(path)


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return Path(path)


def save_peaked(folder, family="llama", seed=0, families=FAMILIES, **overrides):
    """A checkpoint whose logits spread as a trained model's do, so that a rescued head leaves most as estimates."""
    architecture, settings = families[family]
    model = build(architecture, {**settings, **overrides}, seed)
    model.get_output_embeddings().weight.data *= 5
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return Path(folder)


def rescued_format_1(source, folder, ids):
    """An untied checkpoint as format 1 stored a rescued one, less the screen, which is no longer read."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    original = {name.replace("lm_head", "original"): tensors[name] for name in tensors if name.startswith("lm_head.")}
    tensors.update({name.replace("original", "lm_head"): tensor[ids] for name, tensor in original.items()})
    file = "logitsurgery/rescue.safetensors"
    (folder / "logitsurgery").mkdir()
    save_file(original, folder / file)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    bitmap = sum(1 << token for token in ids).to_bytes(VOCAB // 8, "little")
    marker = {"format_version": 1, "kind": "rescue", "full_vocab": VOCAB, "kept": len(ids), "head": "lm_head"}
    marker |= {"keep_bitmap": base64.b64encode(zlib.compress(bitmap)).decode(), "fill": "-inf", "quantization": None}
    marker["rescue"] = {"candidates": 32, "file": file, "rows_file": file, "rows_tensor": "original.weight"}
    marker["source"] = {"model": str(source), "revision": None}
    config = json.loads((source / "config.json").read_text()) | {"logitsurgery": marker, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    write_keepset(folder / "keepset.json", ids)
    return folder


def save_drafter(folder, kind, ids=None, speculators=False):
    """An "eagle3" or a "dflash" drafter for the tiny Llama. With `ids` it has a head of its own, with those rows."""
    layer = {**_TEXT, "num_hidden_layers": 1, "model_type": "llama" if kind == "eagle3" else "qwen3"}
    layer |= {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "dtype": "float32"}
    taken, attended = (3, 2 * HIDDEN) if kind == "eagle3" else (2, HIDDEN)
    shapes = {f"self_attn.{name}_proj": (HIDDEN, attended) for name in "qkv"} | {"self_attn.o_proj": (HIDDEN, HIDDEN)}
    shapes |= {"mlp.gate_proj": (256, HIDDEN), "mlp.up_proj": (256, HIDDEN), "mlp.down_proj": (HIDDEN, 256)}
    shapes |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shapes |= {"hidden_norm": (HIDDEN,)} if kind == "eagle3" else {"self_attn.q_norm": (64,), "self_attn.k_norm": (64,)}
    shapes = {f"layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"fc": (HIDDEN, taken * HIDDEN), "norm": (HIDDEN,)} | (
        {} if kind == "eagle3" else {"hidden_norm": (HIDDEN,)}
    )
    shapes |= {"lm_head": (len(ids), HIDDEN)} if ids else {}
    generator = torch.Generator().manual_seed(0)
    tensors = {f"{name}.weight": torch.randn(shape, generator=generator) / 10 for name, shape in shapes.items()}
    config = {"draft_vocab_size": len(ids)} if ids else {}
    if ids:
        tensors["d2t"] = torch.tensor(ids) - torch.arange(len(ids))
        tensors["t2d"] = torch.zeros(VOCAB, dtype=torch.bool).index_fill(0, torch.tensor(ids), True)
    if speculators:
        proposals = [{"proposal_type": "greedy", "speculative_tokens": 1}]
        config |= {"speculators_model_type": kind, "transformer_layer_config": layer, "mask_token_id": 0}
        config["speculators_config"] = {
            "algorithm": kind,
            "proposal_methods": proposals,
            "verifier": {"name_or_path": "tiny"},
        }
        config |= {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "aux_hidden_state_layer_ids": [1, 2]}
    else:
        config |= {**layer, "architectures": ["LlamaForCausalLMEagle3" if kind == "eagle3" else "DFlashDraftModel"]}
        config |= {"dflash_config": {"mask_token_id": 0, "target_layer_ids": [0, 1]}} if kind == "dflash" else {}
    Path(folder).mkdir()
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    Path(folder, "config.json").write_text(json.dumps(config))
    return Path(folder)


def drafter_head(folder, ids):
    """[V, H] a drafter's rows by token, with zeros where it has none."""
    return torch.zeros(VOCAB, HIDDEN).index_copy(
        0, torch.tensor(ids), load_file(Path(folder, "model.safetensors"))["lm_head.weight"]
    )
