"""Methods that the tests add to vLLM's workers, through `worker_extension_cls`, and call with `collective_rpc`."""

import torch
from vllm.v1.sample.ops import topk_topp_sampler

from logitsurgery.runtime_patch.engines.common.state import state_of
from logitsurgery.runtime_patch.engines.vllm import runner_v1, runner_v2
from logitsurgery.runtime_patch.heads.demand import Demand, Need
from tests import triton_interpreter

triton_interpreter.install()  # Each worker imports this module.
# The interpreter takes over a second for each call of vLLM's top-k kernel, so vLLM's version in torch runs instead.
topk_topp_sampler.HAS_TRITON = False
_GUARDS = {runner: runner.demand_of for runner in (runner_v1, runner_v2)}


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
            runner.demand_of = lambda *_: Demand((Need(1),))

    def restore_guard(self):
        for runner, guard in _GUARDS.items():
            runner.demand_of = guard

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
