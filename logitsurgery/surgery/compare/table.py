"""Puts each head's quality, speed, memory and commands together into the rows of `compare`'s table."""

from dataclasses import dataclass, replace

from logitsurgery.runtime_patch.kernels.screen import screen_bytes
from logitsurgery.surgery.checkpoint.schemes import Scheme
from logitsurgery.surgery.checkpoint.step_cost import StepCost
from logitsurgery.surgery.compare.command_lines import CommandLines
from logitsurgery.surgery.compare.quality import Quality
from logitsurgery.surgery.compare.result import ComparedHead
from logitsurgery.surgery.compare.speed import Speeds, pruned_name, trimmed_name
from logitsurgery.surgery.compare.trimmed import TrimmedModel


@dataclass(frozen=True, kw_only=True)
class Table:
    cost: StepCost
    stored_bytes: int  # The original's.
    tied: bool
    speeds: Speeds
    commands: CommandLines

    def full(self, quality: Quality) -> ComparedHead:
        return self._row("full", "full", quality, self.cost.vocab, self.cost.head, 0, (None, None))

    def rescue(self, quality: Quality) -> ComparedHead:
        """If it would step aside on this machine, its speed is the estimate for one where it does not."""
        added = self.speeds.screen_bytes or screen_bytes(self.cost.vocab, self.cost.hidden_size)
        commands = self.commands.whole("rescued", "--rescue")
        return self._row("rescue", "rescue", quality, self.cost.vocab, self.cost.rescued_head, added, commands)

    def pruned(self, size: int, quality: Quality) -> ComparedHead:
        read = size * self.cost.row
        return self._row(
            pruned_name(size), "pruned", quality, size, read, self._added(read), self.commands.pruned(size)
        )

    def trimmed(self, model: TrimmedModel, quality: Quality) -> ComparedHead:
        size, figures = len(model.ids.kept), quality.figures
        row = self._row(
            trimmed_name(size), "trimmed", quality, size, size * self.cost.row,
            model.added_bytes, self.commands.pruned(size, trim=True),
        )  # fmt: skip
        return replace(
            row,
            decode_speedup=row.decode_speedup / (1 + (figures.token_growth or 0)),
            token_growth=figures.token_growth,
            bits_growth=figures.bits_growth,
        )

    def quantized(self, scheme: Scheme, quality: Quality) -> ComparedHead:
        read = self.cost.vocab * scheme.row_bytes(self.cost.hidden_size)
        commands = self.commands.whole(scheme.name, "--quantize", scheme.name, "--keep-all")
        return self._row(scheme.name, "quantized", quality, self.cost.vocab, read, self._added(read), commands)

    def _added(self, head_bytes: float) -> float:
        """A tied model still needs the original rows, as its embedding."""
        return head_bytes if self.tied else head_bytes - self.cost.head

    def _row(
        self,
        name: str,
        kind: str,
        quality: Quality,
        rows: int,
        read_bytes: float,
        added_bytes: float,
        commands: tuple[str | None, str | None],
    ) -> ComparedHead:
        figures, gates = quality.figures, quality.gates
        speedup = self.speeds.speedups.get(name, self.cost.head / read_bytes)
        return ComparedHead(
            name=name,
            passed=all(gate.passed for gate in gates),
            top1_agreement=figures.top1_agreement,
            copy_miss_rate=quality.copy_miss_rate,
            decode_speedup=self.cost.speedup(self.cost.head / speedup),
            head_speedup=speedup,
            measured=name in self.speeds.speedups,
            lost_mass=figures.lost_mass,
            kl_kept=figures.kl_kept,
            kind=kind,
            rows=rows,
            added_bytes=round(added_bytes),
            gates=gates,
            command=commands[0],
            verify_command=commands[1],
            stored_bytes=self.stored_bytes + (0 if kind == "rescue" else round(added_bytes)),
        )
