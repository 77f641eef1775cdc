"""Estimates with their uncertainty, as findings state them."""

from math import sqrt
from typing import NamedTuple

from patchlens import Finding, Verdict

FEWEST = 10  # Examples below which a finding is not judged.


class Interval(NamedTuple):
    """A share with its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.0%} ({self.low:.0%} to {self.high:.0%})"

    def against(self, threshold: float) -> Verdict:
        return "agrees" if self.low >= threshold else "differs" if self.high < threshold else "mixed"


def wilson(hits: float, count: int) -> Interval:
    """With hits that are shares between 0 and 1, the interval errs on the wide side."""
    share, z = hits / count, 1.96
    centre, margin = share + z * z / (2 * count), z * sqrt(share * (1 - share) / count + z * z / (4 * count * count))
    return Interval(
        share, max(0.0, (centre - margin) / (1 + z * z / count)), min(1.0, (centre + margin) / (1 + z * z / count))
    )


def too_few(claim: str, count: int) -> Finding:
    return Finding(claim, f"{count} usable examples, and at least {FEWEST} are needed.", "too few examples")
