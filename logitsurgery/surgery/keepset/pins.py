"""The tokens that a keepset holds whatever their counts: those that the model needs, and those that the user names."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import regex

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset_files import TENSOR_SUFFIXES, ids_written_in, read_keepset
from logitsurgery.runtime_patch.format.limits import MAX_VOCAB, load_json
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, ids_under, stop_tokens
from logitsurgery.surgery.corpus.chat import ChatTemplate
from logitsurgery.surgery.corpus.text import read_text

# A quoted, hexadecimal or grouped number, a range, or a list that numpy has cut short.
_IDS_IN_DISGUISE = regex.compile(
    r"""(["']\d+["'][,;]?\s*)+|0x[0-9a-fA-F]+|\d+(_\d{3})+|\d+ ?(-|\.\.) ?\d+|\w*[\[(]+[\d\s,]+(\.\.\..*)?"""
)
_PRINTED_LIST = regex.compile(r"""\[["'].*["']\]""")
_NO_COMMENT = regex.compile(r"(?m)^\s*(#+|//)[^\s#]")  # Such as #include. A comment's mark has a space after it.
_ID_COLUMN = regex.compile(r"(?:^|[,;\t])\s*[0-9]+\s*(?:[,;\t]|$)")
_TOKEN_KEY = regex.compile(r".*_token_(ids?|index)")


def required_tokens(checkpoint: Checkpoint, vocabulary: Vocabulary) -> dict[str, set[int]]:
    """By reason. No id lacks a token."""
    tokenizer = vocabulary.tokenizer
    strings = checkpoint.generation_config.get("stop_strings") or []
    strings = [strings] if isinstance(strings, str) else strings
    named = ids_under(_TOKEN_KEY, [checkpoint.config, checkpoint.generation_config])
    required = {
        "stop": stop_tokens(checkpoint, vocabulary).union(*map(vocabulary.encode, strings)),
        "special": {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder, *named},
        "template": set().union(*map(vocabulary.encode, ChatTemplate(vocabulary).own_text())),
        "byte": {token for token, spelled in vocabulary.bytes_of.items() if len(spelled) == 1},
    }
    return {reason: tokens & vocabulary.pieces.keys() for reason, tokens in required.items()}


def named_tokens(items: Sequence[str | int | Path], vocabulary: Vocabulary) -> set[int]:
    """`--keep`: an id, a file, or a string. `text:` before a string stops it from being read as either."""
    tokens: set[int] = set()
    for item in items:
        if _is_file(item):
            entries, where = _file_entries(Path(str(item)), vocabulary), str(item)
        else:
            entries, where = [_entry(str(item), "--keep")], "--keep"
        for entry in entries:
            if isinstance(entry, str) and entry:
                # A word is spelled with other tokens after a space.
                tokens.update(vocabulary.encode(entry), vocabulary.encode(f" {entry}"))
            elif type(entry) is int and entry in vocabulary.pieces:
                tokens.add(entry)
            else:
                raise SurgeryError(f"{where}: {entry!r} is no token id of this model. To pin text, write text:{entry}.")
    return tokens & vocabulary.pieces.keys()


def _is_file(item: str | int | Path) -> bool:
    if not isinstance(item, str):
        return isinstance(item, Path)
    looks_like_file = regex.fullmatch(r"(?!text:).+\.(txt|json|csv|tsv|pt|npy|gz)", item)
    return bool(looks_like_file) or (not item.isdecimal() and os.path.isfile(item))


def _entry(text: str, where: str) -> str | int:
    if regex.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    if _PRINTED_LIST.fullmatch(text):
        raise SurgeryError(f"{where}: {text!r} is a list. Give each string on its own, or write text:{text}.")
    if ids_written_in(text) is not None or _IDS_IN_DISGUISE.fullmatch(text):
        raise SurgeryError(f"{where}: {text!r} could be ids or text. Give each id on its own, or write text:{text}.")
    return text.removeprefix("text:")


def _file_entries(path: Path, vocabulary: Vocabulary) -> list[Any]:
    if not path.is_file():
        raise SurgeryError(f"--keep: there is no file {path}. To pin that text itself, write text:{path}.")
    if path.suffix.lower() not in TENSOR_SUFFIXES:
        text = read_text(path)
        if not text.strip():
            raise SurgeryError(f"--keep: {path} is empty.")
        if text.count("\n") > MAX_VOCAB:
            raise SurgeryError(f"--keep: {path} has more than the limit of {MAX_VOCAB:,} lines.")
        try:
            stored = load_json(text, path)
        except SurgeryError:
            stored = None
        if isinstance(stored, list):
            return [entry for group in stored for entry in (group if isinstance(group, list) else [group])]
        has_text = _NO_COMMENT.search(text) or ids_written_in(text) is None
        if has_text and not isinstance(stored, dict) and ".json" not in path.name.lower():
            return _line_entries(path, text)
    return list(read_keepset(path, vocabulary.size, vocabulary).keep_ids)


def _line_entries(path: Path, text: str) -> list[str | int]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    rows = [line for line in lines[1:] or lines if regex.search("[,;\t]", line) and not line.startswith("text:")]
    has_ids = len(rows) >= len(lines) - 1 and all(map(_ID_COLUMN.search, rows))
    if rows and (has_ids or path.suffix.lower() in (".csv", ".tsv")):
        raise SurgeryError(
            f"--keep: {path} is a table, whose rows would be pinned as text. Save only its column of ids or of "
            "strings, or write text: before each line that is meant as text."
        )
    below_header = lines[len(lines) > 2 :]
    starts_with_ids = all(regex.match(r"\d+[\s:=]", line) for line in below_header)
    if starts_with_ids or (
        len(lines) > 1 and all(regex.fullmatch(r"(?!text:).*[\s:=]\d+", one) for one in below_header)
    ):
        raise SurgeryError(
            f"--keep: each line of {path} starts or ends with a number, so it may list ids beside their tokens. Save "
            "only the ids, or write text: before each line that is meant as text."
        )
    if path.suffix.lower() == ".csv":
        lines = [",".join(row) for row in csv.reader(lines)]
    return [_entry(line, str(path)) for line in lines]


def script_tokens(script: str, vocabulary: Vocabulary) -> set[int]:
    """Tokens that hold a character of a Unicode script, and the fragments that spell its other characters."""
    try:
        letter = regex.compile(rf"\p{{Script={script if regex.fullmatch('[A-Za-z_ ]+', script) else '?'}}}")
    except regex.error as error:
        raise SurgeryError(
            f"--keep-script {script} is no Unicode script. English and Spanish are written in Latin. Others are "
            "Cyrillic, Greek, Arabic, Han, Hiragana and Hangul."
        ) from error
    spelled = vocabulary.bytes_of
    tokens = {token for token in spelled if letter.search(spelled[token].decode(errors="ignore"))}
    characters = letter.findall("".join(map(chr, (*range(0xD800), *range(0xE000, 0x10000)))))
    texts = [space + character for character in characters for space in ("", " ")]
    for encoding in vocabulary.backend.encode_batch_fast(texts, add_special_tokens=False):
        tokens.update(encoding.ids)
    return tokens & spelled.keys()


def common_tokens(vocabulary: Vocabulary) -> set[int]:
    """What text in any script needs too: tokens of only digits, spaces, punctuation, symbols and stray bytes."""
    common = regex.compile(r"[\p{Script=Common}\p{Script=Inherited}]*")
    return {
        token for token, spelled in vocabulary.bytes_of.items() if common.fullmatch(spelled.decode(errors="ignore"))
    }
