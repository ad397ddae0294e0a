"""The tokens that some program knows by their text: an engine, a chat template, a processor or the model's own code.

The tokenizer may list such a token as an ordinary token, so no other rule would keep it.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.trim.settings import settings_in

# llama.cpp 1.0 and the processors of transformers 5 look up only tokens that match TAG or are in _ODD_TAGS.
TAG = re.compile(r"[\N{LOWER ONE EIGHTH BLOCK}_ ]?(?:<(?=.*\w).+>|\[(?=.*[A-Za-z]).+\]|\|[A-Z_]+\|)")
_ODD_TAGS = ("[e~[", '<rfl:parameter name="')
SPARE_TAG = re.compile(r"(?i).*(unused|reserved|extra|pad|placeholder|dummy|special|control|<0x)\D*[0-9a-f]*\d.*")


def tokens_known_by_text(checkpoint: Checkpoint, vocabulary: Vocabulary, settings: list[dict[str, Any]]) -> set[int]:
    """The ids of tokens that are looked up by text. `settings` are the model's configs, or its GGUF file's fields."""
    templates = f"{vocabulary.tokenizer.chat_template}{vocabulary.processor_template}"
    named = {*_ODD_TAGS, *(text for path in code_of(checkpoint) for text in _strings_in(path))}
    for key, value in (setting for config in settings for setting in settings_in(config)):
        if "token" in key and not key.startswith("tokenizer.ggml."):
            named.update(one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str))
    tokens = {
        token
        for token, piece in vocabulary.pieces.items()
        if piece in named or (TAG.fullmatch(piece) and (piece in templates or not SPARE_TAG.fullmatch(piece)))
    }
    return tokens | set(vocabulary.encode("\n\n"))  # llama.cpp ends a row of image tiles with a blank line.


def rows_for_processor(checkpoint: Checkpoint, vocabulary: Vocabulary) -> set[int]:
    """The rows after the tokenizer's last id, if a processor may add tokens as it loads: those tokens get these ids."""
    adds_tokens = any(re.search(rb"\.add_(special_)?tokens\(", path.read_bytes()) for path in code_of(checkpoint))
    return set(range(len(vocabulary.tokenizer), vocabulary.size)) if adds_tokens else set()


def code_of(checkpoint: Checkpoint) -> list[Path]:
    """The model's own Python files but for its config class, and the source of its processor in transformers."""
    import transformers
    from transformers.models.auto.configuration_auto import model_type_to_module_name

    paths = [checkpoint.folder / name for name in checkpoint.files if re.fullmatch(r"(?!config)\w+\.py", name)]
    if any(name.endswith("processor_config.json") for name in checkpoint.files):
        module = model_type_to_module_name(str(checkpoint.config.get("model_type")))
        models = Path(transformers.__file__).with_name("models")
        paths += [path for path in sorted(models.glob("*/processing_*.py")) if path.parent.name == module]
    return paths


def _strings_in(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
