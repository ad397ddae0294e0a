"""What `verify` is asked for, and the reference that follows from it."""

from dataclasses import dataclass, replace
from pathlib import Path

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint, open_checkpoint
from logitsurgery.surgery.checkpoint.origin import open_original
from logitsurgery.surgery.checkpoint.stored_head import open_head
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary
from logitsurgery.surgery.inference.runner import Placement
from logitsurgery.surgery.io.outputs import check_output_file
from logitsurgery.surgery.keepset.origin import sources_of
from logitsurgery.surgery.options.fields import PathLike
from logitsurgery.surgery.scoring.gates import Limits
from logitsurgery.surgery.scoring.reference import Reference, from_model, read_reference
from logitsurgery.surgery.scoring.texts import TextOptions, choose_text


@dataclass(frozen=True, kw_only=True)
class VerifyJob:
    """The arguments that apply to every kind of candidate."""

    reference: str | None
    text: TextOptions
    limits: Limits
    placement: Placement
    trust_remote_code: bool
    outputs: tuple[PathLike | None, ...]

    def open(self, model: PathLike) -> Checkpoint:
        return open_checkpoint(model, self.trust_remote_code)


def open_reference(job: VerifyJob, checkpoint: Checkpoint | None) -> Checkpoint | Reference:
    """The model or the recorded file that was named, or else the model that `checkpoint` was made from."""
    name = job.reference
    if name is None:
        return checked_model(job, open_original(checkpoint))
    if not Path(name).is_file() and not name.endswith(".safetensors"):
        return checked_model(job, job.open(name).with_weights())
    if job.text.corpus:
        raise SurgeryError(f"{name} holds its own text, so --corpus does not apply. Record that corpus.")
    return read_reference(Path(name))


def checked_model(job: VerifyJob, model: Checkpoint) -> Checkpoint:
    for output in job.outputs:
        check_output_file(output, (), model.folder)
    if model.marker is None and len(open_head(model)) < model.vocab_size:
        raise SurgeryError(f"{model.name} was itself pruned by PCK-04. Name the original model with --reference.")
    return model


def name_of(job: VerifyJob, original: Checkpoint | Reference) -> str:
    return original.name if isinstance(original, Checkpoint) else str(job.reference)


def check_same_tokenizer(original: Checkpoint | Reference, vocabulary: Vocabulary, name: str) -> None:
    if isinstance(original, Checkpoint):
        theirs = (original.name, original.vocab_size, load_vocabulary(original).fingerprint)
    else:
        theirs = (original.model, original.full_vocab, original.fingerprint)
    if theirs[1:] != (vocabulary.size, vocabulary.fingerprint):
        raise SurgeryError(
            f"{name} and the reference, {theirs[0]}, have different tokenizers, so they can't be compared."
        )


def score_reference(
    job: VerifyJob,
    original: Checkpoint | Reference,
    vocabulary: Vocabulary,
    keepset: Keepset | None,
    stop_ids: list[int],
    context: int,
) -> Reference:
    locations = [source.get("location") for source in sources_of(keepset)] if keepset else []
    for output in job.outputs:
        check_output_file(output, locations)
    if isinstance(original, Reference):
        return original.first(job.text.max_tokens) if job.text.max_tokens else original
    text = choose_text(replace(job.text, always_built_in=True), original, vocabulary, context, keepset)
    return from_model(original, vocabulary.fingerprint, text, stop_ids, job.placement)
