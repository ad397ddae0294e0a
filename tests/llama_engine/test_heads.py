"""Each type of head and each kind of model, adapters, and samplers in the graph."""

import subprocess

import pytest

from tests import tiny_gguf
from tests.llama_engine.kinds import STEPS, ask
from tests.llama_engine.release import PROMPT, build_library

NAMES = ("default", "greedy", "a repetition penalty", "n_probs")


def compare(llama, model, *flags, names=NAMES, **variables):
    """Returns the launched server, which has stopped."""
    answers = []
    for start in (llama.stock(model, *flags), llama.launched(model, *flags, **variables)):
        with start as server:
            answers.append([ask(server, name) for name in names])
    assert answers[0] == answers[1]
    return server


def assert_screened(server):
    assert server.counts["screened"] == 3 * STEPS - 1 and server.counts["caller"] == STEPS


TYPES = "F32 F16 BF16 Q8_0 Q6_K Q5_K Q5_1 Q5_0 Q4_K Q4_1 Q4_0 IQ4_NL IQ4_XS Q3_K IQ3_S Q2_K MXFP4"


@pytest.mark.parametrize(
    ("head_type", "tied"), [*((one, False) for one in TYPES.split()), ("Q4_0", True), ("F16", True)]
)
def test_each_type(llama, head_type, tied):
    """Whether llama.cpp repacks a head depends on the build and the processor."""
    server = compare(llama, llama.model("llama", head_type, tied), LOGITSURGERY_AUDIT="1")
    assert_screened(server)
    assert f"which is in {head_type}".lower() in server.lines[0].lower() and " 0 mismatches" in server.lines[-1]


def test_a_type_that_only_the_engine_can_expand(llama):
    if llama.name == "b9222":
        pytest.skip("b9222 has no Q2_0")
    model = llama.model(head_type="Q2_0")
    with llama.stock(model) as stock, llama.launched(model) as server:
        server.await_screen(lambda: ask(server, "greedy"))
        assert ask(server, "default") == ask(stock, "default")
    assert server.counts["screened"] >= STEPS - 1


@pytest.mark.parametrize("architecture", ["granite", "gemma2", "qwen35"])
def test_a_scale_a_soft_cap_and_a_hybrid(llama, architecture):
    assert_screened(compare(llama, llama.model(architecture, tied=architecture == "gemma2"), LOGITSURGERY_AUDIT="1"))


def test_a_split_file(llama, tmp_path):
    split = [llama.program("llama-gguf-split"), "--split-max-tensors", "5", "--no-tensor-first-split"]
    subprocess.run([*split, llama.model(seed=3), tmp_path / "part"], check=True, capture_output=True)
    first, *others = sorted(tmp_path.glob("part-*.gguf"))
    assert len(others) > 3
    assert_screened(compare(llama, first))


@pytest.mark.parametrize("head_type", ["Q6_K", "Q4_0"])
def test_a_model_that_is_not_mapped(llama, head_type):
    flags = ["--no-mmap"] if llama.name == "b9222" else ["--load-mode", "none"]
    assert_screened(compare(llama, llama.model(head_type=head_type), *flags))


def test_a_bias_runs_as_stock(llama):
    assert compare(llama, llama.model("phi2")).counts.keys() == {"graph"}


def test_an_adapter_on_the_body(llama, tmp_path):
    adapter = tiny_gguf.write_adapter(tmp_path / "lora.gguf", "blk.0.ffn_up.weight")
    assert_screened(compare(llama, llama.model(), "--lora", adapter))


def test_an_adapter_on_the_head_for_one_request(llama, tmp_path):
    flags = ("--lora", tiny_gguf.write_adapter(tmp_path / "lora.gguf", "output.weight"))
    answers = []
    for start in (llama.stock, llama.launched):
        with start(llama.model(), *flags) as server:
            scales = [[{"id": 0, "scale": scale}] for scale in (0, 1, 0)]
            answers.append([server.complete(prompt=PROMPT, n_predict=STEPS, lora=scale) for scale in scales])
    assert answers[0] == answers[1] and answers[0][0] != answers[0][1]
    assert server.counts["graph"] >= STEPS and server.counts["screened"] == 2 * STEPS - 1


def test_embeddings(llama):
    answers = []
    for start in (llama.stock, llama.launched):
        with start(llama.model(), "--embeddings", "--pooling", "mean") as server:
            ask(server, "default")
            answers.append([server.post("/embedding", {"content": PROMPT[:length]}) for length in (3, 12)])
    assert answers[0] == answers[1] and len(answers[0][0][0]["embedding"][0]) == tiny_gguf.HIDDEN


def test_samplers_in_the_graph(llama):
    names = ("default", "greedy", "a bias", "no cut-off", "a grammar", "n_probs", "default")
    counts = compare(llama, llama.model(), "--backend-sampling", names=names).counts
    assert counts["screened"] >= 3 * STEPS and counts["graph"] >= STEPS


def test_rows_that_tie(llama, tmp_path):
    def double_rows(tensors):
        tensors["output.weight"][1::2] = tensors["output.weight"][::2]

    model = tiny_gguf.write(tmp_path / "ties.gguf", edit=double_rows)
    assert compare(llama, model, names=["default"]).counts["tie"] == STEPS - 1
    library = build_library(tmp_path, changes=[("head.c", "if (best[place] == best[place - 1]) return false;", ";")])
    with llama.stock(model) as stock, llama.preloaded(library, model) as unguarded:
        assert ask(unguarded, "default") != ask(stock, "default")


def test_a_wrong_product_fails_the_first_audit(llama, tmp_path):
    library = build_library(tmp_path, changes=[("head.c", "values[at] = job->", "values[at] = 1.001f * job->")])
    with llama.stock(llama.model()) as stock, llama.preloaded(library, llama.model()) as server:
        assert ask(server, "default") == ask(stock, "default")
    assert server.counts["mismatch"] == STEPS - 1 and any("1 mismatches" in line for line in server.lines)


def test_a_limit_on_the_batch(llama):
    assert compare(llama, llama.model(), LOGITSURGERY_MAX_STATES="0").counts.keys() == {"batch"}


def test_a_screen_that_is_slower_steps_aside(llama, tmp_path):
    library = build_library(
        tmp_path, changes=[("head.c", "screen_seconds += seconds_now()", "screen_seconds += 1e6 + seconds_now()")]
    )
    with (
        llama.stock(llama.model()) as stock,
        llama.preloaded(library, llama.model(), LOGITSURGERY_MAX_STATES="") as server,
    ):
        assert ask(server, "default") == ask(stock, "default")
    assert server.counts["slower"] >= STEPS - 12 and sum("is no faster" in line for line in server.lines) == 1
