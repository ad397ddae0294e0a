"""Counts the bytes that a decode step reads, from the config and the tensor headers alone."""

import re
from dataclasses import dataclass

import torch

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.layout import Layout, skeleton
from logitsurgery.surgery.checkpoint.quantization import body_bits, body_method, head_bits
from logitsurgery.surgery.checkpoint.tensors import DTYPES, Stored

# A vision or audio tower runs once for a prompt, and a lookup table gives one row a step.
_TOWER = re.compile(r"vision|visual|audio|multi_modal")
_LOOKUP = re.compile(r"(^|\.)(embed_tokens\w*|wte|wpe|embed_in|\w*embeddings?|embed_positions)\.")
# An encoder runs once too, as do the keys and values by which the decoder attends to its output.
_ENCODER = re.compile(r"(^|\.)(encoder|shared|encoder_attn\.[kv]_proj|EncDecAttention\.[kv])\.")
_EXPERT = re.compile(r"(^|\.)experts\.")
_MTP = re.compile(r"(^|\.)mtp[._]")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


@dataclass(frozen=True)
class StepBytes:
    """The bytes that a decode step reads, without the head and the KV cache."""

    body: int
    mtp_layer: int  # One multi-token prediction layer, which runs once for each draft token. 0 if there is none.


def step_bytes(checkpoint: Checkpoint, tensors: dict[str, Stored], layout: Layout, batch: int = 1) -> StepBytes:
    layers = checkpoint.setting("num_hidden_layers", "n_layer") or 1
    mtp_layers = checkpoint.setting("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers") or 0
    body = mtp = 0.0
    for name, tensor in tensors.items():
        if layout.owns(name) or ".shared_head.head." in name:
            continue
        layer = _LAYER.search(name)
        # DeepSeek and GLM number their MTP layers after the ordinary ones.
        if _MTP.search(name) or (mtp_layers and layer and int(layer[1]) >= layers):
            mtp += read_in_a_step(checkpoint, name, tensor, batch)
        else:
            body += read_in_a_step(checkpoint, name, tensor, batch)
    if mtp_layers and not checkpoint.stores_weights:
        # transformers builds no MTP layer: assume an average layer.
        return StepBytes(round(body), round(body / layers))
    return StepBytes(round(body), round(mtp / max(1, mtp_layers)))


def read_in_a_step(checkpoint: Checkpoint, name: str, tensor: Stored, batch: int = 1) -> float:
    if _TOWER.search(name) or _LOOKUP.search(name) or (_ENCODER.search(name) and checkpoint.is_encoder_decoder):
        return 0
    if not _EXPERT.search(name):
        return tensor.nbytes
    active = checkpoint.setting("num_experts_per_tok", "top_k_experts", "experts_per_token", "moe_topk")
    experts = checkpoint.setting("num_local_experts", "num_experts", "n_routed_experts")
    if isinstance(active, int) and isinstance(experts, int) and experts:
        # An expert is read if any sequence picks it, and sequences are taken to pick independently.
        return tensor.nbytes * (1 - (1 - active / experts) ** batch)
    return tensor.nbytes


def tensors_from_config(checkpoint: Checkpoint) -> dict[str, Stored]:
    """The shapes and sizes that the weights would have, for a folder that holds none. A tied head is not listed."""
    model = skeleton(checkpoint)
    if model is None:
        raise SurgeryError(f"{checkpoint.name} has no weights, and transformers can't build the model from its config.")
    head_weight, method = getattr(model.get_output_embeddings(), "weight", None), body_method(checkpoint)
    dtype = "F32" if "float32" in str(checkpoint.setting("dtype", "torch_dtype")) else "BF16"
    dense_bits = 8 * DTYPES[dtype].itemsize

    def bits_of(name: str, parameter: torch.Tensor) -> int:
        if isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Embedding):
            return dense_bits
        if parameter is head_weight:
            return head_bits(checkpoint) or dense_bits
        # MXFP4 releases quantize only their experts.
        if method is None or parameter.ndim == 1 or (method == "mxfp4" and not _EXPERT.search(name)):
            return dense_bits
        return body_bits(checkpoint)

    return {
        name: Stored(dtype, tuple(parameter.shape), parameter.numel() * bits_of(name, parameter) // 8)
        for name, parameter in model.named_parameters()
    }
