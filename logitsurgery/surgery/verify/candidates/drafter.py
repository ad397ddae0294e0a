"""An EAGLE-3 or DFlash drafter. A drafter writes no answer of its own, so only its files are checked."""

from collections.abc import Sequence
from dataclasses import replace

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.drafter import Drafter, drafter_tokens, find_drafter
from logitsurgery.surgery.checkpoint.folder import Checkpoint, open_checkpoint
from logitsurgery.surgery.checkpoint.stored_head import open_rows
from logitsurgery.surgery.checkpoint.tensors import Stored, batches
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.verify.candidates.facts import unscored
from logitsurgery.surgery.verify.evidence import Evidence, Findings, Tested
from logitsurgery.surgery.verify.gates import Quality

_NO_GATES = (
    "The logprob gates do not apply to a drafter: its target checks every token, so a dropped token costs only a "
    "draft. What is left to measure is how many drafts the engine accepts."
)


def examine(options: VerifyOptions, checkpoint: Checkpoint, drafter: Drafter) -> Evidence:
    if options.rescue:
        raise SurgeryError(f"{checkpoint.name} is a drafter ({drafter.kind}). Give --rescue its target instead.")
    rows = None
    try:
        tokens = drafter_tokens(checkpoint, drafter)
    except SurgeryError as error:
        findings = Findings.of_problem("structure", str(error))
    else:
        rows, findings = len(tokens), _check_rows(options, drafter, tokens)
    if options.corpus:
        findings += Findings(warnings=["The corpus was not used, because a drafter is not run."])
    return replace(
        unscored(options, checkpoint.name, "drafter", findings),
        tested=Tested(kind="drafter", rows=rows, full_vocab=checkpoint.vocab_size),
        quality=Quality(gates=()),
        kept=rows,
        remarks=(_NO_GATES,),
    )


def _check_rows(options: VerifyOptions, drafter: Drafter, tokens: Sequence[int]) -> Findings:
    if drafter.head is None:
        return Findings(warnings=["This drafter uses its target's head, so it has no rows to compare."])
    if options.reference is None:
        return Findings(
            warnings=["The head's rows were not compared. Name the model that they came from: --reference."]
        )
    reference = open_checkpoint(options.reference, options.trust_remote_code).with_weights()
    weight, reference_tokens = _rows_of(reference)
    row_of = {token: row for row, token in enumerate(reference_tokens)}
    for rows in batches(range(len(tokens)), weight.row_bytes):
        for row in rows:
            if tokens[row] not in row_of:
                return Findings.of_problem("head rows", f"{reference.name} has no row for token {tokens[row]}.")
        ours = drafter.head.rows(rows).float()
        theirs = weight.rows([row_of[tokens[row]] for row in rows]).float()
        if ours.shape != theirs.shape:
            return Findings.of_problem("head rows", f"The head's width differs from that of {reference.name}.")
        wrong = (ours != theirs).any(1).nonzero()[:, 0]
        if len(wrong):
            token = tokens[rows[int(wrong[0])]]
            return Findings.of_problem("head rows", f"The row of token {token} differs from that of {reference.name}.")
    return Findings()


def _rows_of(reference: Checkpoint) -> tuple[Stored, Sequence[int]]:
    """The reference is the original drafter, or the target if the drafter used the target's head."""
    drafter = find_drafter(reference)
    if drafter is None:
        head, tokens = open_rows(reference)
        return head.weight, tokens
    if drafter.head is None:
        raise SurgeryError(f"{reference.name} uses its target's head. Give that target to --reference.")
    return drafter.head, drafter_tokens(reference, drafter)
