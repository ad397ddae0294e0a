"""Puts each head's quality, speed, memory and commands together into the rows of `compare`'s table."""

from dataclasses import dataclass, replace

from logitsurgery.runtime_patch.kernels.screen import screen_bytes
from logitsurgery.surgery.checkpoint.schemes import Scheme
from logitsurgery.surgery.checkpoint.step_cost import StepCost
from logitsurgery.surgery.corpus.corpus import as_list
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.io.paths import command, new_output
from logitsurgery.surgery.options.measuring import CompareOptions
from logitsurgery.surgery.verify.compare.heads import TrimmedModel
from logitsurgery.surgery.verify.compare.result import ComparedHead
from logitsurgery.surgery.verify.compare.speed import Speeds, pruned_name, trimmed_name
from logitsurgery.surgery.verify.gates import Quality, judge, limit_flags


@dataclass(frozen=True, kw_only=True)
class CommandLines:
    """The commands that make and verify each head. They repeat `compare`'s options, to give the same verdict."""

    model: str
    options: CompareOptions

    def whole(self, suffix: str, *flags: str) -> tuple[str, str]:
        """For a head that keeps every row: the `prune` command and the `verify` command."""
        output = new_output(self.model, suffix)
        make = self._command("prune", self.model, *flags, "-o", output)
        return make, self._verify(output, *self._corpus_flags())

    def pruned(self, size: int, trim: bool = False) -> tuple[str, str]:
        name, flags = (f"trimmed-{size}", ["--trim"]) if trim else (str(size), [])
        keepset, output = new_output(self.model, f"{name}.json"), new_output(self.model, name)
        build = self._command("build-keepset", self.model, *self._corpus_flags(), *flags, "--size", size, "-o", keepset)
        prune = self._command("prune", self.model, *flags, "--keepset", keepset, "-o", output)
        return f"{build} && {prune}", self._verify(output)

    def _verify(self, output: str, *flags: object) -> str:
        options = self.options
        limit = ("--max-tokens", options.max_tokens) if options.max_tokens else ()
        device = ("--device", options.device) if options.device else ()
        dtype = ("--dtype", options.dtype) if options.dtype else ()
        return self._command("verify", output, *flags, *limit, *limit_flags(options), *device, *dtype)

    def _corpus_flags(self) -> list[object]:
        reading = ReadOptions.of(self.options)
        flags: list[object] = [word for spec in as_list(self.options.corpus) for word in ("--corpus", spec)]
        flags += [word for name in reading.field_names for word in ("--field", name)]
        flags += ["--all-roles"] if reading.all_roles else []
        flags += ["--skip-bad-records"] if reading.skip_bad_records else []
        flags += ["--allow-framing"] if reading.allow_framing else []
        return [*flags, *(["--encoding", reading.encoding] if reading.encoding else [])]

    def _command(self, *words: object) -> str:
        return command(*words, *(["--trust-remote-code"] if self.options.trust_remote_code else []))


@dataclass(frozen=True, kw_only=True)
class Table:
    cost: StepCost
    stored_bytes: int  # The size of the original checkpoint's tensors.
    tied: bool
    speeds: Speeds
    commands: CommandLines

    def full(self, quality: Quality) -> ComparedHead:
        return self._row("full", "full", quality, self.cost.vocab, self.cost.head, 0, (None, None))

    def rescue(self, quality: Quality) -> ComparedHead:
        """If rescue would fall back to the dense product on this machine, the speed is estimated from bytes read."""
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
        figures, gates = quality.figures, judge(quality, self.commands.options)
        speedup = self.speeds.speedups.get(name, self.cost.head / read_bytes)
        return ComparedHead(
            name=name,
            passed=all(gate.passed for gate in gates),
            top1_agreement=figures.top1_agreement,
            copy_miss_rate=quality.copies.miss_rate,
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
