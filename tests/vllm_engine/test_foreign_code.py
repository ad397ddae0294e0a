"""Code that is not vLLM's own, anywhere between the head and the sampler, is given the dense product."""

import functools
import sys

import pytest
import torch
from vllm.v1.sample.ops import topk_topp_sampler

from logitsurgery.runtime_patch.engines.common.foreign_code import CodePath
from tests import tiny
from tests.vllm_engine import IS_OLD, oracle
from tests.vllm_engine.engine import PROMPTS, counting, generate, start, tokens
from tests.vllm_engine.kinds import RESCUE

pytestmark = pytest.mark.also_on_0_32


@pytest.fixture(scope="module")
def llm(zoo):
    with start(zoo.peaked(), **RESCUE, enable_prefix_caching=False) as llm:
        yield llm


@pytest.fixture
def runner(llm):
    return llm.collective_rpc(lambda worker: worker.model_runner)[0]


def reading(function, seen):
    """Wraps a function as a plugin would, and notes the first row of logits that goes into it or comes out."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        note(seen, *args, *kwargs.values())
        result = function(*args, **kwargs)
        note(seen, result)
        return result

    return wrapper


def note(seen, *values):
    seen += [one[0].clone() for one in values if isinstance(one, torch.Tensor) and one.shape == (1, tiny.VOCAB)]


def places(runner):
    """Each is an object and the name of its function that a plugin might wrap."""
    model, sampler = runner.get_model(), runner.sampler
    processor = model.logits_processor
    return {
        "compute_logits of the model": (model, "compute_logits"),
        "compute_logits of its class": (type(model), "compute_logits"),
        "forward of the processor": (processor, "forward"),
        "a private method of its class": (type(processor), "_get_logits"),
        "the product": (type(model.lm_head.quant_method), "apply") if IS_OLD else (processor, "_apply_head"),
        "a method of the sampler": (sampler, "sample"),
        "the sampler's class": (type(sampler), "forward" if IS_OLD else "__call__"),
        "a function of the sampler's module": (
            sys.modules[type(sampler).__module__],
            "apply_bad_words" if IS_OLD else "gumbel_sample",
        ),
        "a function of a module that it calls": (topk_topp_sampler, "apply_top_k_top_p_pytorch"),
    }


PLACES = (
    *("compute_logits of the model", "compute_logits of its class", "forward of the processor"),
    *("a private method of its class", "the product", "a method of the sampler", "the sampler's class"),
    *("a function of the sampler's module", "a function of a module that it calls"),
)


def exact_logits(zoo):
    return oracle.logits_after(zoo.peaked(), PROMPTS[0], [0])[0]


def check_dense(zoo, llm, seen):
    with counting(llm) as counts:
        generate(llm, PROMPTS[:1], max_tokens=1)
    assert counts == {"FOREIGN_CODE": 1}
    for logits in seen[:1]:
        torch.testing.assert_close(logits, exact_logits(zoo), **oracle.TOLERANCE)


def check_screened(llm):
    with counting(llm) as counts:
        generate(llm, PROMPTS[:1], max_tokens=1)
    assert counts == {"screened": 1}


@pytest.mark.parametrize("place", PLACES)
def test_a_wrapped_function(zoo, llm, runner, place):
    check_screened(llm)
    (owner, name), seen = places(runner)[place], []
    was_own = name in vars(owner)
    before = vars(owner).get(name)
    setattr(owner, name, reading(getattr(owner, name), seen))
    try:
        check_dense(zoo, llm, seen)
    finally:
        setattr(owner, name, before) if was_own else delattr(owner, name)
    assert seen or "it calls" in place or (IS_OLD and "module" in place)  # A greedy step calls neither.
    check_screened(llm)


@pytest.mark.parametrize("on_every_module", [False, True])
def test_a_forward_hook(zoo, llm, runner, lines, on_every_module):
    processor, seen = runner.get_model().logits_processor, []
    register = (
        torch.nn.modules.module.register_module_forward_hook if on_every_module else processor.register_forward_hook
    )
    with register(lambda _module, _inputs, output: note(seen, output)):
        check_dense(zoo, llm, seen)
    assert seen and any("between the head and the sampler: " in line for line in lines())
    check_screened(llm)


def test_a_subclass_of_the_sampler(zoo, llm, runner, monkeypatch):
    kind, seen = type(runner.sampler), []
    subclass = type(kind.__name__, (kind,), {"sample": reading(kind.sample, seen), "__module__": kind.__module__})
    monkeypatch.setattr(runner.sampler, "__class__", subclass)
    check_dense(zoo, llm, seen)
    assert seen


def test_a_hook_on_the_body_costs_nothing_and_gets_exact_logits(zoo, llm, runner):
    """A logit lens calls the head from inside the model."""
    model, seen = runner.get_model(), []

    def lens(_module, _inputs, output):
        states = output[0] if isinstance(output, tuple) else output
        note(seen, model.compute_logits(states.reshape(-1, tiny.HIDDEN)[-1:]))

    with model.model.norm.register_forward_hook(lens), counting(llm) as counts:
        generate(llm, PROMPTS[:1], max_tokens=1)
    assert counts["screened"] == 1
    torch.testing.assert_close(seen[0], exact_logits(zoo), **oracle.TOLERANCE)


def test_a_masking_hook_goes_wrong_without_the_guard(llm, runner, monkeypatch):
    allowed = list(range(700, 724))
    banned = torch.tensor(sorted(set(range(tiny.VOCAB)) - set(allowed)))
    expected = tokens(generate(llm, allowed_token_ids=allowed))
    processor = runner.get_model().logits_processor
    with processor.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, banned, -torch.inf)):
        assert tokens(generate(llm)) == expected
        monkeypatch.setattr(CodePath, "foreign_code", lambda *_: None)
        assert tokens(generate(llm)) != expected
