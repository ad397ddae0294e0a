"""Trims the definition in a `tokenizer.json`, and checks a trimmed tokenizer against its source."""

import copy
import re
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.chat import ChatTemplate
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.keepset.pieces import merge_parts
from logitsurgery.surgery.trim.ids import IdMap

_SAMPLES = (
    "The naïve parser read 1,024 tokens, and didn't stop.",
    'def main():\n\tprint({"city": "Albuquerque"})\r\n\n        return  0 ',
    "¿Dónde está el niño? Größe, Việt Nam, Привет, Ελλάδα, שלום, مرحبا, नमस्ते, สวัสดี, 世界, こんにちは, 한국 🙂",
    "".join(map(chr, range(0x250))),
)
_SAMPLED_TOKENS = 2000


def trimmed_definition(definition: dict[str, Any], ids: IdMap) -> dict[str, Any]:
    model = dict(definition["model"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {piece: ids.new(token) for piece, token in model["vocab"].items() if token in ids}
        model["merges"] = [merge for merge in model["merges"] if keeps_merge(merge, model["vocab"])]
    else:
        model["vocab"] = [entry for token, entry in enumerate(model["vocab"]) if token in ids]
        if model.get("unk_id") is not None:
            model["unk_id"] = ids.new(model["unk_id"])
    trimmed = {**definition, "model": model}
    trimmed["added_tokens"] = [{**token, "id": ids.new(token["id"])} for token in definition.get("added_tokens", ())]
    if definition.get("padding"):
        trimmed["padding"] = {**definition["padding"], "pad_id": ids.new(definition["padding"]["pad_id"])}
    if definition.get("post_processor"):
        trimmed["post_processor"] = _post_processor(definition["post_processor"], ids)
    return trimmed


def keeps_merge(merge: str | list[str], kept: Any) -> bool:
    left, right = merge_parts(merge)
    return left in kept and right in kept and left + right in kept


def _post_processor(processor: dict[str, Any], ids: IdMap) -> dict[str, Any]:
    processor, kind = copy.deepcopy(processor), processor["type"]
    if kind == "Sequence":
        processor["processors"] = [_post_processor(inner, ids) for inner in processor["processors"]]
    elif kind == "TemplateProcessing":
        for special in processor["special_tokens"].values():
            special["ids"] = list(map(ids.new, special["ids"]))
    elif kind in ("BertProcessing", "RobertaProcessing"):
        for role in ("cls", "sep"):
            processor[role][1] = ids.new(processor[role][1])
    elif kind != "ByteLevel":
        raise SurgeryError(f"Can't trim: the tokenizer's post-processor is {kind}, which may hold token ids.")
    return processor


@stage("Checking the trimmed tokenizer")
def tokenizer_fault(source: Vocabulary, trimmed: Vocabulary, ids: IdMap) -> str | None:
    """The first way in which `trimmed` differs from what trimming `source` should give, or None."""
    expected = {piece: ids.new(token) for piece, token in source.tokenizer.get_vocab().items() if token in ids}
    found = trimmed.tokenizer.get_vocab()
    if found != expected:
        piece = min(piece for piece in found.keys() | expected.keys() if found.get(piece) != expected.get(piece))
        return f"the token {piece!r} has the id {found.get(piece)}, where it should have {expected.get(piece)}"
    is_same_form = type(source.checkpoint) is type(trimmed.checkpoint)  # A GGUF file names fewer special tokens.
    if is_same_form and trimmed.tokenizer.special_tokens_map != source.tokenizer.special_tokens_map:
        return "its special tokens differ from the source's"
    template_text = ChatTemplate(source).own_text()
    is_other_template = is_same_form and source.tokenizer.chat_template != trimmed.tokenizer.chat_template
    if is_other_template or _without_figures(template_text) != _without_figures(ChatTemplate(trimmed).own_text()):
        return "its chat template is not the source's"
    tokens = list(source.pieces)[:: max(1, len(source.pieces) // _SAMPLED_TOKENS)]
    texts = [*_SAMPLES, *template_text, *map(source.text, [*tokens, *ids.kept])]
    cuts = (vocabulary.backend.encode_batch_fast(texts) for vocabulary in (source, trimmed))
    for text, before, after in zip(texts, *cuts, strict=True):
        as_old_ids = list(map(ids.old, after.ids))
        if source.spell(as_old_ids) != source.spell(before.ids):
            return f"it can't spell {text[:80]!r}"
        if as_old_ids != before.ids and all(token in ids for token in before.ids):
            return f"it cuts {text[:80]!r} otherwise, though all its tokens are kept"
        is_comparable = is_same_form and as_old_ids == before.ids
        if is_comparable and trimmed.backend.decode(after.ids) != source.backend.decode(before.ids):
            return f"it decodes {text[:80]!r} otherwise"
    return None


def _without_figures(texts: list[str]) -> list[str]:
    """The texts without their digits, since a chat template may write the time of day."""
    return [re.sub(r"\d+", "", text) for text in texts]


def check_tokenizer(source: Vocabulary, trimmed: Vocabulary, ids: IdMap) -> None:
    if fault := tokenizer_fault(source, trimmed, ids):
        raise SurgeryError(f"The trimmed tokenizer fails its check: {fault}. Nothing was written.")
