"""Builds a transformers tokenizer from a GGUF file's vocabulary, which tokenizes as llama.cpp does."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.gguf_model import GgufModel

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_BEFORE_WORD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_ENDINGS}|{_BEFORE_WORD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = rf"{_ENDINGS}|{_BEFORE_WORD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_CASED_WORD}{_ENDINGS}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
# A GGUF file only names its pre-tokenizer. These patterns split text into words, keyed by that name.
WORD_PATTERNS = {
    **dict.fromkeys(("gpt-2", "phi-2", "mpt", "olmo", "exaone4"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r", "exaone"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("llama-bpe", "llama3", "falcon3", "lfm2", "dbrx", "smaug-bpe", "glm4"), (_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2"), (_QWEN2,)),
    **dict.fromkeys(("tekken", "pixtral"), (_TEKKEN,)),
    **dict.fromkeys(("gpt-4o", "llama4"), (_GPT4O,)),
    "qwen35": (_QWEN35,),
}
_TAKES_WHOLE_WORDS = ("llama-bpe", "llama3", "falcon3", "lfm2", "glm4", "tekken", "pixtral")
_STARTS_WITH_BOS = ("llama", "gemma4", "llama-bpe", "llama3", "falcon3", "lfm2", "tekken", "pixtral")
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


def tokens_of(model: GgufModel) -> list[str]:
    """The tokens, without the placeholders that the converter gives to the last rows of a padded vocabulary."""
    tokens = list(model.tokenizer_setting("tokens", ()))
    while tokens and tokens[-1] == f"[PAD{len(tokens) - 1}]":
        tokens.pop()
    return tokens


def build_tokenizer(model: GgufModel) -> Any:
    from transformers import PreTrainedTokenizerFast

    tokens, types = tokens_of(model), model.tokenizer_setting("token_type", ())
    backend = _backend(model, tokens)
    added = [(token, kind) for token, kind in zip(tokens, types, strict=False) if kind in _ADDED]
    backend.add_tokens(
        [AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED) for token, kind in added]
    )
    ids = {f"{role}_token": model.tokenizer_setting(f"{role}_token_id") for role in ("bos", "eos")}
    named = {role: tokens[token] for role, token in ids.items() if token is not None and token < len(tokens)}
    usual = model.tokenizer_setting("model") in _STARTS_WITH_BOS or model.tokenizer_setting("pre") in _STARTS_WITH_BOS
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=model.value("tokenizer.chat_template"), **named
    )
    if "bos_token" in named and model.tokenizer_setting("add_bos_token", usual):
        start = {"id": "bos", "ids": [ids["bos_token"]], "tokens": [named["bos_token"]]}
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[start])
    return tokenizer


def _backend(model: GgufModel, tokens: list[str]) -> Tokenizer:
    kind, pre = model.tokenizer_setting("model"), model.tokenizer_setting("pre")
    vocab, scores = {token: id for id, token in enumerate(tokens)}, model.tokenizer_setting("scores", ())
    merges = [split_merge(merge) for merge in model.tokenizer_setting("merges", ())]
    if kind == "gpt2":
        backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=pre in _TAKES_WHOLE_WORDS))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in WORD_PATTERNS.get(pre, (_LLAMA3,))]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
        return backend
    if kind in ("llama", "gemma4"):
        merges = merges if kind == "gemma4" else _merges_by_score(vocab, scores)
        backend = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
        prefix = [normalizers.Prepend(SPACE)] if model.tokenizer_setting("add_space_prefix", kind == "llama") else []
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", len(prefix))])
        return backend
    if kind == "t5":
        unknown = model.tokenizer_setting("unknown_token_id", 2)
        backend = Tokenizer(models.Unigram(list(zip(tokens, scores, strict=False)), unknown))
        if table := model.tokenizer_setting("precompiled_charsmap"):
            backend.normalizer = normalizers.Precompiled(bytes(byte & 255 for byte in table))
        scheme = "always" if model.tokenizer_setting("add_space_prefix") else "never"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
        backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
        return backend
    raise SurgeryError(f"its tokenizer.ggml.model is {kind}, and logitsurgery knows gpt2, llama, gemma4 and t5.")


def split_merge(merge: str) -> tuple[str, str]:
    """The two parts of a BPE merge. The first part may itself start with a space."""
    at = merge.index(" ", 1)
    return merge[:at], merge[at + 1 :]


def _merges_by_score(vocab: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """BPE merges that act like SentencePiece, which joins any two neighbours that spell a token, best score first."""
    merges = []
    for token in sorted(vocab, key=lambda token: -scores[vocab[token]]):
        splits = ((token[:at], token[at:]) for at in range(len(token) - 1, 0, -1))
        merges += [(left, right) for left, right in splits if left in vocab and right in vocab]
    return merges
