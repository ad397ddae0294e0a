"""`replay` against real servers: a stock one, a rescued one, and one with other weights."""

import pytest

import logitsurgery
from tests import tiny

CHAT = {"messages": [{"role": "user", "content": "abc de"}], "max_tokens": 8, "model": "gpt-4o"}
LOG = [
    {"prompt": "abc", "max_tokens": 8, "temperature": 0, "stream": True},
    {"url": "http://elsewhere.invalid/v1/chat/completions", "body": {**CHAT, "temperature": 0}},
    CHAT,
    {"prompt": "a b " * 2000, "temperature": 0},  # This is too long for either server.
]


def test_the_same_answers_pass_and_others_are_shown(llama, tmp_path, cli):
    log, model = tiny.write_jsonl(tmp_path / "log.jsonl", LOG), llama.model()
    with llama.stock(model) as stock, llama.launched(model) as rescued, llama.stock(llama.model(seed=1)) as other:
        urls = [str(server.client.base_url) for server in (stock, rescued, other)]
        same = logitsurgery.replay(log, stock=urls[0], changed=urls[1], concurrency=2)
        assert same.passed and (same.requests, same.greedy_requests, same.refused, same.differences) == (4, 2, 1, [])
        assert same.stock.tokens == same.changed.tokens == 24 and same.changed.tokens_per_s > 0

        different = cli("replay", log, "--stock", urls[0], "--changed", urls[2], "--json", code=1)["differences"]
        assert [(one["line"], one["sampled"]) for one in different] == [(1, False), (2, False), (3, True)]
        assert "2 of 2 greedy" in cli("replay", log, "--stock", urls[0], "--changed", urls[2], code=1).stdout

        sampled = tiny.write_jsonl(tmp_path / "sampled.jsonl", [CHAT])
        assert not logitsurgery.replay(sampled, stock=urls[0], changed=urls[1]).passed
        assert logitsurgery.replay(sampled, stock=urls[0], changed=urls[1], greedy=True).passed
        with pytest.raises(logitsurgery.SurgeryError, match="same server"):
            logitsurgery.replay(log, stock=urls[0], changed=f"{urls[0]}/v1")
    assert rescued.counts["screened"] > 0
