"""Loads a GGUF file in transformers, with its weights turned back into floats."""

from typing import Any

import gguf
import torch
import transformers

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.gguf_model import GgufModel

# transformers has a class for Granite, but no table of its GGUF fields.
_GRANITE_SETTINGS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def load_gguf(model: GgufModel, dtype: torch.dtype | str, device: torch.device) -> tuple[Any, set[str]]:
    """The model, and the names of its weights that the file lacks."""
    options = {"dtype": dtype, "device_map": {"": device}, "output_loading_info": True}
    if model.architecture == "granite":
        config = _granite_config(model)
        weights = _granite_weights(model, config)
        loaded, info = transformers.GraniteForCausalLM.from_pretrained(
            None, config=config, state_dict=weights, **options
        )
        if info["unexpected_keys"]:
            raise SurgeryError(f"its class for Granite has no place for {min(info['unexpected_keys'])}.")
    elif len(model.parts) > 1:
        raise SurgeryError("it reads no split file. Join the parts with llama-gguf-split --merge.")
    else:
        path = model.parts[0]
        loaded, info = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, **options)
    return loaded, info["missing_keys"]


def _granite_config(model: GgufModel) -> Any:
    stated = {name: model.setting(key) for name, key in _GRANITE_SETTINGS.items() if model.setting(key) is not None}
    for name, value in stated.items():
        if isinstance(value, list) and len(set(value)) == 1:  # The converter may repeat a setting for each layer.
            stated[name] = value[0]
    if model.setting("rope.scaling.finetuned") is False:
        raise SurgeryError("its class for Granite always encodes positions, and this model does not.")
    stated.setdefault("attention_multiplier", (stated["hidden_size"] // stated["num_attention_heads"]) ** -0.5)
    vocab = len(model.tokenizer_setting("tokens"))
    return transformers.GraniteConfig(vocab_size=vocab, tie_word_embeddings=model.is_tied, **stated)


def _granite_weights(model: GgufModel, config: Any) -> dict[str, torch.Tensor]:
    with torch.device("meta"):
        own_names = transformers.GraniteForCausalLM(config).state_dict().keys()
    stored_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE, config.num_hidden_layers)
    own_name = {stored_names.get_name(name, try_suffixes=(".weight", ".bias")): name for name in own_names}
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    weights = {}
    for name, tensor in model.tensors.items():
        weight = torch.from_numpy(tensor.values()).reshape(tensor.shape)
        if count := heads.get(name.split(".")[-2]):  # llama.cpp interleaves the two halves that rotate together.
            weight = weight.unflatten(0, (count, -1, 2)).transpose(1, 2).flatten(0, 2)
        weights[own_name.get(name, name)] = weight
    return weights
