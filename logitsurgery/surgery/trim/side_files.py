"""A trimmed folder's files other than its weights. Only files whose contents are understood are carried over."""

import ast
import inspect
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.card import CARD
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.sentencepiece_model import FILE as SENTENCEPIECE
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.io.storage import read_json_object
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.trim.named import code_of
from logitsurgery.surgery.trim.sentencepiece import trimmed_sentencepiece
from logitsurgery.surgery.trim.settings import Renumbering, with_defaults
from logitsurgery.surgery.trim.tokenizer import trimmed_definition

_SETTINGS = re.compile(
    r"(generation|tokenizer|(\w+_)?(pre)?processor|quant|quantize|hf_quant)_config\.json"
    r"|special_tokens_map\.json|chat_template\.json"
)
_HOLDS_NO_IDS = re.compile(
    r"(?i)(.*/)?((licen[cs]e|notice|copying|use_policy)[^/]*|[^/]+\.(md|jinja|py|png|jpe?g|gif|svg|pdf|safetensors))"
)


@dataclass(frozen=True)
class SideFiles:
    config: dict[str, Any]
    rewritten: dict[str, bytes]  # The key is the file's name.
    copied: list[str]
    left_out: list[str]


def settings_files(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """Every config that may name a token, by file name. `config.json` has its class's defaults filled in."""
    names = filter(_SETTINGS.fullmatch, checkpoint.files)
    configs = {name: read_json_object(checkpoint.folder / name) for name in names}
    return {**configs, "config.json": checkpoint.hf_config.to_dict() if checkpoint.hf_config else checkpoint.config}


def renumbered_settings(checkpoint: Checkpoint, vocabulary: Vocabulary, ids: IdMap) -> dict[str, dict[str, Any]]:
    """The configs of `settings_files`, with the trimmed model's ids."""
    added = vocabulary.tokenizer.added_tokens_decoder.keys()
    return {name: _renumbered(one, Renumbering(ids, added, name)) for name, one in settings_files(checkpoint).items()}


def trimmed_side_files(checkpoint: Checkpoint, vocabulary: Vocabulary, ids: IdMap) -> SideFiles:
    added = vocabulary.tokenizer.added_tokens_decoder.keys()
    before, after = settings_files(checkpoint), renumbered_settings(checkpoint, vocabulary, ids)
    stated = Renumbering(ids, added, "config.json").config(checkpoint.config)
    config = with_defaults(stated, before.pop("config.json"), after.pop("config.json"))
    changed = {name: settings for name, settings in after.items() if settings != before[name]}
    if "added_tokens.json" in checkpoint.files:
        tokens = read_json_object(checkpoint.folder / "added_tokens.json")
        changed["added_tokens.json"] = {piece: ids.new(token) for piece, token in tokens.items()}
    rewritten = {name: json.dumps(settings, indent=2).encode() + b"\n" for name, settings in changed.items()}

    path = checkpoint.folder / "tokenizer.json"
    definition = trimmed_definition(read_json_object(path) if path.exists() else vocabulary.definition, ids)
    rewritten[path.name] = json.dumps(definition, ensure_ascii=False).encode()
    if checkpoint.sentencepiece:
        rewritten[SENTENCEPIECE] = trimmed_sentencepiece(checkpoint, vocabulary, ids)
    others = [name for name in checkpoint.companions if name not in (*rewritten, "config.json", CARD)]
    copied = [name for name in others if name in after or _HOLDS_NO_IDS.fullmatch(name)]
    return SideFiles(config, rewritten, copied, [name for name in others if name not in copied])


def _renumbered(config: dict[str, Any], renumbering: Renumbering) -> dict[str, Any]:
    renumbered = renumbering.config(config)
    if added := config.get("added_tokens_decoder"):
        renumbered["added_tokens_decoder"] = {str(renumbering.ids.new(int(id))): added[id] for id in added}
    return renumbered


def refuse_ids_in_code(checkpoint: Checkpoint, model: Any, vocabulary: Vocabulary, ids: IdMap) -> None:
    """Refuse a model whose code names a special token by a number that would change."""
    moved = {token for token in vocabulary.tokenizer.added_tokens_decoder if ids.new(token) != token}
    # A config class's defaults don't count, because the new config states each of them.
    paths = set(code_of(checkpoint))
    modules = {type(part).__module__ for part in model.modules()}
    paths |= {Path(inspect.getfile(sys.modules[name])) for name in modules if ".modeling_" in name}
    for path in sorted(paths):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and type(node.value) is int and node.value in moved:
                if _is_round(node.value):
                    continue
                raise SurgeryError(
                    f"Can't trim {checkpoint.name}: line {node.lineno} of {path.name} has the number {node.value}, "
                    f"which is the id of {vocabulary.text(node.value)!r}. Rescue and pruning keep every id as it is."
                )


def _is_round(number: int) -> bool:
    """Whether `number` is a power of 2 or 10. In a model's code that is a size or a RoPE base, not a token id."""
    return number & (number - 1) == 0 or str(number).rstrip("0") == "1"
