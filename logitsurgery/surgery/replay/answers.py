"""Sends a batch of logged requests to one server, and times the batch."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.inference.server import RequestRefused, Server
from logitsurgery.surgery.replay.log import LoggedRequest


@dataclass(frozen=True)
class Answer:
    text: str  # Every choice's reasoning, text, tool calls and reason for ending; or else the error.
    tokens: int = 0
    is_error: bool = False
    is_outage: bool = False  # Whether the error may be the server's fault, and not the request's.


@dataclass(frozen=True)
class Turn:
    answers: list[Answer]
    seconds: float
    is_smooth: bool  # If a request failed or was retried, the time says nothing of the server's speed.


def ask_all(server: Server, requests: Sequence[LoggedRequest], concurrency: int) -> Turn:
    # This pool's threads are daemons, so Ctrl-C does not wait for a server that hangs.
    with ThreadPool(concurrency) as pool:
        retries, start = server.retries, time.perf_counter()
        answers = pool.map(partial(_ask, server), requests, chunksize=1)
        seconds = time.perf_counter() - start
    return Turn(answers, seconds, server.retries == retries and not any(answer.is_outage for answer in answers))


def _ask(server: Server, request: LoggedRequest) -> Answer:
    try:
        return server.forward(request.path, request.body, _read)
    except SurgeryError as error:
        return Answer(str(error), is_error=True, is_outage=not isinstance(error, RequestRefused))


def _read(reply: dict[str, Any]) -> Answer:
    choices = sorted(reply["choices"], key=lambda choice: choice.get("index", 0))
    return Answer("\n".join(map(_text_of, choices)), int((reply.get("usage") or {}).get("completion_tokens") or 0))


def _text_of(choice: dict[str, Any]) -> str:
    """A tool call's id is random, so it is left out."""
    message = choice.get("message") or {"content": choice["text"]}
    calls = [
        json.dumps(call["function"], ensure_ascii=False, sort_keys=True) for call in message.get("tool_calls") or ()
    ]
    parts = [message.get("reasoning") or message.get("reasoning_content"), message.get("content"), *calls]
    return "\n".join(filter(None, parts)) + f" [{choice.get('finish_reason')}]"
