"""Methods that the tests add to vLLM's workers, through `worker_extension_cls`, and call with `collective_rpc`."""

import functools
from dataclasses import replace

import torch
from vllm.v1.sample.ops import topk_topp_sampler

from logitsurgery.runtime_patch.engines.common.state import state_of
from logitsurgery.runtime_patch.engines.vllm import runner_v1, runner_v2
from logitsurgery.runtime_patch.heads.plan import Plan
from logitsurgery.runtime_patch.heads.rescued import TOO_MANY_STATES
from logitsurgery.runtime_patch.kernels.sampling import GREEDY
from tests import triton_interpreter

triton_interpreter.install()  # Each worker imports this module.
# The interpreter takes over a second for each call of vLLM's top-k kernel, so vLLM's version in torch runs instead.
# The native operators here are 0.32's, and lack the one that 0.36 would call in its place.
topk_topp_sampler.HAS_TRITON = False
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
_GUARDS = {runner: runner.plan_of for runner in (runner_v1, runner_v2)}


def _only_best_token(plan_of, *args):
    plan = plan_of(*args)
    return Plan((GREEDY,), noise=plan.noise if isinstance(plan, Plan) else None)


def _greedy_if_screened(plan_of, *args):
    plan = plan_of(*args)
    return replace(plan, samplings=(GREEDY,)) if isinstance(plan, Plan) else plan


def _dense_unless_greedy(plan_of, *args):
    plan = plan_of(*args)
    return plan if isinstance(plan, Plan) and set(plan.samplings) == {GREEDY} else TOO_MANY_STATES


def rescue_of(model):
    """None unless the model has a screen."""
    state = state_of(model)
    return state.rescue if state and state.rescue and state.rescue.head else None


class Inspection:
    def loaded_class(self):
        return type(self.get_model()).__name__

    def runner_modules(self):
        return [base.__module__ for base in type(self.model_runner).__mro__]

    def step_counts(self):
        counts = state_of(self.get_model()).rescue.counts
        return {"screened": counts.screened, **{reason.name: count for reason, count in counts.dense.items()}}

    def drop_guard(self):
        """Tell the head that every step needs only its best token."""
        for runner in _GUARDS:
            runner.plan_of = functools.partial(_only_best_token, _GUARDS[runner])

    def drop_noise(self):
        """Have the head draw every screened step greedily."""
        for runner, plan_of in _GUARDS.items():
            runner.plan_of = functools.partial(_greedy_if_screened, plan_of)

    def restore_guard(self):
        for runner, guard in _GUARDS.items():
            runner.plan_of = guard

    def stop_audit(self):
        rescue_of(self.get_model()).audit = None

    def screen_only_greedy_steps(self):
        for runner, plan_of in _GUARDS.items():
            runner.plan_of = functools.partial(_dense_unless_greedy, plan_of)

    def lose_screen(self, rank):
        if self.rank == rank:
            rescue_of(self.get_model()).release("a test says so")

    def head_rows(self):
        model = self.get_model()
        return len(model.model.embed_tokens.weight), model.lm_head.num_embeddings_per_partition

    def replace_row(self, token, row):
        """An edit in place. On a CPU vLLM multiplies by a repacked copy, so it is made to read the weight itself."""
        head = self.get_model().lm_head
        head.cpu_linear = torch.nn.functional.linear
        rows = head.shard_indices.org_vocab_start_index, head.shard_indices.org_vocab_end_index
        if token in range(*rows):
            head.weight.data[token - rows[0]] = torch.tensor(row)
