"""Why a figure is missing, or should not be trusted too far."""

from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.io.paths import without_paths
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.keepset.origin import seen_sources
from logitsurgery.surgery.scoring.figures import Figures
from logitsurgery.surgery.scoring.gates import Limits
from logitsurgery.surgery.scoring.reference import Reference
from logitsurgery.surgery.scoring.scores import TopLogprobs
from logitsurgery.surgery.scoring.texts import BUILT_IN, Text
from logitsurgery.surgery.verify.candidate import Candidate
from logitsurgery.surgery.verify.verdict.result import VerifyResult


def unavailable(figures: Figures, reference: Reference, candidate: Candidate, has_copies: bool) -> dict[str, str]:
    served = isinstance(candidate.scores, TopLogprobs)
    listed = served or isinstance(reference.scores, TopLogprobs)
    not_finite = "the candidate gave NaN or infinite logits"
    steps = "a decode step does not give the logprob of the text's own token" if served else not_finite
    reasons = {
        "kl_kept": "a server lists only its top tokens, which bounds KL from below alone" if listed else not_finite,
        "max_logit_error": "servers and recorded references give logprobs, not logits" if listed else not_finite,
        "target_miss_rate": steps,
        "perplexity": steps if figures.target_miss_rate is None else "no target token can be emitted",
    }
    missing = {name: reason for name, reason in reasons.items() if getattr(figures, name) is None}
    if candidate.reachable is None:
        missing["lost_mass"] = "a server does not say which tokens it dropped, so without --keepset this is a bound"
    if not has_copies:
        missing["copy_miss_rate"] = (
            "the text lacks the prompts that copy values. An older reference must be recorded anew"
        )
    return missing


@stage("Looking for text that the keepset has seen")
def overlap_warnings(keepset: Keepset | None, text: Text, vocabulary: Vocabulary) -> list[str]:
    keys = {window.key for window in text.windows if not window.source.startswith(BUILT_IN)}
    if keepset is None or not keys:
        return []
    overlap = seen_sources(keepset, keys, set(text.locations), vocabulary)
    warnings = [
        f"Can't tell whether this text was among what the keepset counted in {name}." for name in overlap.unknown
    ]
    if overlap.sources:
        count = f"{overlap.documents:,}" if overlap.is_exact else f"At least {overlap.documents:,}"
        warnings.append(
            f"{count} of these {len(keys):,} documents were used to build the keepset ({', '.join(overlap.sources)}), "
            "so the figures are too good. Verify on unseen text, or omit --corpus to use the held-out documents."
        )
    return [without_paths(warning, [*overlap.sources, *overlap.unknown]) for warning in warnings]


def cautions(result: VerifyResult, limits: Limits) -> list[str]:
    found = []
    if result.perplexity_flattered:
        found.append(
            "Perplexity fell, but only because the dropped tokens' probability was shared out among the kept ones. "
            "Renormalising flatters it; it is no sign of quality."
        )
    if limits.listed_only:
        found.append("--listed-only: the gates took the better bounds, which see only the listed tokens.")
    return found
