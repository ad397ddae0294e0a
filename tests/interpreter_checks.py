"""What the CUDA kernels do at sizes that `gpu/test_kernels.py` is too slow to reach under Triton's interpreter."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from logitsurgery.runtime_patch.kernels import cuda_workspace
from logitsurgery.runtime_patch.kernels.check import check_estimates, check_logits
from logitsurgery.runtime_patch.kernels.choose import KERNELS, draw
from logitsurgery.runtime_patch.kernels.cost import step_traffic
from logitsurgery.runtime_patch.kernels.interface import PROBE
from logitsurgery.runtime_patch.kernels.noise import random_noise
from logitsurgery.runtime_patch.kernels.sampling import Sampling
from logitsurgery.runtime_patch.kernels.screen import Encoder, build_screen
from tests.screens import rows_of, states_for, step_of, top_is_exact

each_kernel = pytest.mark.parametrize("kernel", [KERNELS["cuda-2bit"], KERNELS["cuda-int4"]], ids=["2", "4"])


def case(kernel, vocab, hidden_size, batch, dtype=torch.float16):
    weight = rows_of("heavy-tailed", vocab, hidden_size).to(dtype)
    encoder = Encoder(weight)
    return build_screen(weight, encoder, kernel), encoder, step_of(states_for(weight, batch).to(dtype), weight)


@each_kernel
@pytest.mark.parametrize("batch", [9, 35])
def test_the_wider_tiles_estimate_and_find_each_groups_best_ranked_row(kernel, batch):
    screen, encoder, step = case(kernel, 1200, 150, batch, torch.bfloat16)
    probe = torch.full((1, 1200), PROBE).index_fill(1, torch.arange(100), -torch.inf)
    step = replace(step, edited=(batch - 1,), probe=probe)
    found = kernel.estimate(screen, step)
    with patch.object(kernel, "estimate", return_value=found):
        check_estimates(kernel, screen, encoder, step)
    values = torch.nn.functional.pad(found.values[:, :1200], (0, 848), value=-torch.inf)
    values[-1, :100] = -torch.inf
    expected = values.view(batch, 2, 1024).argmax(1) * 1024 + torch.arange(1024)
    keys = found.workspace.as_strided((batch, 2048), (found.values.stride(0), 1), cuda_workspace.KEYS.value)
    assert (0x7FFFFFFF - keys.view(torch.int32)[:, ::2]).long().equal(expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_wide_head_with_a_bias_a_cap_and_many_seeds(dtype):
    kernel = KERNELS["cuda-int4"]
    screen, encoder, step = case(kernel, 2100, 1100, 1, dtype)
    bias = torch.linspace(-1, 1, 2100).to(dtype)
    step = replace(step, bias=bias, scale=0.5, cap=9.0, samplings=(Sampling(top_k=70),))
    check_estimates(kernel, screen, encoder, step)
    results, certify = [], kernel.certify
    with patch.object(kernel, "certify", lambda *args: results.append(certify(*args)) or results[0]):
        check_logits(kernel, screen, step)
    logits, rescored = results[0]
    assert top_is_exact(logits, step.states, step.rows, bias, 70) and 140 < rescored < 2100


def test_the_cost_model_counts_the_bytes_that_a_step_touches():
    """Each launch's loads and stores are traced. A byte counts once in a launch, since the cache serves it again."""
    kernel, builder, touched = KERNELS["cuda-2bit"], interpreter.interpreter_builder, {}
    screen, _, step = case(kernel, 6144, 512, 1)
    launches, set_grid = [], builder.set_grid_dim

    def traced(name, mask_at):
        original = getattr(builder, name)

        def access(pointers, *args):
            size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            wanted = np.broadcast_to(args[mask_at].data, pointers.data.shape).astype(bool)
            touched.setdefault((len(launches), name, size), []).append(pointers.data[wanted])
            return original(pointers, *args)

        return patch.object(builder, name, access)

    with (
        traced("create_masked_load", 0),
        traced("create_masked_store", 1),
        patch.object(builder, "set_grid_dim", lambda *grid: launches.append(set_grid(*grid))),
    ):
        noise = random_noise(1, step.states.device, torch.Generator().manual_seed(0))
        drawn = draw(kernel, screen, replace(step, samplings=(Sampling(top_k=20),), draws=True, noise=noise))
    total = sum(size * len(np.unique(np.concatenate(parts))) for (_, _, size), parts in touched.items())
    expected = step_traffic(6144, 512, 1024, 2, 1, int(drawn.rescored))
    assert len(launches) == 5 and total == pytest.approx(expected, rel=0.08)
