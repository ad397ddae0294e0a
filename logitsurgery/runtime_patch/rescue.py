"""A rescued head's arithmetic: estimate every dropped row from an int4 screen, then rescore the best few exactly.

Fixed shapes and no host sync. Every logit is finite, so a soft cap or a scale may follow.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.heads.pruned import write_columns
from logitsurgery.runtime_patch.int4 import ROW_TILE, Int4Product, Int4Rows, round_up

_SCREEN_BATCH = 256  # bounds the [M, C, H] rows gathered for rescoring


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Shard:
    """This process's part of a tensor-parallel head."""

    rank: int = 0
    size: int = 1
    all_gather: Callable[[Tensor], Tensor] = _unchanged  # along the last dimension
    all_reduce: Callable[[Tensor], Tensor] = _unchanged


ALONE = Shard()


@dataclass(frozen=True)
class Screen:
    """The dropped rows in id order, less their mean."""

    rows: Int4Rows
    mean: Tensor  # [H] fp32
    bias: Tensor | None = None  # [V], the original head's


def dense_from(device: torch.device, dtype: torch.dtype) -> int | None:
    """The batch size from which one dense product beats the screen, or None if it never does."""
    if device.type == "cuda":
        return 17
    if dtype == torch.float32:
        return 48
    mkldnn = torch.ops.mkldnn
    native = torch.backends.mkldnn.is_available() and (
        mkldnn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else mkldnn._is_mkldnn_fp16_supported()
    )
    return 16 if native else None


class Rescue(nn.Module):
    keep_ids: Tensor  # [K]
    dropped_ids: Tensor  # [T]
    columns: Tensor  # [V] a token's place among the dropped, or the complement of its place among the kept
    mean: Tensor  # [H]
    bias: Tensor | None  # [V]
    own_rows: Tensor | None

    def __init__(
        self, marker: Marker, screen: Screen, rows: Tensor | nn.Module, device: torch.device, shard: Shard = ALONE
    ) -> None:
        """`rows` are this rank's even share of the original rows: a tensor to hold, or an embedding to borrow."""
        super().__init__()
        assert marker.rescue is not None
        self.shard, self.full_vocab = shard, marker.full_vocab
        self.always_screen = False  # for quality figures, which the dense product would make perfect
        keep_ids = torch.tensor(marker.keep_ids, dtype=torch.int64, device="cpu")
        dropped_ids = torch.ones(marker.full_vocab, device="cpu").index_fill_(0, keep_ids, 0).nonzero()[:, 0]
        if len(screen.rows) != len(dropped_ids):
            raise SurgeryError(
                f"{marker.rescue.file} holds {len(screen.rows)} rows, but the config drops {len(dropped_ids)}. "
                "Prune the source model again."
            )
        self.candidates = min(marker.rescue.candidates, len(dropped_ids))
        width = round_up(len(dropped_ids), ROW_TILE * shard.size) // shard.size
        self.screen = Int4Product(screen.rows[shard.rank * width : (shard.rank + 1) * width], device, width)
        # In a tuple, so that the embedding does not become a submodule and get saved or moved twice.
        self._borrowed = (rows,) if isinstance(rows, nn.Module) else ()
        own_rows = rows if isinstance(rows, Tensor) else None
        columns = torch.cat([dropped_ids, keep_ids]).argsort().int()
        columns[keep_ids] = ~torch.arange(len(keep_ids), dtype=torch.int32, device="cpu")
        held = {"keep_ids": keep_ids, "dropped_ids": dropped_ids, "columns": columns, "own_rows": own_rows}
        for name, tensor in {**held, "mean": screen.mean, "bias": screen.bias}.items():
            self.register_buffer(name, None if tensor is None else tensor.to(device), persistent=False)
        if device.type == "cuda":
            self._check_selection()

    @property
    def rows(self) -> Tensor:
        rows = self._borrowed[0].weight if self._borrowed else self.own_rows
        assert isinstance(rows, Tensor)
        return rows

    def forward(self, hidden: Tensor, score_kept: Callable[[Tensor], Tensor]) -> Tensor:
        """[..., H] -> [..., V] raw logits. `score_kept` is the engine's own head: [M, H] -> [M, K or more]."""
        flat = hidden.reshape(-1, hidden.shape[-1])
        limit = None if self.always_screen else dense_from(flat.device, self.rows.dtype)
        if len(flat) == 0 or (limit is not None and len(flat) >= limit):
            logits = self._dense(flat)
        else:
            kept = score_kept(flat)[:, : len(self.keep_ids)]
            logits = kept.new_empty((len(flat), self.full_vocab))
            for start in range(0, len(flat), _SCREEN_BATCH):
                some = slice(start, start + _SCREEN_BATCH)
                self._fill(logits[some], flat[some], kept[some])
        return logits.reshape(*hidden.shape[:-1], self.full_vocab)

    def _dense(self, hidden: Tensor) -> Tensor:
        logits = self.shard.all_gather(F.linear(hidden.to(self.rows.dtype), self.rows))[:, : self.full_vocab]
        return logits if self.bias is None else logits + self.bias.to(logits.dtype)

    def _fill(self, logits: Tensor, hidden: Tensor, kept: Tensor) -> None:
        estimates = self.shard.all_gather(self.screen(hidden.detach()))
        if hidden.is_cuda and not kept.requires_grad:
            from logitsurgery.runtime_patch import cuda_select

            best = self._assemble_on_cuda(logits, hidden, kept, estimates)
            if self.shard.size == 1:
                cuda_select.rescore(logits, hidden, best, self.rows, self.bias)
                return
        else:
            best = self._assemble(logits, hidden, kept, estimates)
        logits.scatter_(1, best, self._rescore(hidden, best).to(logits.dtype))

    def _assemble(self, logits: Tensor, hidden: Tensor, kept: Tensor, estimates: Tensor) -> Tensor:
        """Write the kept logits and the estimates. Returns the [M, C] dropped tokens that deserve rescoring."""
        estimates = estimates[:, : len(self.dropped_ids)].float()
        estimates += (hidden.detach().float() @ self.mean.float())[:, None]
        if self.bias is not None:
            estimates += self.bias[self.dropped_ids]
        write_columns(logits, self.keep_ids, kept)
        write_columns(logits, self.dropped_ids, estimates)
        return self.dropped_ids[estimates.topk(self.candidates, sorted=False).indices]

    def _assemble_on_cuda(self, logits: Tensor, hidden: Tensor, kept: Tensor, estimates: Tensor) -> Tensor:
        from logitsurgery.runtime_patch import cuda_select

        return cuda_select.assemble(
            logits, hidden, kept, estimates, self.columns, self.mean, self.bias, self.candidates
        )

    @torch.no_grad()
    def _check_selection(self) -> None:
        """Triton compiles anew on each machine, so hold its kernels to torch's operators on this one."""
        from logitsurgery.runtime_patch import cuda_select

        probe = torch.arange(2 * self.full_vocab, device=self.mean.device).float().square().sin().view(2, -1) * 8
        hidden = self.rows.new_zeros((2, len(self.mean)))
        kept = probe[:, : len(self.keep_ids)].to(hidden.dtype)
        estimates = probe[:, : len(self.dropped_ids)].bfloat16()
        results = []
        for assemble in (self._assemble, self._assemble_on_cuda):
            logits = kept.new_full(probe.shape, torch.nan)
            best = assemble(logits, hidden, kept, estimates)
            distinct = best.sort().values.diff().count_nonzero()
            results.append((logits, logits.gather(1, best).sort().values, distinct))
        hidden.normal_(generator=torch.Generator(hidden.device).manual_seed(0))
        ids, rescored = best % len(self.rows), torch.zeros_like(logits)
        cuda_select.rescore(rescored, hidden, ids, self.rows, self.bias)
        exact = (self.rows[ids].float() * hidden.float()[:, None]).sum(2) + (0 if self.bias is None else self.bias[ids])
        if not all(map(torch.equal, *results)) or (rescored.gather(1, ids) - exact).norm() > 0.01 * exact.norm():
            raise SurgeryError(f"Rescue's CUDA kernels are wrong under torch {torch.__version__}. Prune without it.")

    def _rescore(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """Each rank scores the candidates whose rows it holds."""
        rows = self.rows
        local = ids - self.shard.rank * len(rows)
        held = local.clamp(0, len(rows) - 1)
        exact = torch.bmm(F.embedding(held, rows).float(), hidden.float()[:, :, None])[:, :, 0]
        exact = self.shard.all_reduce(exact.masked_fill(held != local, 0))
        return exact if self.bias is None else exact + self.bias[ids]


def load_rescue(
    marker: Marker,
    files: ModelFiles,
    model: nn.Module,
    device: torch.device,
    dtype: torch.dtype,
    shard: Shard = ALONE,
) -> Rescue:
    """Read a checkpoint's screen and pack it for `device`. A tied model lends the rows from its embedding."""
    from safetensors import SafetensorError, safe_open  # not above: the head benchmark runs with torch alone

    spec = marker.rescue
    assert spec is not None
    share = round_up(marker.full_vocab, ROW_TILE * shard.size) // shard.size if shard.size > 1 else marker.full_vocab
    try:
        with safe_open(files.need(spec.file), "pt") as stored:
            read, names = stored.get_tensor, stored.keys()
            packed = Int4Rows(read("screen.codes"), read("screen.scales"), read("screen.zeros"))
            screen = Screen(packed, read("screen.mean"), read("original.bias") if "original.bias" in names else None)
        with safe_open(files.need(spec.rows_file), "pt") as stored:
            original = stored.get_tensor(spec.rows_tensor)  # mapped, not read
    except SafetensorError as error:
        raise SurgeryError(f"The rescue tensors of {files.model} are damaged ({error}). Prune again.") from error
    if len(original) != marker.full_vocab:
        raise SurgeryError(f"{spec.rows_tensor} of {files.model} has {len(original)} rows, not {marker.full_vocab}.")
    rows = _embedding_of(model, original, device, shard) if spec.tied else None
    if rows is None:
        mine = original[shard.rank * share : (shard.rank + 1) * share].to(dtype)
        return Rescue(marker, screen, F.pad(mine, (0, 0, 0, share - len(mine))), device, shard)
    return Rescue(marker, screen, rows, device, shard)


def _embedding_of(model: nn.Module, original: Tensor, device: torch.device, shard: Shard) -> nn.Module | None:
    """The module that holds this rank's share of `original`. A later pipeline stage or another device has none.

    It is found by its contents: names differ between engines, and an engine may rescale an embedding as it loads.
    """
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if not isinstance(weight, Tensor) or weight.shape[1:] != original.shape[1:] or weight.device != device:
            continue
        mine = original[shard.rank * len(weight) : (shard.rank + 1) * len(weight)]
        if len(weight) * shard.size >= len(original) and len(mine):
            sample = torch.linspace(0, len(mine) - 1, 16, device="cpu").long()
            if weight.is_floating_point() and torch.equal(weight[sample].cpu(), mine[sample].to(weight.dtype)):
                return module
    return None
