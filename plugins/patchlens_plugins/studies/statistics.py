"""Estimates with their uncertainty, and the verdicts that follow from them."""

from collections.abc import Iterable
from math import hypot, sqrt
from typing import NamedTuple

from patchlens import Finding, Run, Verdict
from patchlens_plugins.common.intervals import Count, Mean, summary, t_quantile

FEWEST = 10  # Examples below which a finding is not judged.
HOW_TO_READ = (
    "Intervals are 95%, and count the examples of one problem as one draw. A claim agrees if they bear out every part "
    "of its rule, differs if they contradict any part, and is otherwise mixed."
)


class Interval(NamedTuple):
    """An estimate with its 95% interval. It prints as a share."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.0%} ({self.low:.0%} to {self.high:.0%})"

    def at_least(self, threshold: float) -> Verdict:
        return "agrees" if self.low >= threshold else "differs" if self.high < threshold else "mixed"

    def at_most(self, threshold: float) -> Verdict:
        return "agrees" if self.high <= threshold else "differs" if self.low > threshold else "mixed"

    def minus(self, other: "Interval") -> "Interval":
        """Newcombe's interval of a difference. It errs on the wide side if the two rise and fall together."""
        difference = self.value - other.value
        down = hypot(self.value - self.low, other.high - other.value)
        up = hypot(self.high - self.value, other.value - other.low)
        return Interval(difference, difference - down, difference + up)


def all_of(parts: Iterable[Verdict]) -> Verdict:
    """The verdict on a claim that asserts several things."""
    found = set(parts)
    return "differs" if "differs" in found else "agrees" if found == {"agrees"} else "mixed"


def wilson(hits: float, count: float, quantile: float = 1.96) -> Interval:
    """Wilson's interval for independent draws."""
    value, spread = hits / count, quantile**2 / count
    centre = (value + spread / 2) / (1 + spread)
    margin = sqrt(spread * value * (1 - value) + spread**2 / 4) / (1 + spread)
    return Interval(value, max(0.0, centre - margin), min(1.0, centre + margin))


def clustered(value: float, stderr: float, examples: int, problems: int, quantile: float) -> Interval:
    """Wilson's interval, for as many independent draws as would give this standard error.

    Where all problems score alike, the error says nothing of how related their examples are, so each is one draw.
    """
    draws = min(examples, value * (1 - value) / stderr**2) if stderr > 1e-6 else problems
    return wilson(value * draws, draws, quantile)


def share(run: Run, query: str) -> Interval | None:
    """The mean of `value`, which lies in 0 to 1. The query gives it with `run_id` and `example_id`, once per example.

    None if there are too few examples, or all are of one problem.
    """
    mean = summary(f"({query})", "", Count("n", "value"), Mean("value", "value", stderr="stderr"), per_subset=False)
    problems = f"""SELECT count(DISTINCT coalesce(problem, example_id)) AS problems
        FROM ({query}) JOIN examples USING (run_id, example_id)"""
    found = run.sql(
        f"""SELECT value, stderr, n, problems, {t_quantile("(problems - 1)")} FROM ({mean}), ({problems})
        WHERE n >= {FEWEST} AND stderr NOT NULL"""
    )
    return None if found.is_empty() else clustered(*found.row(0))


def too_few(claim: str, rule: str) -> Finding:
    return Finding(claim, f"It takes {FEWEST} usable examples, from more than one problem.", "too few examples", rule)
