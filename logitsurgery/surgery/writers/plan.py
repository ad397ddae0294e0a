"""What `prune` is asked for, and the plan that `prune` makes before it writes anything."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.runtime_patch.format.keepset_files import read_keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.origin import home_of, source_field
from logitsurgery.surgery.checkpoint.saving import Changes, Rewrite
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary
from logitsurgery.surgery.inference.runner import Placement
from logitsurgery.surgery.keepset.origin import read_for
from logitsurgery.surgery.options.fields import PathLike
from logitsurgery.surgery.options.making import PruneOptions

DEFAULT_KEEPSET = "keepset.json"


@dataclass(frozen=True, kw_only=True)
class PruneJob:
    """`prune`'s options, with the model that they name opened and the output's path checked."""

    options: PruneOptions
    checkpoint: Checkpoint
    output: Path
    placement: Placement

    @cached_property
    def source(self) -> dict[str, str | None]:
        """The `source` field that names the original model in the output. A dry run gets none, and writes no note."""
        return {} if self.options.dry_run else source_field(self.checkpoint, home_of(self.checkpoint, self.output))


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What the new checkpoint will be. The fields are copied into `prune`'s result."""

    kind: str
    head: str
    kept: int
    full_vocab: int
    quantization: str | None = None
    untied: bool = False
    head_bytes_before: int
    head_bytes_after: int
    rescue_bytes: int = 0
    added_bytes: int
    model_bytes: int | None = None  # The size of a trimmed model's tensors.
    left_out: int = 0  # The number of the keepset's ids for which a drafter's head has no row.


@dataclass(frozen=True)
class BuiltHead:
    """The new tensors and files, and what was learnt while making them."""

    changes: Changes
    calibration_tokens: int = 0
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How to write one kind of checkpoint. To add a kind, subclass `Plan` and add a planner to `commands/prune.py`."""

    summary: Summary
    rewrite: Rewrite
    warnings: list[str]  # Warnings about this run. They may name the user's files.
    engine_limits: list[str] = field(default_factory=list)  # Serving limits, which the model card lists.
    new_files: list[str] = field(default_factory=list)  # Files to write beside the config and the card.

    def make(self) -> BuiltHead:
        """Build the new head. This is the slow part, which reads the head's rows, and a dry run skips it."""
        raise NotImplementedError


def check_keepset_exists(path: PathLike | None) -> None:
    if path is None and not Path(DEFAULT_KEEPSET).exists():
        raise SurgeryError("There is no keepset.json here. Run `logitsurgery build-keepset` first, or pass --keepset.")
    if path is not None and not Path(path).exists():
        raise SurgeryError(f"There is no keepset at {path}.")


def load_keepset(
    path: PathLike | None, checkpoint: Checkpoint, vocab: int, vocabulary: Vocabulary | None = None
) -> tuple[Keepset, Vocabulary | None, list[str]]:
    """The keepset, checked against the tokenizer of `checkpoint`. A keepset with no fingerprint needs no tokenizer."""
    path = DEFAULT_KEEPSET if path is None else path
    try:
        vocabulary = vocabulary or load_vocabulary(checkpoint)
    except SurgeryError as error:
        keepset = read_keepset(path, vocab)
        if keepset.fingerprint:
            raise
        return keepset, None, [f"The keepset was not checked against the tokenizer. {error}"]
    keepset = read_for(path, vocab, vocabulary)
    warnings = [] if keepset.fingerprint else [f"{path} names no tokenizer, so only its size could be checked."]
    return keepset, vocabulary, warnings
