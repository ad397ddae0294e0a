"""The basis in which a screen is rounded. Moving a row and a state into it leaves their product unchanged.

1. The mean row is taken out of every row.
2. Each column of the rows is scaled to the same spread, and the states get the inverse scale.
3. The 16 *lead* directions, in which the rows then vary most, are split off.
4. The *rest* is mixed by a seeded random rotation. That makes a row's rounding error a near-normal variable of known
   spread, whatever the state.

The rotation views a vector as a matrix with 64 columns. Each of its rounds flips random signs, and multiplies by a
random orthogonal matrix on either side. So nothing here needs an H x H matrix.

Steps 1 to 3 are fitted to a sample of the rows. They decide only how many rows are rescored, never a logit.
"""

from dataclasses import dataclass, fields

import torch
import torch.nn.functional as F
from torch import Tensor

SEED = 0
LEAD = 16
SIDE = 64  # The number of columns of the matrix that the rotation views a vector as.
ROUNDS = 3  # After one round a sparse vector is still far from normal. The third is a margin.
SAMPLED_ROWS = 4096
_POWER_STEPS = 5


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Basis:
    """The tensors that move a state into the screen's basis, all fp32. D is H, padded to a multiple of SIDE."""

    column_scale: Tensor  # [D] A state is multiplied by this first, and a row is divided by it.
    lead: Tensor  # [LEAD + 1, D] The orthonormal lead directions, and last the mean row, in the scaled columns.
    lead_balance: Tensor  # [LEAD] A state's lead is multiplied by this, and a row's is divided by it.
    signs: Tensor  # [ROUNDS, D / SIDE, SIDE]
    left: Tensor  # [ROUNDS, D / SIDE, D / SIDE] A round is `left @ (signs * matrix) @ right`.
    right: Tensor  # [ROUNDS, SIDE, SIDE]

    @property
    def width(self) -> int:
        """D, the padded hidden size."""
        return self.column_scale.shape[0]

    def tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]


def basis_bytes(hidden_size: int) -> int:
    width = round_up(hidden_size, SIDE)
    return 4 * ((LEAD + 2 + ROUNDS) * width + LEAD + ROUNDS * ((width // SIDE) ** 2 + SIDE**2))


def rotate(vectors: Tensor, signs: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Apply the random rotation to [N, D] `vectors`, in place."""
    matrices = vectors.view(len(vectors), -1, SIDE)
    spare = torch.empty_like(matrices)
    for index in range(ROUNDS):
        torch.matmul(matrices.mul_(signs[index]), right[index], out=spare)
        torch.bmm(left[index].expand(len(spare), -1, -1), spare, out=matrices)
    return vectors


def fit_basis(rows: Tensor) -> Basis:
    hidden_size = rows.shape[1]
    padding, lead_count = -hidden_size % SIDE, min(LEAD, hidden_size // 2)
    generator = torch.Generator("cpu").manual_seed(SEED)
    rotation = _draw_rotation((hidden_size + padding) // SIDE, generator)
    sample, mean = _centred_sample(rows)
    sample /= sample.abs().max().clamp(min=1e-30)  # No square below can now overflow.

    directions, _ = _principal_directions(sample, lead_count, generator)
    column_scale = _spread_of_columns(sample, directions)
    directions, variances = _principal_directions(sample.div_(column_scale), lead_count, generator)
    # The fourth root shares a direction's size evenly between rows and states.
    balance = (variances / variances[:1]).nan_to_num(1).clamp(min=1e-8) ** 0.25
    lead = torch.cat([F.pad(directions, (0, 0, 0, LEAD - lead_count)), (mean / column_scale)[None]])
    return Basis(
        F.pad(column_scale, (0, padding), value=1),
        F.pad(lead, (0, padding)).contiguous(),
        F.pad(balance, (0, LEAD - lead_count), value=1),
        *(part.to(rows.device) for part in rotation),
    )


def suits(basis: Basis, rows: Tensor) -> bool:
    """Whether `basis` still fits `rows`, as after fine-tuning, but not once real weights replace dummy weights."""
    sample, mean = _centred_sample(rows)
    shift = mean - (basis.lead[LEAD] * basis.column_scale)[: len(mean)]
    if not shift.norm() <= 0.2 * sample.norm(dim=1).mean():
        return False
    sample /= basis.column_scale[: len(mean)] * sample.abs().max().clamp(min=1e-30)
    directions = basis.lead[: min(LEAD, len(mean) // 2), : len(mean)]
    lead = sample @ directions.T
    rest = sample.addmm_(lead, directions, alpha=-1)
    _, largest_in_rest = _principal_directions(rest, 1, torch.Generator("cpu").manual_seed(SEED))
    return bool(largest_in_rest <= 2 * lead.square().mean(0).min())


def _centred_sample(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Rows from all over the head in fp32, less their mean, and that mean."""
    sample = rows[:: -(-len(rows) // SAMPLED_ROWS)].to(torch.float32, copy=True).nan_to_num_(0, 0, 0)
    lengths = sample.norm(dim=1, keepdim=True)
    # Long rows are shortened. One huge row would otherwise move the mean, and so add to every other row's error.
    sample *= (4 * lengths.quantile(0.9) / lengths).nan_to_num(0).clamp(max=1)
    mean = sample.mean(0)
    return sample.sub_(mean), mean


def _principal_directions(sample: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The [count, H] directions in which a sample varies most, and its variance in each, by subspace iteration."""
    size = sample.shape[1]
    space = torch.randn(size, min(size, 2 * LEAD), generator=generator, device="cpu", dtype=torch.float32).to(sample)
    # The small factorizations run on the CPU, which spares a GPU the memory of its solver library.
    for _ in range(_POWER_STEPS):
        orthonormal = torch.linalg.qr((sample.T @ (sample @ space)).cpu().double()).Q
        space = orthonormal.to(sample)
    within = (sample @ space).cpu().double()
    variances, vectors = torch.linalg.eigh(within.T @ within / len(sample))
    return (orthonormal @ vectors).T.flip(0)[:count].to(sample), variances.flip(0)[:count].to(sample)


def _spread_of_columns(sample: Tensor, directions: Tensor) -> Tensor:
    """[H] each column's spread outside of `directions`, relative to the median column's.

    Real states are largest in the columns of smallest spread, so evening out the spread shortens the states.
    """
    squares = sample.new_zeros(sample.shape[1])
    for chunk in sample.split(256):
        squares += torch.addmm(chunk, chunk @ directions.T, directions, alpha=-1).square_().sum(0)
    return (squares / squares.median()).nan_to_num(1).sqrt().clamp(1 / 8, 8)


def _draw_rotation(height: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """`Basis.signs`, `left` and `right`. They are drawn on the CPU, so that every device gets the same ones."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(ROUNDS, *shape, generator=generator, device="cpu", dtype=torch.float64)

    def orthogonal(size: int) -> Tensor:
        """Uniformly random, then rounded to fp16, so that a GPU's tensor cores hold it exactly."""
        factors = torch.linalg.qr(normal(size, size))
        return (factors.Q * factors.R.diagonal(dim1=1, dim2=2).sign()[:, None]).half().float().contiguous()

    return normal(height, SIDE).sign().float(), orthogonal(height), orthogonal(SIDE)
