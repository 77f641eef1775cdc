"""The host: runs methods, trainers and studies against one store."""

from __future__ import annotations

import gc
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, cast, get_args

from patchlens.contracts.method import Method, Producer, Trainer
from patchlens.contracts.options import Plugin, Resolved
from patchlens.contracts.task import Example, Task
from patchlens.engine.budget import explaining_memory
from patchlens.engine.scheduling.executor import NUMERICS
from patchlens.errors import PatchlensError
from patchlens.host.discovery.declarations import declared_by
from patchlens.host.discovery.registry import KINDS, PluginLike, Registry
from patchlens.host.identity.fingerprint import fingerprint
from patchlens.host.progress import say
from patchlens.host.running import chunks, driver
from patchlens.host.running.attempt import Attempt, attempt
from patchlens.host.running.job import Job
from patchlens.host.running.loading import ModelRequest, choose_device
from patchlens.host.running.requests import check_inputs, option_rows, options_of, plain_name
from patchlens.host.stored import Run
from patchlens.host.workers.cluster import Cluster

if TYPE_CHECKING:
    import polars as pl

    from patchlens.host.workers.remote import RemoteJob
    from patchlens_store import Store

Options = Mapping[str, Any] | None
P = TypeVar("P", bound=Plugin)
Arguments = ParamSpec("Arguments")


def _in_turn(action: Callable[Concatenate[Lab, Arguments], Run]) -> Callable[Concatenate[Lab, Arguments], Run]:
    @wraps(action)
    def waiting(lab: Lab, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Run:
        with lab._turn:
            return action(lab, *arguments, **keywords)

    return waiting


class Examples(Task):
    """Examples that a program made."""

    items: list[Any]

    def examples(self) -> list[Example]:
        return self.items


class Lab:
    """Keeps a store, the plugins, the latest model and any Ray workers across runs. Use it in a `with` block.

    `model` and `model_options` serve every run that names no model of its own. Threads' runs take turns.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | None = None,
        *,
        model: object = None,
        model_options: Options = None,
        device: str | None = None,
        plugins: Iterable[PluginLike] = (),
        ray: str | None = None,
        workers: int | None = None,
    ) -> None:
        if workers is not None and (ray is None or workers < 1):
            raise PatchlensError("--workers must be at least 1, and needs --ray local or --ray ADDRESS.")
        self.registry = Registry(plugins)
        self.model, self.model_options, self.device = model, model_options, device
        self.study_name: str | None = None
        self.out = Path("out")  # Where a study keeps its report and checkpoints.
        self._store_path, self._ray, self._n_workers = store, ray, workers
        self._held: tuple[object, ModelRequest] | None = None
        self._cluster: Cluster | None = None
        self._invocation = secrets.token_hex(6)  # Tells this time that a study is run from the others.
        self._turn = threading.RLock()  # Runs share the model and the workers, so threads take turns.
        self._model_asked_for: object = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._turn:
            if self._cluster:
                self._cluster.close()
            self._held = self._cluster = None

    @cached_property
    def store(self) -> Store:
        from patchlens_store import Store  # Studies import this module, and a worker needs no DuckDB.

        return Store(self._store_path, create_missing=True, declarations=partial(declared_by, self.registry))

    def sql(self, query: str, parameters: Sequence[object] = ()) -> pl.DataFrame:
        return self.store.sql(query, parameters)

    def option_rows(self, query: str) -> list[dict[str, Any]]:
        """The rows of an option's query, which may mix runs or read another model's only if it names them."""
        return option_rows(self.store, query, self._model_asked_for)

    def stored(self, name: str, producer: type[Producer] | None = None) -> Run:
        """A stored run, by id or label."""
        known = self.registry.producers()
        return Run(self.store, name, lambda method: producer or known.get(method))

    def configure(self, kind: str, plugin: str | type[P] | P, options: Options) -> P:
        """A plugin with its options validated, and queries, tasks and tensors among them resolved."""
        if isinstance(plugin, Plugin):
            given = options_of(plugin)
            plugin, options = type(plugin), {**given, **(options or {})}
        cls: type[P] = self.registry.get(kind, plugin) if isinstance(plugin, str) else plugin
        if not (isinstance(cls, type) and issubclass(cls, KINDS[kind][1])):
            raise PatchlensError(f"{cls!r} is not a {kind}. Give a {kind}'s name, class or instance.")
        values = dict(options or {})
        for name in values.keys() & cls.model_fields.keys():
            field = cls.model_fields[name]
            optional = [mark for choice in get_args(field.annotation) for mark in get_args(choice)]
            for mark in (*field.metadata, *optional):
                if isinstance(mark, Resolved):
                    values[name] = mark.resolve(values[name], self)
        if issubclass(cls, Producer) and cls not in self.registry.all(kind).values():
            self.registry.check_tables(cls, "the calling program")
        return cls.configure(values)

    def task(self, task: Any, options: Options = None) -> Task:
        """A task from its name, class or instance, from a file's path, or from rows or examples."""
        is_file = isinstance(task, str) and Path(task).suffix and task not in self.registry.all("task")
        if is_file or isinstance(task, os.PathLike):
            if "path" in (options or {}):
                raise PatchlensError(f"The task's file is given twice: as {os.fspath(task)} and with -T path.")
            task, options = "file", {"path": task, **(options or {})}
        elif isinstance(task, list) and task and all(isinstance(item, Example) for item in task):
            if "items" in (options or {}):
                raise PatchlensError("The task's examples are given twice: as the task and as its option `items`.")
            return Examples.configure({"items": task, **(options or {})})
        elif not isinstance(task, str | type | Task):
            if "rows" in (options or {}):
                raise PatchlensError("The task's rows are given twice: as the task and as its option `rows`.")
            task, options = "file", {"rows": task, **(options or {})}
        return cast(Task, self.configure("task", task, options))

    @_in_turn
    def run(
        self,
        method: str | type[Method] | Method,
        model: object = None,
        task: Any = None,
        *,
        params: Options = None,
        model_options: Options = None,
        task_options: Options = None,
        force: bool = False,
        step: str | None = None,
    ) -> Run:
        """Run a method, or return the stored run that has the same identity. `step` names it within a study."""
        with self._asking_for(self.model if model is None else model):
            chosen: Method = self.configure("method", method, params)
        if self.study_name and not chosen.needs_model:  # A study may hand its own model to every step.
            model = model_options = None
        check_inputs(chosen, model, model_options, task, task_options)
        if model is None:
            model, model_options = self.model, {**(self.model_options or {}), **(model_options or {})}
        for needed, given, flag in ((chosen.needs_model, model, "model"), (chosen.needs_task, task, "task")):
            if needed and given is None:
                raise PatchlensError(f"The method {chosen.name} needs a {flag}. Name one with --{flag}.")
        made = self.task(task, task_options) if chosen.needs_task else None
        examples = chunks.examples_of(made) if made else []
        parts = chunks.split(examples, made.chunk_size if made else 1)
        request, resolved = self._request(model, model_options or {}) if chosen.needs_model else (None, {})
        identity = None
        if request is None or resolved.get("revision"):
            which = request and (plain_name(request.name), request.source)
            about = [chosen, made, examples, len(parts), which, resolved, NUMERICS]
            identity = fingerprint(about, self.registry.all("metric").values())

        def compute(tried: Attempt) -> None:
            row = {"model_revision": resolved.get("revision")}
            row |= {"model": request.name, "model_options": request.options} if request else {}
            with self._placed(Job(chosen, made, request)) as job:
                driver.run_method(chosen, job, parts, tried, row, partial(self.stored, tried.run_id, type(chosen)))

        return self._once(chosen, made, identity, force, step, compute)

    @_in_turn
    def train(
        self,
        task: Any,
        out: str | os.PathLike[str],
        *,
        trainer: str | type[Trainer] | Trainer = "toy",
        params: Options = None,
        task_options: Options = None,
        step: str | None = None,
    ) -> Run:
        """Train a model into the folder `out`, going on from the checkpoints that are there."""
        chosen: Trainer = self.configure("trainer", trainer, params)
        made, folder, device = self.task(task, task_options), Path(out).expanduser(), choose_device(self.device)
        identity = fingerprint([chosen, made, chunks.examples_of(made), str(folder.resolve()), NUMERICS], ())
        compute = partial(driver.run_trainer, chosen, made, folder, device)
        return self._once(chosen, made, identity, not chosen.is_trained(made, folder), step, compute)

    def _request(self, target: object, options: Mapping[str, Any]) -> tuple[ModelRequest, dict[str, Any]]:
        """The latest model again if it is the same one, so that a study loads it once."""
        request = ModelRequest(self.registry, target, options, self.device)
        resolved = request.resolve()
        key = (request.target, request.options, resolved) if isinstance(request.target, str) else object()
        if self._held is None or self._held[0] != key:
            was_loaded = self._held and isinstance(self._held[1].target, str) and "model" in vars(self._held[1])
            self._held = key, request
            if was_loaded:
                gc.collect()  # The last model's weights go before the next one's come.
        return self._held[1], resolved

    def _once(
        self,
        producer: Producer,
        task: Task | None,
        identity: str | None,
        force: bool,
        step: str | None,
        compute: Callable[[Attempt], None],
    ) -> Run:
        """Return the finished run with this identity, or resume the unfinished one, or start one."""
        started = time.perf_counter()
        with attempt(self.store, self.registry, producer, task, identity, force) as tried:
            if tried.state != "done":
                with explaining_memory(f"running {producer.name}", "Ask for less at once, or use a smaller model."):
                    compute(tried)
        self._note(tried, step or producer.name)
        run = self.stored(tried.run_id, type(producer))
        run.reused = tried.state == "done"
        how = "found in the store" if run.reused else f"done in {time.perf_counter() - started:.1f} s"
        say(f"{step + ': ' if step else ''}run {run.run_id} ({run.title}) {how}")
        if not run.reused:
            self.registry.run_finished(run)
        return run

    def _note(self, tried: Attempt, step: str) -> None:
        """Link the run to the study, and make it `last` if it came from the store."""
        is_behind = tried.state == "done" and not self.store.is_last(tried.run_id)
        if self.store.read_only:
            if is_behind:
                say(f"The store is read-only, so `last` does not become {tried.run_id}: name the run by that id.")
        elif is_behind or self.study_name:
            with self.store.writing(tried.run_id) as writer:
                if is_behind:
                    writer.make_last()
                if self.study_name:
                    writer.link(self.study_name, self._invocation, step)

    @contextmanager
    def _asking_for(self, model: object) -> Iterator[None]:
        """Within the block, options' queries are answered for this model."""
        outer, self._model_asked_for = self._model_asked_for, model
        try:
            yield
        finally:
            self._model_asked_for = outer

    @contextmanager
    def _placed(self, job: Job) -> Iterator[Job | RemoteJob]:
        """The job, here or on the cluster."""
        try:
            if self._ray is None:
                yield job
                return
            self._cluster = self._cluster or Cluster(self._ray, self._n_workers)
            self._cluster.staff(spreads=bool(job.request and job.request.options.get("device_map")))
            from patchlens.host.workers.remote import RemoteJob

            try:
                yield RemoteJob(job, self._cluster, self.registry)
            except BaseException:
                self._cluster.replace_all()  # They may still be at this run's chunks.
                raise
        finally:
            if job.request and not isinstance(job.request.target, str):
                job.request.release()  # Its owner may change the model before the next run.
