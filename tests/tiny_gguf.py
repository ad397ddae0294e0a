"""Tiny random models in GGUF, written with the gguf package."""

import itertools
import string

import gguf
import numpy as np

VOCAB, HIDDEN, HEADS, LAYERS = 8192, 256, 4, 2
FIRST_WORD = 131  # Three special tokens and the ASCII bytes come before. A server rejects an answer with other bytes.
_SSM = {"conv_kernel": 4, "inner_size": 256, "state_size": 128, "time_step_rank": 2, "group_count": 2}
_SETTINGS = {
    "granite": {"logit_scale": 4.0},
    "gemma2": {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
    "phi2": {"attention.layer_norm_epsilon": 1e-5},
    "qwen35": {"nextn_predict_layers": 1, "full_attention_interval": 2, "rope.dimension_sections": [16, 8, 8, 0]}
    | {f"ssm.{key}": value for key, value in _SSM.items()},
}


def write(path, architecture="llama", tied=False, seed=0, edit=None, head_type="F16"):
    """`edit` may change the tensors, which are float32 arrays by name."""
    tensors = _tensors(architecture, tied, np.random.default_rng(seed))
    if edit:
        edit(tensors)
    writer = gguf.GGUFWriter(path, architecture)
    settings = {"context_length": 512, "embedding_length": HIDDEN, "feed_forward_length": HIDDEN}
    settings |= {"block_count": LAYERS + (architecture == "qwen35"), "attention.layer_norm_rms_epsilon": 1e-5}
    settings |= {"attention.head_count": HEADS, "attention.head_count_kv": HEADS, **_SETTINGS.get(architecture, {})}
    for key, value in settings.items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{architecture}.{key}", value)
    _add_tokenizer(writer)
    for name, values in tensors.items():
        is_head = name in ("output.weight", "token_embd.weight") or "shared_head_head" in name
        kind = gguf.GGMLQuantizationType[head_type if is_head else "F32"]
        writer.add_tensor(name, gguf.quantize(values.astype(np.float32), kind), raw_dtype=kind)
    return _finish(writer, path)


def write_adapter(path, target):
    """A LoRA adapter for one matrix of a llama."""
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(1)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    rows = VOCAB if target == "output.weight" else HIDDEN
    writer.add_tensor(f"{target}.lora_a", random.normal(0, 0.2, (4, HIDDEN)).astype(np.float32))
    writer.add_tensor(f"{target}.lora_b", random.normal(0, 0.5, (rows, 4)).astype(np.float32))
    return _finish(writer, path)


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer):
    letters = string.ascii_lowercase
    words = ("".join(word) for length in (1, 2, 3) for word in itertools.product(letters, repeat=length))
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(128)), "▁"]
    tokens += itertools.islice(words, VOCAB - len(tokens))
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * VOCAB)
    writer.add_token_types(
        [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL] + [kinds.BYTE] * 128 + [kinds.NORMAL] * (VOCAB - FIRST_WORD)
    )


def _head(random, spread):
    """As in a trained head, most of a logit comes from a few directions, so few rows are near the best."""
    rows = random.normal(size=(VOCAB, 12)) @ random.normal(size=(12, HIDDEN)) / 12**0.5
    rows += 0.25 * random.normal(size=(VOCAB, HIDDEN))
    rows[:FIRST_WORD] *= 0.1  # The model seldom stops of itself.
    return rows * spread / HIDDEN**0.5


def _tensors(architecture, tied, random):
    def matrix(rows, columns=HIDDEN):
        return random.normal(0, 2 / columns**0.5, (rows, columns))

    ones, head = np.ones(HIDDEN), _head(random, 12 if architecture == "granite" else 3)
    tensors = {"token_embd.weight": head if tied else matrix(VOCAB), "output_norm.weight": ones}
    tensors |= {} if tied else {"output.weight": head}
    for layer in range(LAYERS + (architecture == "qwen35")):
        parts = {f"{name}.weight": matrix(HIDDEN) for name in ("attn_output", "ffn_gate", "ffn_up", "ffn_down")}
        parts |= {f"attn_{name}.weight": matrix(HIDDEN) for name in "qkv"}
        parts |= {"attn_norm.weight": ones, "ffn_norm.weight": ones}
        if architecture == "gemma2":
            parts |= {"post_attention_norm.weight": 4 * ones, "post_ffw_norm.weight": 4 * ones}
        if architecture == "phi2":
            del parts["ffn_gate.weight"], parts["ffn_norm.weight"]
            parts |= {f"{name}.bias": 0 * ones for name in ("attn_norm", "attn_output", "ffn_up", "ffn_down")}
            tensors |= {"output_norm.bias": 0 * ones, "output.bias": random.normal(size=VOCAB)}
        if architecture == "qwen35":
            parts = _qwen_layer(parts, layer, matrix)
        tensors |= {f"blk.{layer}.{name}": values for name, values in parts.items()}
    return tensors


def _qwen_layer(parts, layer, matrix):
    """A layer of linear attention, one of full attention, and last the MTP layer."""
    parts["post_attention_norm.weight"] = parts.pop("ffn_norm.weight")
    if layer == 0:
        parts = {name: values for name, values in parts.items() if "norm" in name or name.startswith("ffn")}
        parts |= {"attn_qkv.weight": matrix(768), "attn_gate.weight": matrix(256), "ssm_out.weight": matrix(HIDDEN)}
        parts |= {"ssm_conv1d.weight": matrix(768, 4), "ssm_beta.weight": matrix(2), "ssm_alpha.weight": matrix(2)}
        return parts | {"ssm_dt.bias": np.ones(2), "ssm_a": -np.ones(2), "ssm_norm.weight": np.ones(128)}
    parts |= {"attn_q.weight": matrix(2 * HIDDEN)} | {f"attn_{name}_norm.weight": np.ones(64) for name in "qk"}
    if layer == LAYERS:
        parts |= {"nextn.eh_proj.weight": matrix(HIDDEN, 2 * HIDDEN)}
        parts |= {f"nextn.{name}.weight": np.ones(HIDDEN) for name in ("enorm", "hnorm")}
    return parts
