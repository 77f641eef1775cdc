"""Checks that a run gets what was asked for, and that nothing that was given goes unused."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patchlens.contracts.method import Method
from patchlens.contracts.options import Plugin
from patchlens.errors import PatchlensError

if TYPE_CHECKING:
    from patchlens_store import Store

Options = Mapping[str, Any] | None


def check_inputs(method: Method, model: object, model_options: Options, task: object, task_options: Options) -> None:
    """Refuse what was given for this run, and not as a Lab's default, if the method has no use for it."""
    if not method.needs_model and (model is not None or model_options):
        raise PatchlensError(f"The method {method.name} uses no model. Leave out --model and -M.")
    if not method.needs_task and (task is not None or task_options):
        raise PatchlensError(f"The method {method.name} uses no task. Leave out --task and -T.")
    for name in ("correct_only", "skip_unequal", "edits"):
        if getattr(method, name) and not (method.needs_model and method.needs_task):
            lacking = "task" if method.needs_model else "model"
            raise PatchlensError(f"The option {name} would have no effect, since {method.name} uses no {lacking}.")


def plain_name(model: str) -> str:
    """A model's name, which for a folder is the same with and without `./` or a final slash."""
    return str(Path(model)) if os.path.isdir(model) else model


def options_of(plugin: Plugin) -> dict[str, Any]:
    """The options from which a plugin's instance is made again. A run uses nothing else of it."""
    for name in plugin.__private_attributes__.keys() - {"_prepared"}:
        if _was_set_by_hand(plugin, name):
            raise PatchlensError(
                f"This {plugin.name} has its attribute {name} set, which a run would not see. Make it an option, or "
                "pass a new instance."
            )
    return _options(plugin)


def _options(plugin: Plugin) -> dict[str, Any]:
    options = {}
    for name, field in type(plugin).model_fields.items():
        value = getattr(plugin, name)
        # A default list or dict can be changed in place, which pydantic does not count as setting it.
        is_changed = isinstance(value, list | dict | set) and value != field.get_default(call_default_factory=True)
        if name in plugin.model_fields_set or is_changed:
            options[name] = value
    return options


def _was_set_by_hand(plugin: Plugin, name: str) -> bool:
    """Whether it differs from that of a new instance, although two new instances agree."""
    fresh = [type(plugin).configure(_options(plugin)) for _ in range(2)]
    first, second, own = (repr(getattr(instance, name, None)) for instance in (*fresh, plugin))
    return first == second != own


def option_rows(store: Store, query: str, model: object) -> list[dict[str, Any]]:
    """The rows of an option's query, for a run on `model`."""
    from patchlens_store import MixedRuns  # A worker imports this module, and needs no DuckDB.

    try:
        rows, unnamed = store.rows_of_single_runs(query)
    except MixedRuns as error:
        raise PatchlensError(str(error)) from None
    chooses_its_model = re.search(r"\b(model|label)\b", query, re.IGNORECASE)
    if isinstance(model, str | os.PathLike) and not chooses_its_model:
        for run in unnamed:
            if run["model"] and Path(run["model"]).resolve() != Path(model).resolve():
                raise PatchlensError(
                    f"The query reads a run of {run['model']}, not of {os.fspath(model)}. "
                    f"If that is meant, name the run: WHERE run_id = run('{run['run_id']}')."
                )
    return rows
