"""The fields and the tensors of a trimmed GGUF file. Rows of a quantized tensor are independent, so none is rounded."""

import re
from dataclasses import replace
from functools import partial

from gguf import GGML_QUANT_SIZES

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.gguf_file import Field, GgufTensor
from logitsurgery.surgery.checkpoint.gguf_model import GgufModel
from logitsurgery.surgery.checkpoint.tensors import Streamed, row_blocks
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.trim.settings import Renumbering
from logitsurgery.surgery.trim.tokenizer import keeps_merge

# Where a file names no special token, llama.cpp takes a default id, of which the highest is 11.
DEFAULT_IDS = range(12)
_BY_TOKEN = ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type", "tokenizer.ggml.scores")
_MERGES, _NO_IDS = "tokenizer.ggml.merges", "tokenizer.ggml.precompiled_charsmap"
_LEFT_OUT = re.compile(r"split\..*|tokenizer\.huggingface\.json")  # The output is one file, with one tokenizer.
_TABLE = re.compile(
    r"(per_layer_)?token_embd\.weight|output\.(weight|bias)|blk\.\d+\.nextn\.(embed_tokens|shared_head_head)\.weight"
)
_BODY = re.compile(r"(position_embd|output_norm|blk\.\d+\.(attn|ffn|ssm|post)_\w+)\.(weight|bias)")


def settings_of(model: GgufModel) -> dict[str, object]:
    """The fields that may name a token."""
    return {key: field.value for key, field in model.fields.items() if key not in (*_BY_TOKEN, _MERGES, _NO_IDS)}


def trimmed_gguf(model: GgufModel, vocabulary: Vocabulary, ids: IdMap) -> GgufModel:
    renumbering = Renumbering(ids, vocabulary.tokenizer.added_tokens_decoder.keys(), str(model.parts[0]))
    kept = {vocabulary.pieces.get(token) for token in ids.kept}
    fields: dict[str, Field] = {}
    for key, field in model.fields.items():
        is_by_token = isinstance(field.value, list) and len(field.value) == ids.vocab
        if key in _BY_TOKEN and is_by_token:
            fields[key] = replace(field, value=[field.value[token] for token in ids.kept])
        elif key == _MERGES:
            fields[key] = replace(field, value=[merge for merge in field.value if keeps_merge(merge, kept)])
        elif key == _NO_IDS:
            fields[key] = field
        elif is_by_token or key in _BY_TOKEN:
            raise SurgeryError(f"Can't trim {model.parts[0]}: {key} has {len(field.value):,} entries of unknown use.")
        elif not _LEFT_OUT.fullmatch(key):
            fields[key] = replace(field, value=renumbering.setting(key, field.value))
    tokens = fields[_BY_TOKEN[0]].value
    for new, old in enumerate(ids.kept):
        if old not in vocabulary.pieces:
            tokens[new] = f"[PAD{new}]"
    tensors = {name: _trimmed_tensor(model, tensor, ids) for name, tensor in model.tensors.items()}
    return replace(model, fields=fields, tensors=tensors)


def _trimmed_tensor(model: GgufModel, tensor: GgufTensor, ids: IdMap) -> GgufTensor:
    is_table = _TABLE.fullmatch(tensor.name)
    if is_table and tensor.kind in GGML_QUANT_SIZES and tensor.shape[0] == tensor.stored.shape[0] == ids.vocab:
        content = Streamed("U8", (len(ids.kept), tensor.stored.row_bytes), partial(row_blocks, tensor.stored, ids.kept))
        return replace(tensor, shape=(len(ids.kept), *tensor.shape[1:]), content=content)
    holds_integers = re.fullmatch(r"I\d+", tensor.kind.name)
    if is_table or holds_integers or (ids.vocab in tensor.shape and not _BODY.fullmatch(tensor.name)):
        raise SurgeryError(
            f"Can't trim {model.parts[0]}: {tensor.name} is {tensor.kind.name} with the shape {tensor.shape}, for "
            f"{ids.vocab:,} tokens. It may be indexed by token id or hold ids, and logitsurgery does not know it."
        )
    return tensor
