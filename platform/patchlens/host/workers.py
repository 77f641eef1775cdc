"""Spreads chunks over Ray actors. Each loads the model once, and only the driver writes the store."""

import os
import secrets
import sys
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from patchlens.contracts import sources
from patchlens.contracts.method import Method
from patchlens.contracts.task import Example
from patchlens.engine.model import Model
from patchlens.errors import PatchlensError
from patchlens.host import chunks
from patchlens.host.loading import ModelRequest
from patchlens.host.progress import say
from patchlens.host.registry import Registry

_TRIES = 3


class _Worker:
    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        self.job = ""
        self.method: Method
        self.model: Model | None = None
        self.loaded: object = None
        self.sharing = ExitStack()

    def compute(self, job: str, payload: bytes, examples: list[Example]) -> chunks.Outcome:
        if job != self.job:
            from ray import cloudpickle

            self.method, plugins, wanted = cloudpickle.loads(payload)
            registry = Registry(plugins)
            if wanted != self.loaded:
                self.sharing.close()
                self.model = self.loaded = None
                if wanted:
                    target, options, device, resolved = wanted
                    request = ModelRequest(registry, target, options, device)
                    if request.resolve().get("revision") != resolved.get("revision"):
                        raise PatchlensError(f"A worker's copy of {target} differs from the driver's.")
                    self.model = request.model
                    self.sharing.enter_context(self.model.sharing())
                self.loaded = wanted
            if self.model:
                self.model.metrics, self.model.seed = registry.all("metric"), self.method.seed
                self.model.executor.start_audit()
            self.job = job
        return chunks.compute(self.method, self.model, examples)


class Workers:
    def __init__(self, address: str, count: int | None, registry: Registry) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        if address == "local":
            # With this off, Ray binds to the loopback address and looks up no other. It is read when Ray is imported.
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
            os.environ.setdefault("RAY_AUTH_MODE", "token")
        try:
            import ray
        except ImportError:
            raise PatchlensError("--ray needs Ray. Install patchlens with its extra: pip install '.[ray]'") from None
        self._ray, self._registry, self._owns_ray = ray, registry, not ray.is_initialized()
        if self._owns_ray and address == "local":
            ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # In case Ray was imported before.
            ray.init(
                "local",
                num_cpus=max(count or 1, torch.get_num_threads()),
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                object_store_memory=2**29,
                logging_level="error",
                log_to_driver=False,
            )
        elif self._owns_ray:
            try:
                ray.init(address, logging_level="error", log_to_driver=False)
            except (ConnectionError, ValueError) as error:
                raise PatchlensError(f"Could not reach the Ray cluster at {address}: {error}") from None
        resources = ray.cluster_resources()
        gpus, cpus = int(resources.get("GPU", 0)), max(1, int(resources.get("CPU", 1)))
        count = count or gpus or len(ray.nodes())
        if count > cpus:
            raise PatchlensError(f"The cluster has {cpus} CPUs, which is too few for {count} workers.")
        smallest = min(int(node["Resources"].get("CPU", 0)) or cpus for node in ray.nodes() if node["Alive"])
        self._threads = max(1, min(smallest, cpus // count))
        share = 1 / -(-count // gpus) if gpus else 0
        self._kind = ray.remote(num_cpus=1, num_gpus=share, scheduling_strategy="SPREAD")(_Worker)
        self.actors = [self._kind.remote(self._threads) for _ in range(count)]

    def close(self) -> None:
        for actor in self.actors:
            self._ray.kill(actor)
        if self._owns_ray:
            self._ray.shutdown()

    def compute(
        self, method: Method, request: ModelRequest | None, todo: Mapping[int, list[Example]]
    ) -> Iterator[tuple[int, chunks.Outcome]]:
        """Yield chunks as they finish. A dead worker is replaced, and its chunk is done again."""
        ray, job = self._ray, secrets.token_hex(8)
        payload = ray.put(self._pack(method, request))
        waiting, idle = deque(todo), list(range(len(self.actors)))
        running: dict[Any, tuple[int, int]] = {}
        deaths: Counter[int] = Counter()

        def hand_out() -> None:
            while waiting and idle:
                worker, number = idle.pop(), waiting.popleft()
                running[self.actors[worker].compute.remote(job, payload, todo[number])] = worker, number

        hand_out()
        while running:
            (ready,), _ = ray.wait(list(running))
            worker, number = running.pop(ready)
            idle.append(worker)
            try:
                outcome = ray.get(ready)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from (None if isinstance(error.cause, PatchlensError) else error)
            except ray.exceptions.RayError as error:
                deaths[number] += 1
                if deaths[number] == _TRIES:
                    raise PatchlensError(f"{_TRIES} workers died on chunk {number}: {error}") from None
                say(f"A worker died. Starting another for chunk {number}.")
                ray.kill(self.actors[worker])
                self.actors[worker] = self._kind.remote(self._threads)
                waiting.appendleft(number)
                hand_out()
            else:
                hand_out()
                yield number, outcome

    def _pack(self, method: Method, request: ModelRequest | None) -> bytes:
        """Loose files and their neighbours travel as code, since a worker may not be able to import them."""
        from ray import cloudpickle

        wanted = None
        if request:
            if not isinstance(request.target, str):
                raise PatchlensError(
                    "Ray workers load the model themselves. Name it, in place of passing a loaded one."
                )
            target = os.path.abspath(request.target) if os.path.isdir(request.target) else request.target
            wanted = target, request.options, request.device, request.resolve()
        plugins = [entry.plugin for kind in self._registry.entries.values() for entry in kind.values() if entry.loose]
        modules = [sys.modules.get(getattr(plugin, "compute", plugin).__module__) for plugin in (*plugins, method)]
        folders: set[Path] = {file.parent for m in modules if m and not m.__package__ and (file := sources.file_of(m))}
        for module in list(sys.modules.values()):
            if (file := sources.file_of(module)) and file.parent in folders and file.parent.name != "site-packages":
                cloudpickle.register_pickle_by_value(module)
        return bytes(cloudpickle.dumps((method, plugins, wanted)))
