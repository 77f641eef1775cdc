"""The hooks that a plugin package implements."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from patchlens import Family, Method, Metric, ModelSource, Run, StandingEdit, Study, Task, Trainer

API_VERSION = 1
hookimpl = pluggy.HookimplMarker("patchlens")
_hookspec = pluggy.HookspecMarker("patchlens")


@_hookspec
def patchlens_models() -> Iterable[type[ModelSource]] | None:
    """Return model sources: classes that load a model and give its adapter."""


@_hookspec
def patchlens_families() -> Iterable[Family] | None:
    """Return Hugging Face model families: where each architecture keeps its parts."""


@_hookspec
def patchlens_tasks() -> Iterable[type[Task]] | None:
    """Return task classes."""


@_hookspec
def patchlens_methods() -> Iterable[type[Method]] | None:
    """Return method classes."""


@_hookspec
def patchlens_edits() -> Iterable[type[StandingEdit]] | None:
    """Return kinds of standing edit."""


@_hookspec
def patchlens_metrics() -> Iterable[Metric] | None:
    """Return metrics."""


@_hookspec
def patchlens_trainers() -> Iterable[type[Trainer]] | None:
    """Return trainer classes."""


@_hookspec
def patchlens_studies() -> Iterable[type[Study]] | None:
    """Return study classes."""


@_hookspec
def patchlens_run_finished(run: Run) -> None:
    """Called after a run has been computed and stored."""
