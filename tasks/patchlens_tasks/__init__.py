"""Built-in tasks."""

from patchlens import Task, hookimpl
from patchlens_tasks.knapsack import Knapsack
from patchlens_tasks.modular import Modular


@hookimpl
def patchlens_tasks() -> list[type[Task]]:
    return [Knapsack, Modular]
