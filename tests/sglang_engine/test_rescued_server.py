"""`LOGITSURGERY_RESCUE=1` in a whole server: each kind of request gets the stock server's answer."""

import json
import re
import secrets
import sys
from pathlib import Path

import httpx
import pytest
from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

from tests import tiny
from tests.bare_install import bare_python
from tests.served_metrics import check_rescue_series, samples_of, total
from tests.sglang_engine.server import serve
from tests.sglang_engine.test_server import post

ADMIN_KEY = secrets.token_hex()
FLAGS = ("--constrained-json-disable-any-whitespace", "--admin-api-key", ADMIN_KEY, "--enable-custom-logit-processor")
FLAGS += ("--disable-radix-cache", "--enable-metrics")
RESCUE = {"LOGITSURGERY_RESCUE": "1", "LOGITSURGERY_AUDIT": "1"}
TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
PROMPTS = [[1, *range(600 + 30 * index, 630 + 30 * index)] for index in range(3)]
FEW, MOST = list(range(700, 724)), [token for token in range(3, tiny.VOCAB) if token % 40]
SCHEMA = {"type": "object", "properties": {"ñ": {"type": "string", "pattern": "^[QXZJ]{6}$"}}, "required": ["ñ"]}
SEEDED = {"temperature": 3, "sampling_seed": 5}
# Each has its sampling parameters, and the rest of its request.
SCREENED = {
    "greedy": ({}, {}),
    "logit_bias": ({"logit_bias": dict.fromkeys(map(str, FEW), 60)}, {}),
    "penalties": ({"repetition_penalty": 0.3, "presence_penalty": 2, "frequency_penalty": 2, "max_new_tokens": 60}, {}),
    "min_new_tokens": ({"min_new_tokens": 12, "stop_token_ids": MOST, "ignore_eos": False}, {}),
    "regex": ({"regex": "[QXZJ#@~^|]{30}", "ignore_eos": False}, {}),
    "json": ({"json_schema": json.dumps(SCHEMA), "ignore_eos": False}, {}),
    "no cut-off": (SEEDED, {}),
    "top_k and min_p": ({**SEEDED, "top_k": 100, "min_p": 0.01}, {}),
    "sampled edits": ({**SEEDED, "repetition_penalty": 0.5, "logit_bias": dict.fromkeys(map(str, FEW), 12)}, {}),
}
DENSE = {
    "seeded top_p": ({**SEEDED, "top_k": 100, "top_p": 0.8}, {}),
    "logprobs": ({}, {"return_logprob": True, "top_logprobs_num": 100}),
    "prompt logprobs": ({}, {"return_logprob": True, "logprob_start_len": 0}),
    "named logprobs": ({}, {"return_logprob": True, "token_ids_logprob": FEW}),
    "mask with logprobs": (SCREENED["regex"][0], {"return_logprob": True, "top_logprobs_num": 5}),
    "beam search": ({"beam_width": 3, "n": 3}, {}),
    "custom": (
        {"custom_params": {"token_ids": MOST}},
        {"custom_logit_processor": DisallowedTokensLogitsProcessor.to_str()},
    ),
}
KINDS = SCREENED | DENSE


def sampling_of(name):
    return {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True, **KINDS[name][0]}


def ask_mixed(client):
    """One batch, in which requests with and without masks take turns."""
    samplings = [sampling_of(name) for name in ("greedy", "logit_bias", "greedy", "regex", "penalties", "greedy")]
    answers = post(client, "/generate", input_ids=PROMPTS * 2, sampling_params=samplings)
    return [answer["output_ids"] for answer in answers]


def ask(client, name):
    """For each prompt its tokens, and every logprob that came with them."""
    answers = post(client, "/generate", input_ids=PROMPTS, sampling_params=sampling_of(name), **KINDS[name][1])
    answers = [one for answer in answers for one in (answer if isinstance(answer, list) else [answer])]
    lists = [value for one in answers for key, value in one["meta_info"].items() if key.endswith("_logprobs")]
    return [one["output_ids"] for one in answers], list(numbers_in(lists))


def numbers_in(value):
    """An entry is a logprob, its token and its text. Tokens that tie at -inf come in any order."""
    if value and isinstance(value[0], float):
        yield from value[:2] if value[0] > -1e30 else ()
    elif value:
        for inner in value:
            yield from numbers_in(inner) if isinstance(inner, list) else ()


def agree(found, expected):
    return found[0] == expected[0] and found[1] == pytest.approx(expected[1], abs=1e-4)


def audited_steps(client):
    lines = re.findall(r"audit of .*: (\d+) steps checked, (\d+) mismatches", client.log.read_text())
    assert {mismatches for _, mismatches in lines} <= {"0"}
    return max((int(steps) for steps, _ in lines), default=0)


def check_metrics(client, ranks=1):
    check_rescue_series(client, lambda: ask(client, "greedy"), lambda: ask(client, "mask with logprobs"), ranks)
    assert any(sample.name.startswith("sglang:") for sample in samples_of(client))


@pytest.fixture(scope="module")
def expected(zoo):
    with serve(zoo.path("qwen3-peaked"), *FLAGS, SGLANG_PLUGINS="none") as client:
        return {"mixed": ask_mixed(client), **{name: ask(client, name) for name in KINDS}}


class TestOneRank:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, zoo, tmp_path_factory):
        """This server's environment has only SGLang, and logitsurgery without its requirements."""
        requirements = Path(sys.prefix, "requirements.txt").read_text().splitlines()
        bare = ["sglang", "torchvision", "xgrammar"]
        python = bare_python(tmp_path_factory.mktemp("bare"), requirements, bare, ["sgl_kernel.py"])
        with serve(zoo.path("qwen3-peaked"), *FLAGS, python=python, **RESCUE) as client:
            assert "type=Qwen3ForCausalLM" in client.log.read_text() and "has a rescued head" in client.log.read_text()
            yield client

    def test_what_is_not_recognised_never_reaches_the_screen(self, client, expected):
        assert all(agree(ask(client, name), expected[name]) for name in DENSE) and audited_steps(client) == 0

    @pytest.mark.parametrize("name", SCREENED)
    def test_each_kind_of_request(self, client, expected, name):
        assert agree(ask(client, name), expected[name])

    def test_requests_with_and_without_masks_share_a_step(self, client, expected):
        assert ask_mixed(client) == expected["mixed"]

    def test_those_went_through_the_screen(self, client):
        log = client.log.read_text()
        assert audited_steps(client) >= 64 and "an error was raised" not in log and "not the engine's own" not in log

    def test_metrics(self, client):
        check_metrics(client)

    def test_top_k_above_the_default(self, client, zoo):
        sampling = {"max_new_tokens": 2, "temperature": 1000, "top_k": 100, "n": 60, "ignore_eos": True}
        for answer in post(client, "/generate", input_ids=PROMPTS[0], sampling_params=sampling):
            tokens = answer["output_ids"]
            best = zoo.run("qwen3-peaked", PROMPTS[0] + tokens[:1])[1][-2:].topk(100).indices
            assert tokens[0] in best[0] and tokens[1] in best[1]

    def test_draws_with_no_seed_are_screened_and_have_the_exact_distribution(self, client, zoo):
        """The second token comes from a decode step. The count of its likeliest value must be within 5 sigmas."""
        sampling = {"max_new_tokens": 2, "temperature": 2, "top_k": 4, "top_p": 0.999, "n": 30, "ignore_eos": True}
        before = total(samples_of(client), "steps_total", path="screen")
        answers = [
            one for _ in range(10) for one in post(client, "/generate", input_ids=PROMPTS[0], sampling_params=sampling)
        ]
        pairs, expected, found = [tuple(one["output_ids"]) for one in answers], [], []
        for first in {pair[0] for pair in pairs}:
            seconds = [second for one, second in pairs if one == first]
            best = zoo.run("qwen3-peaked", [*PROMPTS[0], first])[1][-1].topk(4)
            assert set(seconds) <= set(best.indices.tolist())
            expected.append(len(seconds) * float((best.values / 2).softmax(0)[0]))
            found.append(seconds.count(int(best.indices[0])))
        assert abs(sum(found) - sum(expected)) < 5 * (len(pairs) / 4) ** 0.5 and sum(found) < len(pairs)
        assert total(samples_of(client), "steps_total", path="screen") >= before + 10 and audited_steps(client)

    def test_new_weights_give_the_new_models_tokens(self, client, zoo, tmp_path):
        new, headers = tiny.save_peaked(tmp_path / "new", "qwen3", seed=1), {"Authorization": f"Bearer {ADMIN_KEY}"}
        assert client.post("/update_weights_from_disk", json={"model_path": str(new)}, headers=headers).json()[
            "success"
        ]
        tokens = ask(client, "greedy")[0][0]
        logits = zoo.run_folder(new, "qwen3", PROMPTS[0] + tokens[:-1])[1]
        assert tokens == logits[len(PROMPTS[0]) - 1 :].argmax(1).tolist()
        assert "rebuilt the screen" in client.log.read_text() and audited_steps(client)


def test_the_heads_own_tokens_are_stocks(zoo, expected):
    """The other servers here are audited at every step, and so answer from SGLang's sampler."""
    with serve(zoo.path("qwen3-peaked"), *FLAGS, LOGITSURGERY_RESCUE="1") as client:
        assert [name for name in SCREENED if not agree(ask(client, name), expected[name])] == []
        assert ask_mixed(client) == expected["mixed"]
        assert total(samples_of(client), "steps_total", path="screen") > 150


def test_two_ranks_equal_one(zoo, expected):
    override = ("--json-model-override-args", '{"logitsurgery_rescue": {"audit": 1}}')
    with serve(zoo.path("qwen3-peaked"), *FLAGS, *override, "--tp-size", 2, **TWO_RANKS) as client:
        assert [name for name in KINDS if not agree(ask(client, name), expected[name])] == []
        assert audited_steps(client) >= 64
        check_metrics(client, ranks=2)


def with_plugin(folder, *statements):
    """The variable that gives a server a second plugin, which runs these statements in each of its processes."""
    (folder / "second.py").write_text("def register():\n" + "".join(f"    {line}\n" for line in statements))
    (folder / "second-1.dist-info").mkdir()
    (folder / "second-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: second\nVersion: 1\n")
    (folder / "second-1.dist-info/entry_points.txt").write_text("[sglang.srt.plugins]\nsecond = second:register\n")
    return {"PYTHONPATH": str(folder)}


def hooking(target, hook, kind):
    return (
        "import torch",
        "from sglang.srt.plugins.hook_registry import HookRegistry, HookType",
        f"banned = torch.tensor({MOST})",
        f"HookRegistry.register('sglang.srt.{target}', {hook}, HookType.{kind})",
    )


MASKS = {
    "the product": hooking(
        "layers.logits_processor.LogitsProcessor._compute_lm_head",
        "lambda logits, *_, **__: logits.index_fill(1, banned, -1e4)",
        "AFTER",
    ),
    "the forward pass": hooking(
        "model_executor.model_runner.ModelRunner.forward",
        "lambda output, *_, **__: (output.logits_output.next_token_logits.index_fill_(1, banned, -1e4), None)[1]",
        "AFTER",
    ),
    "the sampler": hooking(
        "layers.sampler.Sampler.forward",
        "lambda _, output, *__, **___: (output.next_token_logits.index_fill_(1, banned, -1e4), None)[1]",
        "BEFORE",
    ),
}


@pytest.mark.parametrize(
    "place", [pytest.param(place, marks=() if place == "the forward pass" else pytest.mark.extended) for place in MASKS]
)
def test_another_plugin_that_masks_the_logits(zoo, expected, tmp_path, place):
    """Both plugins work. The other one bans what the custom logit processor does in the stock server."""
    with serve(zoo.path("qwen3-peaked"), *FLAGS, **RESCUE, **with_plugin(tmp_path, *MASKS[place])) as client:
        assert agree(ask(client, "greedy"), expected["custom"]) and audited_steps(client) == 0
        assert re.search(
            r"not the engine's own stands between the head and the sampler.* second", client.log.read_text()
        )


@pytest.mark.extended
@pytest.mark.parametrize(
    ("fatal", "cause"),
    [("logprobs", "next_token_logprobs"), ("beam search", "PostponedLogits"), ("custom", "custom params")],
)
def test_each_goes_wrong_without_its_guard(zoo, expected, tmp_path, fatal, cause):
    """The head is told that every step needs only its best token. A `fatal` request then stops the server."""
    plugin = with_plugin(
        tmp_path,
        "from logitsurgery.runtime_patch.engines.sglang import requests, runner",
        "runner.sampling_of = lambda *_: requests.Sampling(0, top_k=1)",
    )
    with serve(zoo.path("qwen3-peaked"), *FLAGS, LOGITSURGERY_RESCUE="1", **plugin) as client:
        grammars = ["regex", "json"]
        others = [name for name in [*SCREENED, "seeded top_p"] if name not in grammars]
        assert [name for name in others if agree(ask(client, name), expected[name])] == ["greedy"]
        for name in [*grammars, fatal]:  # A grammar refuses a token that it had masked.
            with pytest.raises(httpx.HTTPError):
                ask(client, name)
        assert cause in client.log.read_text()


@pytest.mark.extended
def test_one_rank_of_two_declines(zoo, expected, tmp_path):
    plugin = with_plugin(
        tmp_path,
        "import torch",
        "from logitsurgery.runtime_patch.engines.sglang import rescue",
        "attach = rescue.attach",
        "rescue.attach = lambda *arguments: torch.distributed.get_rank() and attach(*arguments)",
    )
    with serve(zoo.path("qwen3-peaked"), *FLAGS, "--tp-size", 2, **RESCUE, **TWO_RANKS, **plugin) as client:
        assert client.log.read_text().count("another rank has no screen") == 1
        assert all(agree(ask(client, name), expected[name]) for name in ("greedy", "logit_bias", "regex"))


@pytest.mark.extended
@pytest.mark.parametrize("flags", [("--enable-dp-lm-head",), ()], ids=["own requests", "gathered requests"])
def test_dp_attention(zoo, expected, flags, tmp_path):
    """SGLang asks its CPU attention backend how to pad a batch, which only the backend for AMX can answer."""
    plugin = with_plugin(
        tmp_path,
        "from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Backend",
        "Backend.get_cpu_graph_seq_len_fill_value = lambda _: 1",
    )
    parallel = ("--tp-size", 2, "--attn-dp-size", 2, *flags)
    with serve(zoo.path("qwen3-peaked"), *FLAGS, *parallel, **RESCUE, **TWO_RANKS, **plugin) as client:
        assert all(ask(client, name)[0] == expected[name][0] for name in ("greedy", "logit_bias", "regex"))
        assert bool(audited_steps(client)) == bool(flags)
