"""Methods and trainers."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pydantic import PrivateAttr

from patchlens.contracts.options import Plugin, option
from patchlens.contracts.rows import Row, Rows, Saved, View
from patchlens.contracts.standing import StandingEdit, StandingEdits
from patchlens.contracts.task import Example, Task

if TYPE_CHECKING:
    import polars as pl
    import torch
    from matplotlib.figure import Figure

    from patchlens import Model, Prompt, Run

Results = Iterable[Row | Rows | Saved]


@dataclass(frozen=True)
class Context:
    """What `prepare`, `follow_ups` and `finish` can see. `model` and `task` are None for a method that needs none."""

    model: Model
    task: Task
    examples: Sequence[Example]
    sql: Callable[[str], pl.DataFrame]  # A read-only query, with $run for this run's id. Views hide it until it ends.
    tensor: Callable[[str], torch.Tensor]  # A tensor that this run has saved.
    tokenize: Callable[[Sequence[Example]], list[Prompt]]  # Any examples, as the method's `run` would get them.


class Prepared(NamedTuple):
    standing: Sequence[StandingEdit] = ()  # Each with what its own `prepare` returned.
    own: Any = None
    follow_ups: Sequence[Any] = ()


class Producer(Plugin):
    """Whatever makes a run: its tables, views and figure."""

    tables: ClassVar[Sequence[type[Row]]] = ()
    views: ClassVar[Sequence[View]] = ()
    # A query for the short table that a finished run prints, with $run for the run's id.
    headline: ClassVar[str | None] = None

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        """Draw a run from its stored frames."""
        from patchlens.figures import plot_default

        plot_default(run.frame(), figure)


class Method(Producer):
    """An analysis: its options, its rows, and its steps, of which only `run` is required."""

    needs_model: ClassVar[bool] = True
    needs_task: ClassVar[bool] = True
    joins_chunks: ClassVar[bool] = False  # Whether `run` may get several short chunks at once, which is faster.

    correct_only: bool = option(False, "Use only the examples whose answer greedy decoding gives.")
    skip_unequal: bool = option(False, "Leave out the pairs whose two prompts differ in length, and count them.")
    edits: StandingEdits = option((), "Edits that stand throughout, as in `zero 9.6; scale mlp_out:3 by=2 at=all`.")
    seed: int = option(0, "Seed of any random choice.", ge=0, lt=2**63)

    _prepared: Prepared = PrivateAttr(Prepared())

    @property
    def prepared(self) -> Any:
        """What `prepare` returned."""
        return self._prepared.own

    def standing_edits(self) -> Sequence[StandingEdit]:
        """Those that the model has in every step. By default, the option `edits`."""
        return self.edits

    def prompts_for(self, model: Model, examples: Iterable[Example | Prompt]) -> list[Prompt]:
        """The prompts that `run` gets. With an option `metric`, each ends where that metric is read."""
        metric = getattr(self, "metric", None)
        is_known = isinstance(metric, str) and metric in model.metrics
        return model.as_scored(examples, str(metric)) if is_known else model.tokenize(examples)

    def prepare(self, context: Context) -> Any:
        """Runs once, before the chunks, and again when a run resumes."""

    @abstractmethod
    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        """Yield the rows of one chunk. Without a task `prompts` is empty; without a model they have no tokens."""

    def follow_ups(self, context: Context) -> Iterable[Any]:
        """Name pieces of work that need all chunks to be done. It must name the same ones when a run resumes."""
        return ()

    def run_follow_up(self, model: Model, follow_up: Any) -> Results:
        """Yield the rows of one follow-up. Like a chunk, it runs on any worker, and is committed with its own mark."""
        raise NotImplementedError(f"{type(self).__name__} names follow-ups, so it needs `run_follow_up`.")

    def finish(self, context: Context) -> Results:
        """Runs once, after all chunks and follow-ups."""
        return ()


class Trainer(Producer):
    """Trains a model on a task, in stages that each end in a checkpoint."""

    @abstractmethod
    def stages(self) -> int:
        """How many stages there are."""

    @abstractmethod
    def train(self, task: Task, out: Path, device: str) -> Iterator[Results]:
        """Yield the rows of every stage from the first. Stages that `out` already holds are read, not repeated."""

    @abstractmethod
    def is_trained(self, task: Task, out: Path) -> bool:
        """Whether `out` holds the finished model. Raises PatchlensError if it holds something else."""
