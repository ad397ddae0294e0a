"""The commands that make and verify each kind of head. They run as they are written, from the working directory."""

from dataclasses import dataclass

from logitsurgery.surgery.corpus.corpus import as_list
from logitsurgery.surgery.io.paths import command, new_output
from logitsurgery.surgery.scoring.gates import Limits
from logitsurgery.surgery.scoring.texts import TextOptions


@dataclass(frozen=True, kw_only=True)
class CommandLines:
    """Holds what `compare` was given, which the commands must repeat to give the same head and the same verdict."""

    model: str
    text: TextOptions
    limits: Limits
    run_flags: tuple[str, ...]  # --device and --dtype.
    trust_remote_code: bool

    def whole(self, suffix: str, *flags: str) -> tuple[str, str]:
        """For a head that keeps every row: the command that makes it, and the one that verifies it."""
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
        limit = ("--max-tokens", self.text.max_tokens) if self.text.max_tokens else ()
        return self._command("verify", output, *flags, *limit, *self.limits.flags(), *self.run_flags)

    def _corpus_flags(self) -> list[object]:
        reading = self.text.reading
        flags: list[object] = [word for spec in as_list(self.text.corpus) for word in ("--corpus", spec)]
        flags += [word for name in reading.field_names for word in ("--field", name)]
        flags += ["--all-roles"] if reading.all_roles else []
        flags += ["--skip-bad-records"] if reading.skip_bad_records else []
        flags += ["--allow-framing"] if reading.allow_framing else []
        return [*flags, *(["--encoding", reading.encoding] if reading.encoding else [])]

    def _command(self, *words: object) -> str:
        return command(*words, *(["--trust-remote-code"] if self.trust_remote_code else []))
