"""Reads the requests in a log. Only their bodies are used, never a logged address, header or API key."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.corpus.files import read_records
from logitsurgery.surgery.corpus.json_files import parse_json
from logitsurgery.surgery.corpus.messages import is_conversation
from logitsurgery.surgery.corpus.records import Notice, Unreadable

_WRAPPERS = ("body", "request", "request_body")
_NOT_SENT = re.compile(
    r"(?i)stream(_options)?|api_base|base_url|metadata|response|.*(api.?key|authorization|headers).*"
)


@dataclass(frozen=True)
class LoggedRequest:
    line: int
    body: dict[str, Any]

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if "messages" in self.body else "/v1/completions"

    @property
    def is_sampled(self) -> bool:
        return self.body.get("temperature") != 0 and self.body.get("top_k") != 1


def read_log(path: Path, encoding: str | None) -> Iterator[LoggedRequest | str]:
    """Each request, or what is wrong with a record."""
    if str(path) != "-" and not path.exists():
        raise SurgeryError(f"There is no file {path}.")
    for line, record in read_records(path, encoding, ("messages", "prompt", *_WRAPPERS).__contains__):
        if isinstance(record, Unreadable):
            yield f"{path}, line {line}: {record.reason}"
        elif (body := _body_of(record)) is not None:
            yield LoggedRequest(line, {key: value for key, value in body.items() if not _NOT_SENT.fullmatch(key)})
        elif not isinstance(record, Notice):
            yield f"{path}, line {line}: this is no request with messages or a prompt, by itself or under {_WRAPPERS}"


def _body_of(record: Any) -> dict[str, Any] | None:
    if isinstance(record, list) and is_conversation(record):
        return {"messages": record}
    if not isinstance(record, dict):
        return None
    is_request = isinstance(record.get("messages"), list) or isinstance(record.get("prompt"), str | list)
    inner = (parse_json(value) if isinstance(value, str) else value for value in map(record.get, _WRAPPERS))
    # A gateway's row may repeat the messages beside the request, which has the settings too.
    return next(filter(None, map(_body_of, inner)), record if is_request else None)
