"""Studies and their reports."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from patchlens.contracts.options import Plugin, option

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure

    from patchlens import Lab

Verdict = Literal["agrees", "differs", "mixed", "too few examples"]


@dataclass(frozen=True)
class Section:
    """A figure or, without `draw`, a table. Its data is the result of `sql`, which the report shows."""

    title: str
    caption: str
    sample: str
    sql: str
    draw: Callable[[pl.DataFrame, Figure], object] | None = None


@dataclass(frozen=True)
class Finding:
    """A claim beside what was measured. `rule` says what the measurement must show for the claim to hold."""

    claim: str
    measured: str
    verdict: Verdict
    rule: str = ""


@dataclass(frozen=True)
class Report:
    title: str
    intro: str
    sections: Sequence[Section]
    findings: Sequence[Finding] = ()


class Study(Plugin):
    """A chain of runs that ends in a report."""

    default_model: ClassVar[str | None] = None

    scale: Literal["quick", "paper"] = option("quick", "How many examples to use.")

    @abstractmethod
    def run(self, lab: Lab) -> Report:
        """Make the runs with `lab.run(..., step=NAME)`, which uses the study's model unless told otherwise."""
