"""Draft models and MTP layers use the screen, and so does the target that checks their drafts."""

import pytest

from tests import tiny_gguf
from tests.llama_engine.kinds import ask
from tests.llama_engine.server import counts_in

NAMES = ("default", "greedy", "a repetition penalty", "a grammar", "mirostat")


def own_mtp_head(tensors):
    tensors[f"blk.{tiny_gguf.LAYERS}.nextn.shared_head_head.weight"] = tensors["output.weight"] * 1.5


@pytest.mark.parametrize("method", ["a draft model", "mtp", "mtp with a head of its own"])
def test_the_same_tokens_from_the_same_drafts(llama, tmp_path, method):
    if method == "a draft model":
        model, flags = llama.model(), ["--spec-type", "draft-simple", "-md", llama.model(head_type="Q8_0")]
    else:
        model, flags = llama.model("qwen35"), ["--spec-type", "draft-mtp"]
    if "own" in method:
        model = tiny_gguf.write(tmp_path / "mtp.gguf", "qwen35", edit=own_mtp_head, head_type="Q8_0")
    flags += ["--spec-draft-n-max", 3, "--spec-draft-p-min", 0]
    answers = []
    for start in (llama.stock(model, *flags), llama.launched(model, *flags, LOGITSURGERY_AUDIT="1")):
        with start as server:
            answers.append(
                [(ask(server, name), server.timings["draft_n"], server.timings["draft_n_accepted"]) for name in NAMES]
            )
    assert answers[0] == answers[1]
    contexts = counts_in(server.log)
    assert len(contexts) == 2 and all(counts["screened"] > 30 and not counts["mismatch"] for counts in contexts)
    assert sum("has a rescued head" in line for line in server.lines) == (1 if method == "mtp" else 2)
