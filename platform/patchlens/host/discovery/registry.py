"""Finds plugins, and looks them up by name."""

import inspect
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from patchlens.contracts import hooks
from patchlens.contracts.adapter import Family, ModelSource
from patchlens.contracts.method import Method, Producer, Trainer
from patchlens.contracts.metric import Metric
from patchlens.contracts.standing import StandingEdit
from patchlens.contracts.study import Study
from patchlens.contracts.task import Task
from patchlens.errors import PatchlensError, unknown
from patchlens.host.discovery.loose import load_file
from patchlens.host.progress import say

# Each kind of plugin: its hook, and its class.
KINDS: dict[str, tuple[str, type]] = {
    "model": ("patchlens_models", ModelSource),
    "family": ("patchlens_families", Family),
    "task": ("patchlens_tasks", Task),
    "method": ("patchlens_methods", Method),
    "edit": ("patchlens_edits", StandingEdit),
    "metric": ("patchlens_metrics", Metric),
    "trainer": ("patchlens_trainers", Trainer),
    "study": ("patchlens_studies", Study),
}
_HOST_TABLES = (
    "runs",
    "study_runs",
    "study_history",
    "examples",
    "chunks",
    "tensors",
    "declarations",
    "patchlens_format",
)
PluginLike = str | os.PathLike[str] | ModuleType | type | Metric | Family


@dataclass(frozen=True)
class Entry:
    plugin: Any
    origin: str
    loose: bool  # Not from an installed package.


class Registry:
    """Every installed plugin, and `plugins`: loose files, modules, classes, metrics or families."""

    def __init__(self, plugins: Iterable[PluginLike] = ()) -> None:
        self.entries: dict[str, dict[str, Entry]] = {kind: {} for kind in KINDS}
        self.problems: list[str] = []
        self._tables = dict.fromkeys(_HOST_TABLES, "the host")
        self._manager = pluggy.PluginManager("patchlens")
        self._manager.add_hookspecs(hooks)
        points = [(point.dist.name if point.dist else point.name, point) for point in entry_points(group="patchlens")]
        for package, point in sorted(points, key=lambda pair: (pair[0] != "patchlens", pair[0], pair[1].name)):
            origin = f"{package} {point.dist.version}" if point.dist else package
            try:
                self._add_module(point.load(), origin, loose=False)
            except (Exception, SystemExit) as error:
                self._report(origin, f"was not loaded: {type(error).__name__}: {error}")
        for plugin in plugins:
            if isinstance(plugin, str | os.PathLike):
                self._add_module(load_file(Path(plugin)), str(plugin), loose=True)
            elif isinstance(plugin, ModuleType):
                self._add_module(plugin, plugin.__name__, loose=True)
            else:
                self._add(plugin, "the calling program", loose=True)

    def get(self, kind: str, name: str) -> Any:
        if name not in self.entries[kind]:
            raise unknown(kind, name, self.entries[kind])
        return self.entries[kind][name].plugin

    def all(self, kind: str) -> dict[str, Any]:
        return {name: entry.plugin for name, entry in self.entries[kind].items()}

    def producers(self) -> dict[str, type[Producer]]:
        """All that can have made a run, by name."""
        return self.all("trainer") | self.all("method")

    def task(self, name: str, options: Mapping[str, Any] | None = None) -> Task:
        task: Task = self.get("task", name).configure(options or {})
        return task

    def source(self, target: object) -> type[ModelSource]:
        """The source that serves a model's name, id or folder, or a model that is already loaded."""
        sources: dict[str, type[ModelSource]] = self.all("model")
        if isinstance(target, str) and target in sources:
            return sources[target]
        for source in sorted(sources.values(), key=lambda source: source.fallback):
            if source.claims(target):
                return source
        raise unknown("model", target if isinstance(target, str) else type(target).__name__, sources)

    def run_finished(self, run: object) -> None:
        for implementation in self._manager.hook.patchlens_run_finished.get_hookimpls():
            try:
                implementation.function(*[run][: len(implementation.argnames)])
            except Exception as error:
                self._report(implementation.plugin_name, f"failed after the run was stored: {error!r}")

    def _add_module(self, module: ModuleType, origin: str, loose: bool) -> None:
        needed = getattr(module, "PATCHLENS_API", hooks.API_VERSION)
        if needed != hooks.API_VERSION:
            raise PatchlensError(f"{origin} needs API version {needed}, and this patchlens has {hooks.API_VERSION}.")
        self._manager.register(module, f"{origin} ({module.__name__})")
        try:
            self._manager.check_pending()
            found = [
                plugin
                for hook, _ in KINDS.values()
                for implementation in getattr(self._manager.hook, hook).get_hookimpls()
                if implementation.plugin is module
                for plugin in implementation.function() or ()
            ]
        except BaseException:
            self._manager.unregister(module)
            raise
        if loose and not found:  # A loose file needs no hook: what it defines is what it offers.
            found = [value for value in vars(module).values() if _defines(module, value)]
        for plugin in found:
            try:
                self._add(plugin, origin, loose)
            except PatchlensError as error:
                if loose:
                    raise
                self._report(origin, str(error))

    def _add(self, plugin: Any, origin: str, loose: bool) -> None:
        kind = kind_of(plugin)
        if kind is None:
            raise PatchlensError(f"offers {plugin!r}, which is no kind of plugin.")
        if taken := self.entries[kind].get(plugin.name):
            raise PatchlensError(f"The {kind} {plugin.name!r} of {origin} was left out: {taken.origin} has that name.")
        if isinstance(plugin, type) and issubclass(plugin, Producer):
            self.check_tables(plugin, origin)
            self._tables |= dict.fromkeys(_table_names(plugin), f"the {kind} {plugin.name!r} of {origin}")
        self.entries[kind][plugin.name] = Entry(plugin, origin, loose)

    def check_tables(self, producer: type[Producer], origin: str) -> None:
        for table in _table_names(producer):
            if table in self._tables:
                raise PatchlensError(
                    f"{producer.name!r} of {origin} cannot have the table {table!r}: {self._tables[table]} has it."
                )

    def _report(self, origin: str, problem: str) -> None:
        self.problems.append(f"Plugin {origin}: {problem}")
        say(self.problems[-1])


def kind_of(plugin: object) -> str | None:
    cls = plugin if isinstance(plugin, type) else type(plugin)
    return next((kind for kind, (_, base) in KINDS.items() if issubclass(cls, base)), None)


def _table_names(producer: type[Producer]) -> list[str]:
    return [table.table for table in producer.tables] + [view.name for view in producer.views]


def _defines(module: ModuleType, value: object) -> bool:
    if isinstance(value, Metric | Family):
        return isinstance(value, Family) or getattr(value.compute, "func", value.compute).__module__ == module.__name__
    is_own = isinstance(value, type) and value.__module__ == module.__name__
    return is_own and kind_of(value) is not None and not inspect.isabstract(value)
