"""Built-in tasks."""

from patchlens import Metric, Task, hookimpl
from patchlens_tasks.file.task import File
from patchlens_tasks.generated import Generated
from patchlens_tasks.greater_than import GreaterThan, later_years
from patchlens_tasks.induction import Induction
from patchlens_tasks.ioi import Ioi
from patchlens_tasks.knapsack import Knapsack
from patchlens_tasks.modular import Modular
from patchlens_tasks.prontoqa.pairs import ProntoqaPairs
from patchlens_tasks.prontoqa.task import Prontoqa


@hookimpl
def patchlens_tasks() -> list[type[Task]]:
    return [Prontoqa, ProntoqaPairs, File, Generated, Ioi, Induction, GreaterThan, Knapsack, Modular]


@hookimpl
def patchlens_metrics() -> list[Metric]:
    return [Metric("greater_than", later_years)]
