"""Tiny models to trim. Their special tokens come last, as in most real ones, so trimming changes those ids."""

import json
import random
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests import tiny

KINDS = ("byte_level", "whole_words", "byte_fallback", "unigram")
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<image>"]
PAD, START, STOP, IMAGE = range(tiny.TOKENS - len(SPECIAL), tiny.TOKENS)
SIZE = 640
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_TEXT = tiny.sentences(600) + tiny.sentences(300, 0, "russian")
_MEDIA_IDS = {
    "gemma3_multimodal": ("image_token_index", "boi_token_index", "eoi_token_index"),
    "gemma4_multimodal": ("image_token_id",),
    "qwen3_5": ("image_token_id",),
}


def _byte_level(ignore_merges):
    backend = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        _TEXT, trainers.BpeTrainer(vocab_size=PAD, initial_alphabet=alphabet, show_progress=False)
    )
    return backend


def _with_byte_fallback(is_unigram):
    """As SentencePiece lays it out. Its BPE lists every pair that spells a token, as transformers' converter does."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(_TEXT, trainers.BpeTrainer(vocab_size=PAD - 259, show_progress=False))
    pieces = ["<unk>", "<s>", "</s>", *_BYTES, *sorted(learner.get_vocab(), key=learner.token_to_id)]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    if is_unigram:
        random_scores = random.Random(0)
        backend = Tokenizer(models.Unigram([(piece, -random_scores.uniform(4, 9)) for piece in pieces], 0, True))
    else:
        pairs = [(piece[:at], piece[at:]) for piece in pieces[259:] for at in range(1, len(piece))]
        merges = [(left, right) for left, right in pairs if left in vocab and right in vocab]
        backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", SPACE)
    backend.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


@cache
def _definition(kind):
    is_byte_level = kind in ("byte_level", "whole_words")
    backend = _byte_level(kind == "whole_words") if is_byte_level else _with_byte_fallback(kind == "unigram")
    backend.add_special_tokens(SPECIAL)
    assert backend.token_to_id(SPECIAL[0]) == PAD
    if kind != "byte_level":
        backend.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[(SPECIAL[1], START)])
    return backend.to_str()


def tokenizer(kind="byte_level"):
    named = {"pad_token": SPECIAL[0], "bos_token": SPECIAL[1], "eos_token": SPECIAL[2]}
    backend = Tokenizer.from_str(_definition(kind))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny.CHATML, **named)


def save(folder, family="llama", kind="byte_level", max_shard_size="1GB", **overrides):
    architecture, settings = tiny.FAMILIES[family]
    settings = json.loads(json.dumps(settings)) | dict.fromkeys(_MEDIA_IDS.get(family, ()), IMAGE) | overrides
    settings.get("text_config", settings).update(pad_token_id=PAD, bos_token_id=START, eos_token_id=STOP)
    tiny.build(architecture, settings).save_pretrained(folder, max_shard_size=max_shard_size)
    tokenizer(kind).save_pretrained(folder)
    return Path(folder)


def write_keepset(path, seed=0):
    """Tokens from all over the vocabulary, with none of the pieces that lead to them."""
    return tiny.write_keepset(path, sorted(random.Random(seed).sample(range(260, PAD), 120)))


def source_ids(folder):
    return json.loads(Path(folder, "trim_map.json").read_text())["source_ids"]


@torch.no_grad()
def expected_logits(source, trimmed, ids):
    """[len(ids), K] from the untrimmed model in transformers, for a text in the trimmed model's ids."""
    kept = source_ids(trimmed)
    name = json.loads(Path(source, "config.json").read_text())["architectures"][0]
    model = getattr(transformers, name).from_pretrained(source)
    return model(input_ids=torch.tensor([[kept[token] for token in ids]])).logits[0][:, kept]


def write_gguf(path, source, table_type="Q8_0", edit=None):
    """A Llama folder as a GGUF file. `edit` is given the writer before the file is written."""
    model = transformers.LlamaForCausalLM.from_pretrained(source)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_vocabulary(writer, json.loads(Path(source, "tokenizer.json").read_text()), config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring columns together.
            values = values.unflatten(0, (config.num_attention_heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType[table_type if len(values) == config.vocab_size else "F32"]
        stored = gguf.quantize(np.ascontiguousarray(values.numpy()), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored, raw_dtype=kind)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _add_vocabulary(writer, definition, config):
    model, types = definition["model"], gguf.TokenType
    special = {token["content"]: token["id"] for token in definition["added_tokens"]}
    pieces = {token: piece for piece, token in (model["vocab"] | special).items()}
    tokens = [pieces.get(token, f"[PAD{token}]") for token in range(config.vocab_size)]
    kinds = dict.fromkeys([*special, "<s>", "</s>"], types.CONTROL) | dict.fromkeys(_BYTES, types.BYTE)
    kinds |= {"<unk>": types.UNKNOWN} | dict.fromkeys(tokens[len(pieces) :], types.UNUSED)
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(token, types.NORMAL) for token in tokens])
    if model["byte_fallback"]:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(token) for token in range(len(tokens))])
        writer.add_add_space_prefix(False)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_merges([" ".join(merge) for merge in model["merges"]])
    writer.add_add_bos_token(bool(model["byte_fallback"]))
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_pad_token_id(config.pad_token_id)
    writer.add_chat_template(tiny.CHATML)
