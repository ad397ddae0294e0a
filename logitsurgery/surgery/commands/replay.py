"""`replay`: send a log of requests to a stock and a changed server, and compare their answers and their speed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.inference.served_head import ServedHead
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.options.fields import part_of, takes
from logitsurgery.surgery.options.measuring import ReplayOptions
from logitsurgery.surgery.replay.answers import Answer, ask_all
from logitsurgery.surgery.replay.log import LoggedRequest, read_log

_REQUESTS_A_TURN = 4  # A server gets this many requests for each one that runs at a time, and then the other does.


@dataclass(frozen=True)
class ReplayedServer:
    url: str
    head: ServedHead
    tokens: int  # The number of tokens in the server's answers.
    seconds: float
    tokens_per_s: float


@dataclass(frozen=True)
class Difference:
    line: int  # The request's line in the log.
    sampled: bool  # Two right servers may sample differently, so such a difference fails nothing.
    shared: str  # Both answers start with this text.
    stock: str
    changed: str


@dataclass(frozen=True)
class ReplayResult(Readable):
    passed: bool
    requests: int
    greedy_requests: int  # The verdict rests on these. Those that both servers refused are not among them.
    refused: int  # The number of requests that both servers refused.
    differences: list[Difference]
    stock: ReplayedServer
    changed: ReplayedServer
    warnings: list[str]


@takes(ReplayOptions)
def replay(options: ReplayOptions) -> ReplayResult:
    """Send the requests in `log` to two URLs, which take turns. Greedy answers that differ set `passed` false."""
    refuse_any(
        (
            options.concurrency < 1 or (options.limit is not None and options.limit < 1),
            "--concurrency and --limit must be 1 or more.",
        ),
        (
            not 0 <= options.max_different <= 1,
            f"--max-different {options.max_different} must be a fraction, like 0 or 0.01.",
        ),
    )
    reading = part_of(options, ReadOptions)
    requests, warnings = _read(Path(os.path.expanduser(options.log)), reading, options.limit, options.greedy)
    servers = [Server(url, uses_proxy=False) for url in (options.stock, options.changed)]
    refuse_any((servers[0].url == servers[1].url, "--stock and --changed name the same server."))
    answers, replayed = _send(servers, requests, options.concurrency)
    answered = [
        pair for pair in zip(requests, *answers, strict=True) if not (pair[1].is_refusal and pair[2].is_refusal)
    ]
    differences = [_difference(request, old, new) for request, old, new in answered if old.text != new.text]
    greedy_requests = sum(not _may_differ(*pair) for pair in answered)
    if refused := len(requests) - len(answered):
        first = next(old for old, new in zip(*answers, strict=True) if old.is_refusal and new.is_refusal)
        warnings.append(f"Both servers refused {refused:,} requests. The first: {first.text}")
    if not greedy_requests:
        warnings.append(
            "No greedy request was answered, so nothing shows that the answers are the same. Pass --greedy."
        )
    if replayed[0].head.kind not in ("stock", "unknown") or replayed[1].head.kind == "stock":
        warnings.append(f"The servers may be mixed up. --stock: {replayed[0].head} --changed: {replayed[1].head}")
    if fault := replayed[1].head.fault():
        warnings.append(fault)
    failures = sum(not one.sampled for one in differences)
    is_alike = greedy_requests > 0 and failures <= options.max_different * greedy_requests
    passed = is_alike and not replayed[1].head.audit_mismatches
    return ReplayResult(
        passed, len(requests), greedy_requests, refused, differences, replayed[0], replayed[1], warnings
    )


def _read(path: Path, reading: ReadOptions, limit: int | None, greedy: bool) -> tuple[list[LoggedRequest], list[str]]:
    """All of the log is read before anything is sent. A request with no seed gets one, so both servers sample alike."""
    requests: list[LoggedRequest] = []
    problems = []
    for found in read_log(path, reading.encoding):
        if isinstance(found, str):
            refuse_any((not reading.skip_bad_records, f"{found}. To go on without it, pass --skip-bad-records."))
            problems.append(found)
            continue
        seed = found.body.get("seed")
        body = found.body | {"seed": len(requests) if seed is None else seed}
        requests.append(replace(found, body=body | {"temperature": 0, "n": 1} if greedy else body))
        if len(requests) == limit:
            break
    if not requests:
        raise SurgeryError(f"{path} holds no request." + (f" {problems[0]}." if problems else ""))
    return requests, [f"Skipped {len(problems):,} bad records. The first: {problems[0]}."] if problems else []


def _send(
    servers: Sequence[Server], requests: list[LoggedRequest], concurrency: int
) -> tuple[list[list[Answer]], list[ReplayedServer]]:
    answers: list[list[Answer]] = [[], []]
    seconds, before, size = [0.0, 0.0], [server.head() for server in servers], _REQUESTS_A_TURN * concurrency
    with progress("Replaying", "answers", 2 * len(requests)) as advance:
        for turn, start in enumerate(range(0, len(requests), size)):
            for side in (turn % 2, 1 - turn % 2):
                some, taken = ask_all(servers[side], requests[start : start + size], concurrency)
                answers[side] += some
                seconds[side] += taken
                advance(len(some))
    tokens = [sum(answer.tokens for answer in side) for side in answers]
    return answers, [
        ReplayedServer(server.url, server.head().since(head), count, taken, count / taken)
        for server, head, count, taken in zip(servers, before, tokens, seconds, strict=True)
    ]


def _difference(request: LoggedRequest, stock: Answer, changed: Answer) -> Difference:
    shared = os.path.commonprefix([stock.text, changed.text])  # noqa: RUF071 (these are texts, not paths)
    rests = stock.text[len(shared) :], changed.text[len(shared) :]
    return Difference(request.line, _may_differ(request, stock, changed), shared, *rests)


def _may_differ(request: LoggedRequest, stock: Answer, changed: Answer) -> bool:
    """A request that only one server refuses is judged as a greedy one is."""
    return request.is_sampled and stock.is_refusal == changed.is_refusal
