"""New weights in a running engine, by each route, are seen before the next request. Other steps check nothing."""

from itertools import count

import pytest
import torch
from safetensors.torch import load_file

from logitsurgery import SurgeryError
from logitsurgery.runtime_patch.heads import lifecycle
from logitsurgery.runtime_patch.heads.rescued import RescuedHead
from tests import tiny
from tests.vllm_engine import oracle
from tests.vllm_engine.engine import PROMPTS, counting, generate, start, tokens
from tests.vllm_engine.kinds import RESCUE, params_of
from tests.vllm_engine.worker import rescue_of
from tests.vllm_engine.zoo import KEPT, edited_copy

SEEDS = count(1)


def greedy(source):
    return [oracle.greedy(source, "ordinary", prompt, 8) for prompt in PROMPTS]


def finish(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += [output for output in engine.step() if output.finished]
    return outputs


@pytest.mark.also_on_0_32
class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, zoo):
        with start(zoo.peaked(), **RESCUE, enable_prefix_caching=False) as llm:
            yield llm

    @pytest.fixture
    def model(self, llm):
        return llm.apply_model(lambda model: model)[0]

    @pytest.fixture
    def source(self, zoo, llm, model):
        """The engine holds this checkpoint, and multiplies by its head's own weight, as it does on a GPU."""
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(zoo.peaked())})
        model.lm_head.cpu_linear = torch.nn.functional.linear
        generate(llm, max_tokens=1)
        return zoo.peaked()

    @pytest.mark.parametrize("way", ["a path", "tensors"])
    def test_a_new_model(self, zoo, llm, way):
        new = zoo.peaked(seed=next(SEEDS))
        weights = iter(load_file(new / "model.safetensors").items())
        arguments = {"weights_path": str(new)} if way == "a path" else {"weights_iterator": weights}
        llm.collective_rpc("reload_weights", kwargs=arguments)
        with counting(llm) as counts:
            assert tokens(generate(llm)) == greedy(new)
        assert counts.keys() == {"screened"}

    @pytest.mark.parametrize(
        "way", ["a function", "a worker's method", "apply_model", "load_weights", "no call", "unseen"]
    )
    def test_one_row(self, llm, model, source, tmp_path, way):
        """But for "no call", the edit comes while a request is running. "unseen" shows what a missed edit does."""
        head = load_file(source / "model.safetensors")["lm_head.weight"]
        head[90] = 2 * head[greedy(source)[0][0]]
        new = edited_copy(source, tmp_path / "new", tensors=lambda stored: stored.update({"lm_head.weight": head}))
        engine = llm.llm_engine

        def edit(*_):
            model.lm_head.weight.data[90] = head[90]

        if way != "no call":
            engine.add_request("running", {"prompt_token_ids": PROMPTS[2]}, params_of({}, 4))
            engine.step()
        routes = {
            "a function": lambda: llm.collective_rpc(edit),
            "a worker's method": lambda: llm.collective_rpc("replace_row", args=(90, head[90].tolist())),
            "apply_model": lambda: llm.apply_model(edit),
            "load_weights": lambda: model.load_weights([("lm_head.weight", head)]),
        }
        routes.get(way, edit)()
        screened = rescue_of(model).counts.screened
        engine.add_request("next", {"prompt_token_ids": PROMPTS[0]}, params_of({}, 8))
        (found,) = tokens(output for output in finish(engine) if output.request_id == "next")
        assert (found == greedy(new)[0]) == (way != "unseen")
        assert rescue_of(model).counts.screened >= screened + 8

    def test_ordinary_steps_check_nothing(self, llm, model, source, monkeypatch):
        """Earlier tests may have left other rescued models in this process, which are checked along with this one."""
        engine, checks, row_checksums = llm.llm_engine, [], lifecycle.row_checksums
        engine.add_request("first", {"prompt_token_ids": PROMPTS[0]}, params_of({}, 12))
        engine.step()
        monkeypatch.setattr(lifecycle, "row_checksums", lambda rows: checks.append(rows) or row_checksums(rows))
        for number in range(3):
            engine.add_request(str(number), {"prompt_token_ids": PROMPTS[number]}, params_of({}, 2))
            engine.step()
        assert len(finish(engine)) and not checks
        generate(llm)
        assert [rows.data_ptr() for rows in checks].count(model.lm_head.weight.data_ptr()) == 1

    def test_a_wake_up_rebuilds_only_a_screen_that_was_discarded(self, llm, model, source, lines):
        before = len(lines())
        llm.collective_rpc("wake_up")
        assert tokens(generate(llm)) == greedy(source) and not any("rebuilt" in line for line in lines()[before:])
        addresses = [tensor.data_ptr() for tensor in rescue_of(model).head.tensors()]
        llm.collective_rpc(lambda _: [tensor.zero_() for tensor in rescue_of(model).head.tensors()])
        with counting(llm) as counts:
            assert tokens(generate(llm)) == greedy(source)
        assert counts.keys() == {"screened"} and any("rebuilt" in line for line in lines()[before:])
        assert [tensor.data_ptr() for tensor in rescue_of(model).head.tensors()] == addresses

    def test_an_error_in_a_refresh_leaves_the_dense_head(self, zoo, llm, model, lines, monkeypatch):
        """This comes last, since the engine has no screen afterwards."""

        def fail(*_, **__):
            raise torch.OutOfMemoryError("out of memory")

        monkeypatch.setattr(RescuedHead, "refresh", fail)
        new = zoo.peaked(seed=next(SEEDS))
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(new)})
        assert tokens(generate(llm)) == greedy(new) and rescue_of(model) is None
        assert "serves on its own head, because OutOfMemoryError was raised" in lines()[-1]


def test_a_new_scale_ends_rescue(zoo, lines):
    with start(zoo.peaked(), **RESCUE) as llm:
        llm.apply_model(lambda model: setattr(model.logits_processor, "scale", -1.0))
        worst = oracle.logits_after(zoo.peaked(), PROMPTS[0], [0]).argmin().item()
        assert tokens(generate(llm, PROMPTS[:1], max_tokens=1)) == [[worst]]
    assert "scale or soft cap has changed" in lines()[-1]


def test_a_pruned_head_refuses_another_keepset(zoo):
    other = zoo.operate(zoo.source(seed=1), "pruned", tiny.keep_ids(len(KEPT), seed=1))
    whole_head = [("lm_head.weight", load_file(zoo.source() / "model.safetensors")["lm_head.weight"])]
    with start(zoo.get("pruned")) as llm:
        for arguments in ({"weights_path": str(other)}, {"weights_iterator": iter([])}):
            with pytest.raises(SurgeryError, match="holds the rows of one keepset"):
                llm.collective_rpc("reload_weights", kwargs=arguments)
        with pytest.raises(SurgeryError, match="rows for all 1024 tokens"):
            llm.apply_model(lambda model: model.load_weights(whole_head))
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(zoo.get("pruned", seed=1))})
        assert tokens(generate(llm, PROMPTS[:1])) == [oracle.greedy(zoo.source(seed=1), "pruned", PROMPTS[0], 8)]
