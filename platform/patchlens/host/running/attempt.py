"""Whether a run is answered from the store, resumed or started, and the provenance that it starts with."""

import platform
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Literal

from patchlens.contracts.method import Producer, Trainer
from patchlens.contracts.task import Task
from patchlens.host.discovery.registry import Registry

if TYPE_CHECKING:
    from patchlens.host.running.recorder import Recorder
    from patchlens_store import Store


@dataclass(frozen=True)
class Attempt:
    store: "Store"
    producer: Producer
    run_id: str
    state: Literal["new", "unfinished", "done"]
    row: dict[str, Any]

    def record(self, row: dict[str, Any]) -> "Recorder":
        from patchlens.host.running.recorder import Recorder  # A worker imports this module, and needs no DuckDB.

        return Recorder(self.store, self.producer, self.run_id, self.row | row, resume=self.state == "unfinished")


@contextmanager
def attempt(
    store: "Store", registry: Registry, producer: Producer, task: Task | None, identity: str | None, force: bool
) -> Iterator[Attempt]:
    """The run with this identity, which no other process works on within the block."""
    run_id = secrets.token_hex(6)
    state: Literal["new", "unfinished", "done"] = "new"
    with nullcontext() if store.read_only else store.claim(identity or run_id):
        earlier = store.attempts(identity) if identity else []
        done = [run["run_id"] for run in earlier if run["status"] == "done"]
        if done and not force:
            run_id, state = done[0], "done"
        elif earlier and earlier[0]["status"] != "done" and (done or not force or isinstance(producer, Trainer)):
            run_id, state = earlier[0]["run_id"], "unfinished"
        if state != "done":
            store.require_writable()
        yield Attempt(
            store, producer, run_id, state, {"fingerprint": identity, **_provenance(registry, producer, task)}
        )


def _provenance(registry: Registry, producer: Producer, task: Task | None) -> dict[str, Any]:
    entries = [entry for kind in registry.entries.values() for entry in kind.values()]
    origins = {entry.plugin.name: entry.origin for entry in entries if entry.plugin in (type(producer), type(task))}
    row = {"method": producer.name, "params": producer.model_dump(mode="json"), "versions": _versions() | origins}
    return row | ({"task": task.name, "task_options": task.model_dump(mode="json", exclude={"items"})} if task else {})


@cache
def _versions() -> dict[str, str]:
    packages = ("patchlens", "torch", "transformers", "transformer-lens", "duckdb", "numpy")
    return {"python": platform.python_version()} | {package: version(package) for package in packages}
