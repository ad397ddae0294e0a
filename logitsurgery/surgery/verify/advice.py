"""What to do about a failed gate.

Each command stands between backticks and runs as it is written. A command is printed only if its result is known to
pass on the text that was scored.
"""

import unicodedata
from collections import Counter

from logitsurgery.surgery.checkpoint.schemes import GROUP_SIZES, SCHEMES
from logitsurgery.surgery.io.paths import command, new_output
from logitsurgery.surgery.verify.evidence import Evidence, Recipe, Tested, is_head_sound
from logitsurgery.surgery.verify.figures import Figures
from logitsurgery.surgery.verify.gates import BySource, Gate
from logitsurgery.surgery.verify.sizes import AtSize, MissedToken
from logitsurgery.surgery.verify.spans import SHATTERED

# The Unicode names of these characters do not start with their script.
_SCRIPT_OF = {"CJK": "Han", "IDEOGRAPHIC": "Han", "FULLWIDTH": "Latin"}


def advise(evidence: Evidence, gates: list[Gate]) -> list[str]:
    if not is_head_sound(evidence.findings):
        return []
    quality, recipe, tested = evidence.quality, evidence.recipe, evidence.tested
    not_passed = [gate for gate in gates if not gate.passed and not gate.positions_needed]
    figures_of = {gate: quality.by_source.get(gate.source or "", quality.figures) for gate in not_passed}
    unsure = [gate for gate in not_passed if _only_unsure(figures_of[gate], gate)]
    failed = {gate.figure: gate for gate in not_passed if gate not in unsure}
    short = _text_advice(gates, quality.by_source)
    if "shattered" in quality.gates:
        return [*_trimming_advice(failed), *short]
    advice = []
    if (recipe.keepset is not None or tested.quantization) and (failed or quality.copies.missed):
        advice.append(_rescue_advice(recipe))
    advice += [*(_bounds_advice(figures_of[gate], gate.figure) for gate in unsure), *short]
    return advice + _head_advice(evidence, failed) if failed else advice


def _head_advice(evidence: Evidence, failed: dict[str, Gate]) -> list[str]:
    """Advice that separates the cost of dropped tokens from the cost of changed logits."""
    figures, loss, causes = evidence.quality.figures, evidence.pruning_loss, evidence.disagreement
    advice, quantization = [], evidence.tested.quantization
    misses = causes.dropped_tokens if causes else 0
    if quantization and loss and causes:
        advice.append(
            f"The top token differs at {misses + causes.changed_logits:.2%} of the positions: {misses:.2%} from "
            f"dropped tokens, and {causes.changed_logits:.2%} from quantization. All lost mass is from dropped tokens, "
            "and all KL over kept tokens from quantization."
        )
    if copies := failed.get("copy_miss_rate"):
        advice.append(_copy_advice(copies))
    agreement = failed.get("top1_agreement")
    fails_by_dropping = "lost_mass" in failed or (agreement is not None and 1 - misses < (agreement.limit or 0))
    if loss and loss.missed_tokens and (fails_by_dropping or (agreement and misses and not quantization)):
        advice += _pruning_advice(figures, loss.missed_tokens, misses)
    if loss:
        advice.append(_size_advice(loss.passing, evidence.recipe, evidence.tested))
    is_unexplained = agreement is not None and (figures.top1_agreement or 0) + misses < (agreement.limit or 0)
    if failed.keys() & {"kl_kept", "inexact_positions"} or is_unexplained:
        advice += _logit_advice(evidence)
    return advice


def _text_advice(gates: list[Gate], by_source: BySource) -> list[str]:
    """Advice for each source that has too little text for a verdict."""
    needed = {gate.source: gate.positions_needed for gate in gates if gate.source and gate.positions_needed}
    return [
        f"{source} has {by_source[source].positions:,} positions, which is too few to tell. It takes {count:,}, or "
        f"{count - by_source[source].positions:,} more. Give --corpus more such text, or raise --max-tokens."
        if source in by_source
        else f"{source} gave no held-out text. It takes {count:,} positions to tell. Give --corpus unseen text for "
        "each source."
        for source, count in needed.items()
    ]


def _copy_advice(gate: Gate) -> str:
    way_out = "If your answers never copy from a prompt, say so with --max-copy-misses 1."
    if gate.value is None:
        return f"No copied value could be tested. A reference from an earlier release must be recorded anew. {way_out}"
    return f"It misses {gate.value:.0%} of the names and identifiers that answers copy, in {gate.source}. {way_out}"


def _only_unsure(figures: Figures, gate: Gate) -> bool:
    low = figures.bounds.get(gate.figure, (None, None))[0]
    return low is not None and gate.limit is not None and low <= gate.limit


def _bounds_advice(figures: Figures, name: str) -> str:
    low, high = figures.bounds[name]
    return (
        f"{name} may well be fine, but a list of top tokens can't prove it: the bounds are {low:.2g} to "
        f"{high or float('inf'):.2g}. Verify the checkpoint itself against the model or a locally recorded reference, "
        "or accept the lower bound with --listed-only."
    )


def _prune(recipe: Recipe, suffix: str, *flags: object) -> str:
    """The end of a sentence: a `prune` command into a folder that does not exist yet, if the original is known."""
    if recipe.original is None:
        return "."
    output = new_output(recipe.original, suffix)
    return f": `{command('prune', recipe.original, *flags, *recipe.prune_flags, '-o', output)}`"


def _same_rows(recipe: Recipe) -> list[str]:
    if recipe.keepset is None:
        return ["--keep-all"]
    return ["--keepset", recipe.keepset, *([] if recipe.fill == "-inf" else ["--fill", recipe.fill])]


def _speed(recipe: Recipe, rows: int) -> str:
    cost = recipe.cost
    if cost is None:
        return ""
    return f", at an estimated {cost.speedup(rows * cost.row):.2f}x the original's decoding speed"


def _rescue_advice(recipe: Recipe) -> str:
    speed = ""
    if recipe.cost:
        speed = f", at an estimated {recipe.cost.speedup(recipe.cost.rescued_head):.2f}x the original's decoding speed"
    how = _prune(recipe, "rescued", "--rescue")
    return f"Rescue keeps the model's own answers and needs no keepset{speed}{how}"


def _size_advice(passing: AtSize | None, recipe: Recipe, tested: Tested) -> str:
    if passing is None:
        return "No K of this keepset's ranking would pass on this text."
    copies = ""
    if passing.copy_miss_rate:
        copies = f", but would still miss {passing.copy_miss_rate:.0%} of the values that answers copy from a prompt"
    rows = " unquantized rows" if tested.quantization else ""
    size = () if passing.size == tested.rows else ("--size", passing.size)
    how = _prune(recipe, str(passing.size), *_same_rows(recipe), *size)
    return f"K = {passing.size:,}{rows} would pass on this text{_speed(recipe, passing.size)}{copies}{how}"


def _logit_advice(evidence: Evidence) -> list[str]:
    """Advice for kept logits that differ from the reference's."""
    tested = evidence.tested
    if "inexact_positions" in evidence.quality.gates:
        return ["The screen drew a wrong token, which should not happen. Do not serve it, and report this."]
    if tested.quantization:
        return _quantization_advice(tested, tested.quantization)
    if tested.rows is None:
        return ["Pass the served keepset with --keepset, to tell dropped tokens from changed logits."]
    return [
        "The kept logits differ, which pruning alone does not cause. If the head is quantized, try another "
        "scheme. Otherwise check that both sides are the same model and run in the same --dtype."
    ]


def _quantization_advice(tested: Tested, name: str) -> list[str]:
    scheme, milder = SCHEMES.get(name), []
    if scheme and not tested.calibrated:
        milder.append("--calibration")
    if scheme and tested.group_size in GROUP_SIZES[:-1]:
        milder.append(f"--group-size {GROUP_SIZES[-1]}")
    if scheme and scheme.bits < 8:
        milder.append("an 8-bit scheme")
    untried = f" This run can't tell whether {' or '.join(milder)} would lessen that enough." if milder else ""
    return [f"Quantization ({name}) by itself changes too much.{untried}"]


def _pruning_advice(figures: Figures, missed: list[MissedToken], misses: float) -> list[str]:
    lost, recovered = figures.bounds["lost_mass"][0] or 0, sum(token.lost_mass for token in missed)
    advice = [
        f"Dropped tokens hold {lost:.1%} of the reference's probability, and its first choice at "
        f"{misses:.1%} of positions. Most missed: {', '.join(repr(token.text) for token in missed[:8])}."
    ]
    if figures.target_miss_rate is not None and figures.target_miss_rate < lost / 4:
        advice.append(
            "The keepset holds this text's own tokens but not what the model would write instead, so perplexity and "
            "target_miss_rate look fine while answers change. Build it from more text, or with --generate."
        )
    script = _main_script(missed)
    if script:
        advice.append(
            f"Most missed tokens are {script}, which the keepset barely covers. Build it with --keep-script {script}."
        )
    advice.append(
        f"Adding the {len(missed):,} worst tokens recovers {misses:.1%} of agreement and {recovered:.1%} of "
        "probability on this text. --save-missed writes them to a file, which you can give to --keep when you build a "
        "larger keepset. Verify on other text afterwards."
    )
    return advice


def _main_script(missed: list[MissedToken]) -> str | None:
    scripts: Counter[str] = Counter()
    for token in missed:
        letters = [character for character in token.text if character.isalpha()]
        if not letters or "\\x" in token.text:  # A part of a character is spelt as an escape.
            continue
        name = unicodedata.name(letters[0], "").partition(" ")[0]
        if name:
            scripts[_SCRIPT_OF.get(name, name.title())] += token.top1_misses
    name, count = scripts.most_common(1)[0] if scripts else ("Latin", 0)
    return name if name != "Latin" and count > scripts.total() / 2 else None


def _trimming_advice(failed: dict[str, Gate]) -> list[str]:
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
        advice.append(_copy_advice(gate))
    if failed:
        advice.append("If speed matters and size does not, rescue the source instead. That keeps its answers.")
    return advice
