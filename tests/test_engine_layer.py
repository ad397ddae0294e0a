"""What the engines' packages share, tested with no engine: contracts, checksums and the planning of a step."""

import ast
import collections
import dis
import functools
import importlib
import inspect
import re
import sys
import types
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

import logitsurgery
from logitsurgery.runtime_patch.engines.common.contract import Attributes, Function
from logitsurgery.runtime_patch.engines.common.foreign_code import CodePath
from logitsurgery.runtime_patch.engines.common.hooks import wrap
from logitsurgery.runtime_patch.engines.common.steps import LOGPROBS, StepPlanner
from logitsurgery.runtime_patch.heads.checksums import checksums, portable_checksums, row_checksums
from logitsurgery.runtime_patch.heads.dense import DenseHead
from logitsurgery.runtime_patch.heads.lifecycle import Rescue
from logitsurgery.runtime_patch.heads.reasons import Reason
from logitsurgery.runtime_patch.heads.rescued import RescuedHead
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.runtime_patch.kernels.sampling import GREEDY
from tests import breaches, tiny
from tests.screens import top_plan

RUNTIME = Path(logitsurgery.__file__).parent / "runtime_patch"
ENGINES = ("vllm", "sglang", "transformers")


def nodes_in(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]


def attributes_read(engine):
    """Every name that an engine's package reads off an object, but for those of the modules that it imports."""
    nodes = nodes_in((RUNTIME / "engines" / engine).glob("*.py"))
    roots = {*sys.stdlib_module_names, "torch", "nn", "F", "contract", "LOG"}
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node).partition(".")[0] not in roots:
            yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            yield from (argument.value for argument in node.args[1:2] if isinstance(argument, ast.Constant))


def names_of_ours_and_of_libraries():
    for node in nodes_in(path for path in RUNTIME.rglob("*.py") if not path.name.startswith("cuda")):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        if isinstance(node, ast.ClassDef | ast.Module):
            assigned = [getattr(one, "targets", None) or [getattr(one, "target", None)] for one in node.body]
            yield from (getattr(targets[0], "id", "") for targets in assigned)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr
    kinds = (torch.Tensor, torch.nn.Linear(1, 1), torch.device, np.ndarray, Path, inspect.BoundArguments, ContextVar)
    kinds += (types.FrameType, types.CodeType, types.MethodType, functools.partial, dis.Instruction, re.Pattern)
    kinds += (types.FunctionType, StorageWeakRef, torch.autograd.function.BackwardCFunction)
    for kind in (*kinds, collections.namedtuple("Any", ""), dict, list, property, range, set, str, type):
        yield from dir(kind)


def declared_in(engine):
    contract = importlib.import_module(f"logitsurgery.runtime_patch.engines.{engine}.contract")
    groups = [group for name, group in vars(contract).items() if name.isupper() and isinstance(group, tuple)]
    for term in (term for group in groups for term in group if isinstance(term, Function | Attributes)):
        yield from re.findall(r"\w+", term.owner)
        yield from [term.name] if isinstance(term, Function) else term.names.split()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_contract_declares_every_attribute_that_its_package_reads(engine):
    # No class of an engine has these, or only some do and they are read with a default.
    elsewhere = {"__func__", "__get__", "_old_forward", "hf_quantizer", "compressor", "decompress_model"}
    elsewhere |= {"ct_decompress_hook", "quantization_scheme", "auto_map", "transformers_weights", "value"}
    elsewhere |= {"router_aux_loss_coef", "__set__", "_hf_hook", "final_logits_bias", "screened_logits"}
    elsewhere |= {"given", "move_to_end"}
    undeclared = set(attributes_read(engine)) - set(names_of_ours_and_of_libraries()) - elsewhere
    assert len(undeclared) > 10 and sorted(undeclared - set(declared_in(engine))) == []


@pytest.mark.parametrize("engine", ENGINES)
def test_a_contract_checks_every_function_that_it_names(engine):
    contract = vars(importlib.import_module(f"logitsurgery.runtime_patch.engines.{engine}.contract"))
    grouped = {term for group in contract.values() if isinstance(group, tuple) for term in group}
    assert {name for name, term in contract.items() if isinstance(term, Function) and term not in grouped} <= {
        "CHECK_CONFIG",
        "CREATE_ENGINE_CONFIG",
        "GENERATE_CALL",
    }


def test_the_contract_holds_in_transformers():
    from logitsurgery.runtime_patch.engines.transformers import contract

    assert contract.TRANSFORMERS.breach(contract.PRUNED + contract.RESCUE + contract.GENERATE) is None


@contextmanager
def renamed_methods():
    """Rescue calls the first, and a pruned model the second."""
    with (
        breaches.renamed(transformers.modeling_outputs, "BaseModelOutput"),
        breaches.renamed(transformers.PreTrainedModel, "resize_token_embeddings"),
    ):
        yield


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: breaches.added_parameter(transformers.PreTrainedModel, "get_output_embeddings"), "now takes .*added"),
        (renamed_methods, "(BaseModelOutput|resize_token_embeddings) is gone"),
        (
            lambda: breaches.renamed(transformers.dynamic_module_utils, "get_class_from_dynamic_module"),
            "module is gone",
        ),
    ],
    ids=["an added parameter", "a renamed method", "a missing attribute"],
)
def test_a_breach_in_transformers(saved, keepset, tmp_path, change, named):
    pruned = logitsurgery.prune(saved(), keepset=keepset, output=tmp_path / "pruned")
    ids = torch.tensor([[1, 300, 301]])
    expected = transformers.AutoModelForCausalLM.from_pretrained(saved())(ids).logits
    with change(), breaches.warnings() as lines:
        assert logitsurgery.load_model(saved())(ids).logits.equal(expected) and not lines
        assert logitsurgery.load_model(saved(), rescue=True)(ids).logits.equal(expected)
        breaches.assert_named(f"is not rescued.*{named}", lines)
        with pytest.raises(logitsurgery.SurgeryError, match=f"has a pruned head.*{named}"):
            logitsurgery.load_model(pruned)


@given(st.sampled_from([torch.bfloat16, torch.float32]), st.integers(1, 40), st.integers(2, 70), st.randoms())
def test_checksums_show_any_change_to_a_row(dtype, count, width, random):
    rows = torch.randn(count, width, generator=torch.Generator().manual_seed(count * width)).to(dtype)
    row, (first, second) = random.randrange(count), random.sample(range(width), 2)
    flipped, negated, swapped = rows.clone(), rows.clone(), rows.clone()
    flipped.view(torch.uint8)[row, random.randrange(width * dtype.itemsize)] ^= 1 << random.randrange(8)
    negated[row, [first, second]] *= -1
    swapped[row, [first, second]] = rows[row, [second, first]]
    assert row_checksums(rows).equal(row_checksums(rows.clone()))
    for changed in (flipped, negated, swapped):
        expected = (changed.view(torch.uint8) != rows.view(torch.uint8)).any(1)
        assert (row_checksums(changed) != row_checksums(rows)).any(1).equal(expected)
        assert (
            (portable_checksums(changed.view(torch.uint8)) != portable_checksums(rows.view(torch.uint8)))
            .any(1)
            .equal(expected)
        )
        assert checksums([changed]).equal(checksums([rows])) == (not expected.any())


@pytest.fixture
def weight():
    return torch.randn(tiny.VOCAB, tiny.HIDDEN, generator=torch.Generator().manual_seed(0))


def rescue_of(weight, multiplied=None, max_states=1024):
    def current_head():
        product = lambda states: states @ (weight if multiplied is None else multiplied).T  # noqa: E731
        return DenseHead(weight, None, product, Transform(), range(len(weight)))

    return Rescue("model", current_head, RescueSettings(max_states=max_states))


@pytest.mark.parametrize(("factor", "reason"), [(-3, "not the plain product"), (1.001, "has not followed")])
def test_an_edit_that_the_engines_product_does_not_follow_ends_rescue(weight, factor, reason):
    rescue = rescue_of(weight, multiplied=weight.clone())
    weight[90] *= factor
    rescue.may_have_changed = True
    rescue.catch_up()
    assert rescue.head is None and reason in rescue.reason


def test_a_hook_on_an_object_calls_a_later_patch_of_its_class(monkeypatch):
    layer = torch.nn.Identity()
    wrap(layer, "forward", lambda original, value: original(value) + 1)
    monkeypatch.setattr(torch.nn.Identity, "forward", lambda _, value: 10 * value)
    assert layer(2) == 21


def test_an_error_in_a_step_gives_the_dense_product_and_keeps_the_screen(weight, monkeypatch, caplog):
    rescue = rescue_of(weight)
    with monkeypatch.context() as patch:
        patch.setattr(RescuedHead, "certify", lambda *_: 1 / 0)
        assert [rescue(weight[:1], top_plan()) for _ in range(3)] == [None] * 3
    assert rescue(weight[:1], top_plan()) is not None
    assert (rescue.counts.screened, rescue.counts.dense) == (1, {Reason.ERROR: 3})
    assert caplog.text.count("ZeroDivisionError") == 1


@pytest.mark.parametrize("cause", ["the batch's size", "one request"])
def test_a_dense_step_does_no_work_for_each_request(weight, cause):
    rescue = rescue_of(weight, max_states=1024 if cause == "one request" else 128)
    planner = StepPlanner(rescue, CodePath(frozenset(), lambda _: []), lambda sampling: sampling, is_one_rank=True)
    requests, asked = [GREEDY._replace() for _ in range(1024)], []
    requests[700] = LOGPROBS

    def step():
        asked.clear()
        return planner.read_batch(None, len(requests), lambda at: asked.append(at) or requests[at])

    step()
    assert step().reason == (Reason.REQUEST if cause == "one request" else Reason.BATCH) and len(asked) <= 1
    del requests[700]
    assert isinstance(step(), list) == (cause == "one request")
