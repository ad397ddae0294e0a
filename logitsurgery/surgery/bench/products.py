"""The products that a head is timed against: the dense ones that torch has, a plain int4 head, and a search index."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.kernels.cpu_int4 import GROUP
from logitsurgery.runtime_patch.kernels.screen import ROW_TILE

Product = Callable[[Tensor], Tensor]
_BLOCK_ROWS = 1024


class FastestDense:
    """The fastest of torch's dense products, chosen by trial for each batch size.

    On a CPU, `F.linear` can be several times slower than the same product with prepacked weights, which vLLM uses.
    """

    def __init__(self, weight: Tensor) -> None:
        self.products: dict[str, Product] = {"F.linear": partial(F.linear, weight=weight)}
        self.chosen: dict[int, str] = {}
        if weight.is_cpu and _onednn_takes(weight.dtype):
            self.products["oneDNN, prepacked"] = _prepacked(weight)
        elif weight.is_cpu and _onednn_takes(torch.float32):
            # With no 16-bit matrix product, torch takes the states one at a time, which would flatter every other head.
            wide = _prepacked(weight.float())
            self.products["oneDNN, prepacked in float32"] = lambda states: wide(states.float()).to(states.dtype)
        if weight.is_cpu:
            self.products["transposed mm"] = lambda states: (weight @ states.T).T.contiguous()

    def __call__(self, states: Tensor) -> Tensor:
        return self.products[self.name_for(states)](states)

    def name_for(self, states: Tensor) -> str:
        # The order hardly changes beyond this many states, and a trial would take long.
        trial = states[:32]
        if len(trial) not in self.chosen:
            self.chosen[len(trial)] = min(self.products, key=lambda name: self._seconds(name, trial))
        return self.chosen[len(trial)]

    def _seconds(self, name: str, states: Tensor) -> float:
        times: list[float] = []
        while len(self.products) > 1 and len(times) < 5 and (len(times) < 2 or sum(times) < 0.5):
            start = time.perf_counter()
            self.products[name](states)
            times.append(time.perf_counter() - start)
        return min(times, default=0.0)


def _prepacked(weight: Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    return lambda states: torch.ops.mkldnn._linear_pointwise(states, packed, None, "none", [], "")


def _onednn_takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float32:
        return True
    operators = torch.ops.mkldnn
    return bool(
        operators._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else operators._is_mkldnn_fp16_supported()
    )


def _whole_groups(values: Tensor) -> Tensor:
    return F.pad(values, (0, -values.shape[1] % GROUP))


def int4_product(weight: Tensor) -> Product:
    """A head that is rounded to 4 bits in groups of 64, with nothing rescored."""
    count, blocks, scales = len(weight), [], []
    if weight.is_cuda:
        from logitsurgery.surgery.bench import cuda_int4
    for rows in weight.split(_BLOCK_ROWS):
        groups = _whole_groups(F.pad(rows.float(), (0, 0, 0, -len(rows) % ROW_TILE))).unflatten(1, (-1, GROUP))
        low, high = groups.aminmax(dim=2, keepdim=True)
        step = ((high - low) / 15).clamp(min=1e-30)
        codes = groups.sub_(low).div_(step).round_().flatten(1).to(torch.uint8)
        scales.append(torch.cat([step, low + 8 * step], 2).bfloat16())
        if weight.is_cuda:
            blocks.append(cuda_int4.pack(codes))
        else:
            blocks.append(torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1))
    by_group = torch.cat(scales).transpose(0, 1).contiguous()
    packed = torch.cat(blocks).transpose(0, 1).contiguous() if weight.is_cuda else torch.cat(blocks)

    def product(states: Tensor) -> Tensor:
        states = _whole_groups(states.bfloat16()).contiguous()
        if states.is_cuda:
            return cuda_int4.product(states, packed, by_group)[:, :count]
        return torch.ops.aten._weight_int4pack_mm_for_cpu(states, packed, GROUP, by_group)[:, :count]

    return product


def index_product(weight: Tensor) -> Product:
    """A faiss index of clusters of rows, which finds 20 tokens from about a seventh of the rows. The rest get -inf."""
    try:
        import faiss
    except ImportError as error:
        raise SurgeryError("--index needs faiss. Install it with: pip install faiss-cpu") from error
    rows = weight.float().cpu()
    count, hidden_size = rows.shape
    clusters, mean = max(1, min(1024, count // 64)), rows.mean(0)
    index: Any = faiss.index_factory(hidden_size, f"IVF{clusters},SQfp16", faiss.METRIC_INNER_PRODUCT)
    centred = (rows - mean).numpy()
    index.train(centred)
    index.add(centred)
    index.nprobe, index.parallel_mode = max(1, clusters // 7), 2

    def product(states: Tensor) -> Tensor:
        on_host = states.float().cpu()
        scores, ids = map(torch.from_numpy, index.search(on_host.numpy(), min(20, count)))
        # The last column takes the id -1, which faiss gives when it finds too few rows.
        logits = on_host.new_full((len(states), count + 1), -torch.inf)
        logits.scatter_(1, ids % (count + 1), scores + (on_host @ mean)[:, None])
        return logits[:, :count].to(states.device)

    return product
