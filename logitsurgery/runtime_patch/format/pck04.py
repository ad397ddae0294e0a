"""Checkpoints pruned by PCK-04, which carry no marker: `PCK04_KEEPSET` names their keepset."""

import os
from itertools import pairwise
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.config import setting
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.limits import MAX_SMALL_FILE, load_json, read_limited
from logitsurgery.runtime_patch.format.marker import Marker, read_marker

VARIABLE = "PCK04_KEEPSET"


def find_marker(config: Any, files: ModelFiles) -> Marker | None:
    """A checkpoint's own marker; or else PCK-04's keepset, if the stored head has exactly its number of rows."""
    marker = read_marker(config, files.model)
    path = os.environ.get(VARIABLE)
    if marker or not path:
        return marker
    vocab = getattr(config.get_text_config(), "vocab_size", None)
    stored = files.first_rows("lm_head", 1)
    if vocab is None or stored is None or stored[0] >= vocab or setting(config, "draft_vocab_size"):
        return None
    try:
        keepset = load_json(read_limited(Path(path), MAX_SMALL_FILE), path)
        ids = tuple(keepset.get("keep_ids") or keepset["kept_ids"])
        full_vocab = keepset.get("full_vocab") or keepset["vocab_size"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SurgeryError(f"{VARIABLE}={path} is no JSON file with keep_ids and full_vocab: {error!r}") from error
    if len(ids) != stored[0]:
        return None
    if full_vocab != vocab:
        raise SurgeryError(f"{VARIABLE}={path} is for a vocabulary of {full_vocab}, but {files.model} has {vocab}.")
    if any(type(token) is not int for token in ids) or any(a >= b for a, b in pairwise((-1, *ids, vocab))):
        raise SurgeryError(
            f"The ids in {VARIABLE}={path} must be ascending, distinct and below {vocab}: "
            "otherwise nothing says which row of the head is which token."
        )
    return Marker(ids, vocab)
