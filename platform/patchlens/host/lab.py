"""The host: runs methods, trainers and studies against one store."""

from __future__ import annotations

import gc
import os
import platform
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast, get_args

from patchlens.contracts.method import Method, Producer, Trainer
from patchlens.contracts.options import Plugin, Resolved
from patchlens.contracts.task import Example, Task
from patchlens.engine.executor import NUMERICS
from patchlens.errors import PatchlensError
from patchlens.host import chunks
from patchlens.host.cluster import Cluster
from patchlens.host.fingerprint import fingerprint
from patchlens.host.job import Job
from patchlens.host.loading import ModelRequest, choose_device
from patchlens.host.progress import progress, say
from patchlens.host.registry import PluginLike, Registry
from patchlens.host.stored import Run

if TYPE_CHECKING:
    import polars as pl

    from patchlens.host.recorder import Recorder
    from patchlens.host.remote import RemoteJob
    from patchlens_store import Store

Options = Mapping[str, Any] | None
P = TypeVar("P", bound=Plugin)


class Examples(Task):
    """Examples that a program made."""

    items: list[Any]

    def examples(self) -> list[Example]:
        return self.items


class Lab:
    """Keeps a store, the plugins, the latest model and any Ray workers across runs. Use it in a `with` block.

    `model` and `model_options` serve every run that names no model of its own.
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._cluster:
            self._cluster.close()
        self._held = self._cluster = None

    @cached_property
    def store(self) -> Store:
        from patchlens_store import Store  # Studies import this module, and a worker needs no DuckDB.

        return Store(self._store_path, create_missing=True)

    def _record(self, producer: Producer, row: Mapping[str, Any]) -> Recorder:
        from patchlens.host.recorder import Recorder

        return Recorder(self.store, producer, row)

    def sql(self, query: str, parameters: Sequence[object] = ()) -> pl.DataFrame:
        return self.store.sql(query, parameters)

    def stored(self, name: str, producer: type[Producer] | None = None) -> Run:
        """A stored run, by id or label."""
        known = self.registry.producers()
        return Run(self.store, name, lambda method: producer or known.get(method))

    def configure(self, kind: str, plugin: str | type[P] | P, options: Options) -> P:
        """A plugin with its options validated, and queries, tasks and tensors among them resolved."""
        if isinstance(plugin, Plugin):
            given = {name: getattr(plugin, name) for name in plugin.model_fields_set}
            plugin, options = type(plugin), {**given, **(options or {})}
        cls: type[P] = self.registry.get(kind, plugin) if isinstance(plugin, str) else plugin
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
        if isinstance(task, os.PathLike) or (
            isinstance(task, str) and task.lower().endswith((".csv", ".tsv", ".jsonl"))
        ):
            task, options = "file", {"path": task, **(options or {})}
        elif isinstance(task, list) and task and all(isinstance(item, Example) for item in task):
            return Examples.configure({"items": task, **(options or {})})
        elif not isinstance(task, str | type | Task):
            task, options = "file", {"rows": task.to_dicts() if hasattr(task, "to_dicts") else task, **(options or {})}
        return cast(Task, self.configure("task", task, options))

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
        chosen: Method = self.configure("method", method, params)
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
            about = [chosen, made, examples, len(parts), request and (request.name, request.source), resolved, NUMERICS]
            identity = fingerprint(about, self.registry.all("metric").values())

        def compute(row: dict[str, Any]) -> None:
            row |= {"seed": chosen.seed, "n_chunks": len(parts), "model_revision": resolved.get("revision")}
            row |= {"model": request.name, "model_options": request.options} if request else {}
            self._compute(Job(chosen, made, request), parts, row)

        return self._once(chosen, made, identity, force, step, compute)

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
        identity = fingerprint([chosen, made, chunks.examples_of(made), str(folder.resolve())], ())

        def compute(row: dict[str, Any]) -> None:
            row |= {"model": str(folder), "device": device, "n_chunks": chosen.stages()}
            row |= {"seed": getattr(chosen, "seed", None)}
            with (
                self._record(chosen, row) as recorder,
                progress(f"train {made.name}", chosen.stages()) as advance,
            ):
                started = time.perf_counter()
                for stage, results in enumerate(chosen.train(made, folder, device)):
                    outcome = chunks.collect(chosen, results)
                    outcome.seconds, started = time.perf_counter() - started, time.perf_counter()
                    if stage not in recorder.done:
                        recorder.commit(outcome, stage)
                    advance(1)
                recorder.finish(chunks.Outcome())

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
        compute: Callable[[dict[str, Any]], None],
    ) -> Run:
        """Return the finished run with this identity, or resume the unfinished one, or start one."""
        run_id, started = secrets.token_hex(6), time.perf_counter()
        with self.store.claim(identity or run_id):
            query = "SELECT run_id, status FROM runs WHERE fingerprint = ? ORDER BY started_at DESC"
            earlier = self.store.records(query, [identity]) if identity else []
            done = [run["run_id"] for run in earlier if run["status"] == "done"]
            reused = bool(done) and not force
            if reused:
                run_id = done[0]
            else:
                if earlier and earlier[0]["status"] != "done" and (done or not force or isinstance(producer, Trainer)):
                    run_id = earlier[0]["run_id"]
                row: dict[str, Any] = {"run_id": run_id, "method": producer.name, "fingerprint": identity}
                row |= {
                    "params": producer.model_dump(mode="json"),
                    "versions": _versions() | self._origins(producer, task),
                }
                if task:
                    row |= {"task": task.name, "task_options": task.model_dump(mode="json", exclude={"items"})}
                compute(row)
        run = self.stored(run_id, type(producer))
        run.reused = reused
        if self.study_name:
            self.store.link(self.study_name, step or producer.name, run_id)
        how = "found in the store" if reused else f"done in {time.perf_counter() - started:.1f} s"
        say(f"{step + ': ' if step else ''}run {run_id} ({run.title}) {how}")
        if not reused:
            self.registry.run_finished(run)
        return run

    def _origins(self, *plugins: Plugin | None) -> dict[str, str]:
        entries = [entry for kind in self.registry.entries.values() for entry in kind.values()]
        return {entry.plugin.name: entry.origin for entry in entries if entry.plugin in map(type, plugins)}

    def _compute(self, local: Job, parts: list[list[Example]], row: dict[str, Any]) -> None:
        method, examples = local.method, [example for part in parts for example in part]
        with self._placed(local) as job, self._record(method, row | job.begin(examples)) as recorder:

            def ask(kind: str, argument: str) -> Any:
                recorder.wait()
                return getattr(self.stored(recorder.run_id, type(method)), kind)(argument)

            method._prepared = job.prepare(examples, ask)
            todo = {number: part for number, part in enumerate(parts) if number not in recorder.done}
            with progress(method.name, len(examples), len(examples) - sum(map(len, todo.values()))) as advance:
                for number, outcome in job.compute(todo):
                    recorder.commit(outcome, number)
                    advance(len(parts[number]))
            recorder.finish(job.finish(examples, ask))

    @contextmanager
    def _placed(self, job: Job) -> Iterator[Job | RemoteJob]:
        """The job, here or on the cluster."""
        try:
            if self._ray is None:
                yield job
                return
            self._cluster = self._cluster or Cluster(self._ray, self._n_workers)
            from patchlens.host.remote import RemoteJob

            try:
                yield RemoteJob(job, self._cluster, self.registry)
            except BaseException:
                self._cluster.replace_all()  # They may still be at this run's chunks.
                raise
        finally:
            if job.request and not isinstance(job.request.target, str):
                job.request.release()  # Its owner may change the model before the next run.


@cache
def _versions() -> dict[str, str]:
    packages = ("patchlens", "torch", "transformers", "transformer-lens", "duckdb", "numpy")
    return {"python": platform.python_version()} | {package: version(package) for package in packages}
