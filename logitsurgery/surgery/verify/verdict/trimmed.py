"""The verdict on a trimmed model, and what to do about it."""

from logitsurgery.surgery.scoring.figures import Figures
from logitsurgery.surgery.scoring.gates import Gate, Limits, is_inconclusive
from logitsurgery.surgery.scoring.texts import BUILT_IN
from logitsurgery.surgery.scoring.trimmed import SHATTERED, TrimmedQuality
from logitsurgery.surgery.scoring.trimmed_copies import TrimmedCopies
from logitsurgery.surgery.verify.checks.findings import Findings
from logitsurgery.surgery.verify.verdict.advice import copy_advice, text_advice
from logitsurgery.surgery.verify.verdict.result import VerifyResult
from logitsurgery.surgery.verify.verdict.setup import Setup


def judge_trimmed(setup: Setup, limits: Limits, findings: Findings, quality: TrimmedQuality | None) -> VerifyResult:
    """`quality` is None if the model is too broken to score."""
    quality = quality or TrimmedQuality(Figures(), {}, {}, TrimmedCopies(), 0)
    gates = [*limits.judge_trimmed(quality.gated), limits.judge_copies(quality.copies.gated_rates)]
    each, copies = quality.by_source, quality.copies.copies
    unavailable = {} if copies.values else {"copy_miss_rate": "the source itself copies none of the values"}
    return VerifyResult(
        **vars(quality.figures),
        passed=not findings.problems and all(gate.passed for gate in gates),
        inconclusive=not findings.problems and is_inconclusive(gates),
        candidate=setup.candidate,
        reference=setup.reference,
        tested=setup.tested,
        gates=gates,
        problems=findings.problems,
        kept=setup.tested.rows,
        by_source={name: one for name, one in each.items() if not name.startswith(BUILT_IN)},
        built_in={name.removeprefix(BUILT_IN): one for name, one in each.items() if name.startswith(BUILT_IN)},
        copied_values=len(copies.values),
        copy_miss_rate=copies.miss_rate,
        copy_misses=quality.copies.misses,
        unavailable=unavailable,
        advice=[] if findings.problems else [*_advise(gates), *text_advice(gates, quality.gated)],
        warnings=[*findings.warnings, *_cautions(quality, limits)],
    )


def _advise(gates: list[Gate]) -> list[str]:
    failed = {gate.figure: gate for gate in gates if not gate.passed and not gate.positions_needed}
    advice = []
    if gate := failed.get("shattered"):
        advice.append(
            f"In {gate.source}, some documents need over {SHATTERED:.0%} more tokens. They are most likely in a "
            "language that the keepset lacked. Build it again with --keep-script for their script, or with such text."
        )
    elif gate := failed.get("added_bits") or failed.get("token_growth"):
        advice.append(
            f"{gate.source} uses many dropped tokens. Build the keepset with more text like it, or with a larger "
            "--size. To leave a whole script as it was, use --keep-script."
        )
    if gate := failed.get("copy_miss_rate"):
        advice.append(copy_advice(gate))
    if failed:
        advice.append("If speed matters and size does not, rescue the source instead. That keeps its answers.")
    return advice


def _cautions(quality: TrimmedQuality, limits: Limits) -> list[str]:
    found = []
    if quality.unscored_share > 0.05:
        found.append(
            f"{quality.unscored_share:.0%} of the positions were left out, because they no longer fit the context or "
            "the two cuts could not be lined up."
        )
    if (limits.max_lost_mass, limits.max_kl) != (Limits.max_lost_mass, Limits.max_kl):
        found.append("--max-lost-mass and --max-kl do not apply to a trimmed model. Use --max-added-bits.")
    return found
