"""A verdict in one line, for a model card. It names no path."""

from logitsurgery.surgery.scoring.display import GATES, number
from logitsurgery.surgery.verify.verdict.result import VerifyResult


def summary_line(result: VerifyResult) -> str:
    tested, sources = result.tested, len(result.by_source)
    text = f"{sources} source{'s' * (sources > 1)} of text" if sources else "the built-in prompts alone"
    gates = [
        f"{GATES[gate.figure]} {number(gate.figure, gate.value)} "
        + ("(no limit)" if gate.limit is None else f"(limit {number(gate.figure, gate.limit)})")
        for gate in result.gates
    ]
    problems = "".join(f" Problem: {cause}." for cause in dict.fromkeys(problem.cause for problem in result.problems))
    return (
        f"{result.verdict}. logitsurgery {tested.version} scored {result.positions:,} positions of {text} on "
        f"{tested.date}: {', '.join(gates)}.{problems} That says nothing of other kinds of text."
    )
