"""Asks one server a batch of logged requests, and times it."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from logitsurgery.surgery.inference.server import RequestRefused, Server
from logitsurgery.surgery.replay.log import LoggedRequest


@dataclass(frozen=True)
class Answer:
    text: str  # Every choice's reasoning, text, tool calls and reason for ending; or else the refusal.
    tokens: int = 0
    is_refusal: bool = False


def ask_all(server: Server, requests: Sequence[LoggedRequest], concurrency: int) -> tuple[list[Answer], float]:
    """The answers, and the seconds that they took together."""
    pool, start = ThreadPoolExecutor(concurrency), time.perf_counter()
    try:
        return list(pool.map(partial(_ask, server), requests)), time.perf_counter() - start
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _ask(server: Server, request: LoggedRequest) -> Answer:
    try:
        return server.forward(request.path, request.body, _read)
    except RequestRefused as refusal:
        return Answer(str(refusal), is_refusal=True)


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
