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
from logitsurgery.surgery.options.fields import takes
from logitsurgery.surgery.options.measuring import ReplayOptions
from logitsurgery.surgery.replay.answers import Answer, Turn, ask_all
from logitsurgery.surgery.replay.log import LoggedRequest, read_log

_REQUESTS_A_TURN = 4  # A server gets this many requests for each one that runs at a time, and then the other does.
_FAILED_TURNS = 3  # A server that answers nothing for this many turns in a row is taken to be down.
_RANDOM_SEEDS = (None, -1, 2**32 - 1)  # llama-server picks a seed of its own for these.


@dataclass(frozen=True)
class ReplayedServer:
    url: str
    head: ServedHead
    tokens: int  # In the answers of the turns that were timed.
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
    greedy_requests: int  # The verdict rests on these. Those that neither server answered are not among them.
    refused: int  # The number of requests that neither server answered.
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
    reading = ReadOptions(skip_bad_records=options.skip_bad_records, encoding=options.encoding)
    requests, warnings = _read(Path(os.path.expanduser(options.log)), reading, options.limit, options.greedy)
    servers = [Server(url, uses_proxy=False) for url in (options.stock, options.changed)]
    refuse_any((servers[0].url == servers[1].url, "--stock and --changed name the same server."))
    before = [server.head() for server in servers]
    turns = _send(servers, requests, options.concurrency)
    timed = [pair for pair in turns if all(turn.is_smooth for turn in pair)]
    replayed = [_replayed(servers[side], before[side], [pair[side] for pair in timed or turns]) for side in (0, 1)]
    answers = ([answer for pair in turns for answer in pair[side].answers] for side in (0, 1))
    sent = list(zip(requests, *answers, strict=False))
    answered = [(request, old, new) for request, old, new in sent if not (old.is_error and new.is_error)]
    differences = [_difference(request, old, new) for request, old, new in answered if old.text != new.text]
    greedy_requests, refused = sum(not _may_differ(*pair) for pair in answered), len(sent) - len(answered)
    if refused:
        line, error = next((request.line, old.text) for request, old, new in sent if old.is_error and new.is_error)
        warnings.append(f"Neither server answered {refused:,} requests. The first is at line {line}: {error}")
    if len(sent) < len(requests):
        warnings.append(f"A server is down, so the requests from line {requests[len(sent)].line} on were not sent.")
    if len(timed) < len(turns):
        effect = "The speeds leave those out." if timed else "The speeds include the waits."
        warnings.append(f"A request failed or was retried in {len(turns) - len(timed):,} turns. {effect}")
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
    passed = is_alike and len(sent) == len(requests) and not replayed[1].head.audit_mismatches
    return ReplayResult(passed, len(sent), greedy_requests, refused, differences, replayed[0], replayed[1], warnings)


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
        body = found.body | {"seed": len(requests) if seed in _RANDOM_SEEDS else seed}
        requests.append(replace(found, body=body | {"temperature": 0, "n": 1} if greedy else body))
        if len(requests) == limit:
            break
    if not requests:
        raise SurgeryError(f"{path} holds no request." + (f" {problems[0]}." if problems else ""))
    return requests, [f"Skipped {len(problems):,} bad records. The first: {problems[0]}."] if problems else []


def _send(servers: Sequence[Server], requests: list[LoggedRequest], concurrency: int) -> list[list[Turn]]:
    """Each turn of the stock server, with the changed one's for the same requests."""
    turns: list[list[Turn]] = []
    size, failed_in_a_row = _REQUESTS_A_TURN * concurrency, 0
    with progress("Replaying", "answers", 2 * len(requests)) as advance:
        for start in range(0, len(requests), size):
            some, first = requests[start : start + size], len(turns) % 2
            by_side = {side: ask_all(servers[side], some, concurrency) for side in (first, 1 - first)}
            turns.append([by_side[0], by_side[1]])
            advance(2 * len(some))
            has_failed = any(all(answer.is_outage for answer in turn.answers) for turn in turns[-1])
            failed_in_a_row = failed_in_a_row + 1 if has_failed else 0
            if failed_in_a_row == _FAILED_TURNS:
                break
    return turns


def _replayed(server: Server, head_before: ServedHead, turns: list[Turn]) -> ReplayedServer:
    tokens = sum(answer.tokens for turn in turns for answer in turn.answers)
    seconds = sum(turn.seconds for turn in turns)
    return ReplayedServer(server.url, server.head().since(head_before), tokens, seconds, tokens / seconds)


def _difference(request: LoggedRequest, stock: Answer, changed: Answer) -> Difference:
    shared = os.path.commonprefix([stock.text, changed.text])  # noqa: RUF071 (these are texts, not paths)
    rests = stock.text[len(shared) :], changed.text[len(shared) :]
    return Difference(request.line, _may_differ(request, stock, changed), shared, *rests)


def _may_differ(request: LoggedRequest, stock: Answer, changed: Answer) -> bool:
    """A request that only one server answers is judged as a greedy one is."""
    return request.is_sampled and stock.is_error == changed.is_error
