"""The contract holds in the installed vLLM, and a release that breaks it fails safe."""

import os

import pytest

from logitsurgery import SurgeryError
from logitsurgery.runtime_patch.engines.common import hooks
from logitsurgery.runtime_patch.engines.vllm import contract, load
from tests import breaches
from tests.vllm_engine import IS_OLD, elsewhere, oracle
from tests.vllm_engine.engine import PROMPTS, generate, start, tokens
from tests.vllm_engine.worker import rescue_of

pytestmark = pytest.mark.also_on_0_32
GROUPS = ["LOADING", "PRUNED", "RESCUE", "V2_RUNNER", "DRAFTERS", *(["V1_RUNNER"] if IS_OLD else [])]


@pytest.mark.parametrize("group", GROUPS)
def test_the_contract_holds(group):
    assert contract.VLLM.breach(getattr(contract, group)) is None and contract.VLLM.untested() is None


def serve_after_each_breach(source, rescued, pruned, expected):
    """This interpreter's vLLM loads no plugin by itself, so each round registers ours on a changed vLLM."""
    from vllm.config import ModelConfig
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    changes = {
        r"LogitsProcessor\._apply_head now takes .*added": breaches.added_parameter(LogitsProcessor, "_apply_head"),
        r"LogitsProcessor\._get_logits is gone": breaches.renamed(LogitsProcessor, "_get_logits"),
        r"LogitsProcessor\.logits_as_input is gone": breaches.renamed(LogitsProcessor, "logits_as_input"),
    }
    for named, change in changes.items():
        with change, breaches.restoring(ModelConfig, "__post_init__"), breaches.warnings() as lines:
            load.register()
            for folder in (source, rescued):
                assert not lines
                with start(folder) as llm:
                    assert tokens(generate(llm, PROMPTS[:1], max_tokens=4)) == [expected]
                    assert llm.apply_model(rescue_of) == [None]
            breaches.assert_named(f"is not rescued.*{named}", lines)
            with pytest.raises(ValueError, match=rf"has a pruned head.*{named}.*tested with vLLM 0\.32 and 0\.36"):
                ModelConfig(str(pruned))


def test_each_kind_of_breach(zoo):
    expected = oracle.greedy(zoo.source(), "ordinary", PROMPTS[0], 4)
    folders = zoo.source(), zoo.get("rescued"), zoo.get("pruned")
    elsewhere.call(serve_after_each_breach, *folders, expected, VLLM_PLUGINS="")


def hooked_functions(folder):
    with start(folder) as llm:
        generate(llm, PROMPTS[:1], max_tokens=1)
    return sorted(function.name for function in hooks.ORIGINALS)


def test_an_ordinary_model_gets_only_the_hooks_that_look_for_a_marker(zoo):
    assert elsewhere.call(hooked_functions, zoo.source()) == ["__init__", "create_engine_config", "load_model"]


def test_a_breach_in_the_worker(zoo, lines):
    """These terms are checked only when a model needs them."""
    from vllm.v1.worker.gpu_worker import Worker

    with breaches.renamed(Worker, "reload_weights"):
        with start(zoo.get("rescued")) as llm:
            assert tokens(generate(llm, PROMPTS[:1])) == [oracle.greedy(zoo.source(), "ordinary", PROMPTS[0], 8)]
        with pytest.raises(SurgeryError, match=r"Worker\.reload_weights is gone"), start(zoo.get("pruned")):
            pass
    breaches.assert_named(r"is not rescued.*Worker\.reload_weights is gone", lines())


def test_ray_is_told_to_copy_the_switches(monkeypatch):
    from vllm import envs
    from vllm.ray.ray_env import get_env_vars_to_copy

    switches = {"LOGITSURGERY_RESCUE": "1", "PCK04_KEEPSET": "keepset.json"}
    given = {**switches, "LOGITSURGERY_API_KEY": "secret", "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY": "THEIRS"}
    monkeypatch.setattr(os, "environ", {**os.environ, **given})
    envs.disable_envs_cache()
    load.register()
    copied = get_env_vars_to_copy()
    assert {*switches, "THEIRS"} <= copied and "LOGITSURGERY_API_KEY" not in copied
