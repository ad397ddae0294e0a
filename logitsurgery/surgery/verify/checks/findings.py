"""What a check returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Problem:
    """Something that fails the candidate whatever its figures."""

    cause: str
    message: str


@dataclass(frozen=True)
class Findings:
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of_problem(cls, cause: str, message: str) -> "Findings":
        return cls([Problem(cause, message)])

    def __add__(self, other: "Findings") -> "Findings":
        return Findings([*self.problems, *other.problems], [*self.warnings, *other.warnings])
