"""Finds models that an engine would run differently once trimmed, because the engine's code knows their vocabulary.

The rules follow the source of llama.cpp 1.0 and its converter, vLLM 0.36 and SGLang 1.0. A folder is known by its
`model_type` and a GGUF file by its architecture, and the same rules hold for both.
"""

import re
from collections import defaultdict

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.trim.named import SPARE_TAG, TAG

# An engine or the converter has token ids of these models in its own code. For gpt-oss vLLM has a whole tokenizer.
_IDS_IN_CODE = re.compile(
    r"gpt.oss|hunyuan.(v1_)?moe|phi3_v|phi4.?(mm|multimodal|siglip)|ovis2_5|inkling.*|deepseek(_v)?4.*"
    r"|(kimi|moss)_audio|chameleon|llada.*"
)
# A folder's model class can be inspected. A GGUF file has no class, so only architectures checked here are accepted.
_CHECKED_ARCHITECTURES = """
    afmoe apertus arcee arctic arwkv7 baichuan bailingmoe bailingmoe2 bailingmoe3 beam bitnet bloom chatglm clover_moe
    codeshell cogvlm cohere2 cohere2moe command-r dbrx deci deepseek deepseek2 deepseek2-ocr deepseek32 domynedge dots1
    dots3note ernie4_5 ernie4_5-moe exaone exaone-moe exaone4 falcon falcon-h1 flint gemma gemma2 gemma3 gemma3n gemma4
    glm-dsa glm4 glm4moe glm5-next gpt2 gptj gptneox granite granite_swa granitehybrid granitemoe grok grovemoe hrm_text
    hunyuan-dense hunyuan_vl hy_v3 hy_v4 internlm2 jais jais2 jamba k2-horizon kimi-k3 kimi-k31 kimi-linear kolibri1
    laguna lfm2 lfm2moe lfm3 limite llama llama4 maincoder maion-coder mamba mamba2 maple mellum metis16 mimo2 minicpm
    minicpm3 minimax-01 minimax-m2 minimax-m3 mistral-large4 mistral3 mistral4 mpt muse-glimmer muse-spark nanbeige
    nemotron nemotron_h nemotron_h_moe olmo olmo2 olmoe openelm orion paddleocr pangu-embedded phi2 phi3 phimoe plamo
    plamo2 plamo3 plm qwen qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3vl qwen3vlmoe refact
    ricursive rwkv6 rwkv6qwen2 rwkv7 seed_oss smallthinker smollm3 spark2_5 stablelm starcoder starcoder2 step35 talkie
    xing4_0 xverse zaya1
"""
_DEEPSEEK2 = re.compile(r"deepseek2|mistral4|deepseek_v[23]|glm4_moe_lite|kimi_k2.*")
_CONVERTED_AS_LLAMA = re.compile(r"llama|mistral|mixtral")
_CODEBOOK = 2048  # This many numbered tags, or rows with no token, are taken for audio or image codes.
_PADDED_TO = 4096  # DeepSeek rounds its vocabulary up to a multiple of this.


def refuse_if_engines_know(checkpoint: Checkpoint, vocabulary: Vocabulary, ids: IdMap) -> None:
    if reason := _known_by_kind(checkpoint) or _known_by_size(checkpoint, ids) or _codebook(vocabulary, ids):
        raise SurgeryError(f"Can't trim {checkpoint.name}: {reason}. Rescue and pruning keep every id as it is.")


def _kind_of(checkpoint: Checkpoint) -> str:
    if isinstance(checkpoint, GgufCheckpoint):
        return checkpoint.gguf.architecture
    return str(checkpoint.config.get("model_type"))


def _known_by_kind(checkpoint: Checkpoint) -> str | None:
    kind = _kind_of(checkpoint)
    if _IDS_IN_CODE.fullmatch(kind):
        return f"engines have token ids for its kind of model, {kind}, in their own code"
    if isinstance(checkpoint, GgufCheckpoint) and kind not in _CHECKED_ARCHITECTURES.split():
        return f"nothing shows that llama.cpp runs its architecture, {kind}, alike with other token ids"
    return None


def _known_by_size(checkpoint: Checkpoint, ids: IdMap) -> str | None:
    """Why an engine would misidentify the model by its vocabulary size, before or after trimming, or None."""
    kind, size = _kind_of(checkpoint), len(ids.kept)
    if _CONVERTED_AS_LLAMA.fullmatch(kind) and "tokenizer.model" in checkpoint.files and size in (32016, 49152):
        return f"llama.cpp's converter takes a {kind} of {size:,} tokens for another model, so choose another --size"
    if not _DEEPSEEK2.fullmatch(kind):
        return None
    if isinstance(checkpoint, GgufCheckpoint):
        setting = checkpoint.gguf.setting
        layers, gating = setting("block_count") - (setting("nextn_predict_layers") or 0), setting("expert_gating_func")
    else:
        layers, gating = checkpoint.setting("num_hidden_layers"), checkpoint.setting("scoring_func")
    if layers == 48 and 128256 in (ids.vocab, size):
        return f"llama.cpp chooses the attention of a {kind} of 48 layers by whether it has 128,256 tokens"
    if layers in (47, 48) and 154880 in (ids.vocab, size) and not gating:
        return f"llama.cpp chooses the gating of a {kind} of {layers} layers by whether it has 154,880 tokens"
    return None


def _codebook(vocabulary: Vocabulary, ids: IdMap) -> str | None:
    """Any sign that the vocabulary holds audio or image codes, which programs turn into ids by a fixed offset."""
    spare = ids.vocab - len(vocabulary.pieces)
    is_padding = ids.vocab % _PADDED_TO == 0 and spare < _PADDED_TO
    if spare >= _CODEBOOK and not is_padding:
        return f"{spare:,} of its rows have no token, so a program may use them by id"
    families = defaultdict(list)
    for token, piece in vocabulary.pieces.items():
        if TAG.fullmatch(piece) and not SPARE_TAG.fullmatch(piece):
            families[re.sub(r"\d+", "N", piece)].append(token)
    for name, tokens in families.items():
        if len(tokens) >= _CODEBOOK and ids.count_below(max(tokens)) != max(tokens):
            return f"its {len(tokens):,} tokens {name} look like codes that a program finds by their ids"
    return None
