"""Activation steering by a difference of means."""

from patchlens import Method, Metric, Task, hookimpl
from patchlens_steering.methods import Steer, SteeringVector
from patchlens_steering.reviews import Reviews, positivity

PATCHLENS_API = 1


@hookimpl
def patchlens_tasks() -> list[type[Task]]:
    return [Reviews]


@hookimpl
def patchlens_metrics() -> list[Metric]:
    return [Metric("positivity", positivity)]


@hookimpl
def patchlens_methods() -> list[type[Method]]:
    return [SteeringVector, Steer]
