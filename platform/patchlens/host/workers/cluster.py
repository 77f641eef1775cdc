"""Starts or joins a Ray cluster, and keeps its actors."""

import os
from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple

import torch

from patchlens.errors import PatchlensError


class Staffing(NamedTuple):
    workers: int
    gpus: float  # Of each worker. Workers with a fraction share a GPU.
    threads: int


def staffing(machines: Sequence[Mapping[str, float]], count: int | None, spreads: bool) -> Staffing:
    """How to divide the machines' CPUs and GPUs among `count` workers, or among as many as suit them.

    A worker sees only the GPUs that it asks for. So if its model `spreads` over several, it asks for a machine's all.
    """
    cpus = [int(machine.get("CPU", 0)) for machine in machines]
    gpus = [int(machine["GPU"]) for machine in machines if machine.get("GPU")]
    all_cpus = max(1, sum(cpus))
    count = count or (len(gpus) if spreads else sum(gpus)) or len(machines)
    if count > all_cpus:
        raise PatchlensError(f"The cluster has {all_cpus} CPUs, which is too few for {count} workers.")
    threads = min(all_cpus // count, *(own or all_cpus for own in cpus))
    if count > sum(gpus):
        return Staffing(count, 1 / ceil(count / sum(gpus)) if gpus else 0, threads)
    sizes = range(1, max(gpus) + 1) if spreads else [1]
    # A worker's GPUs are on one machine, and Ray would wait for ever for a worker that has no place.
    return Staffing(count, max(size for size in sizes if sum(own // size for own in gpus) >= count), threads)


class Cluster:
    def __init__(self, address: str, count: int | None) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        if address == "local":
            # With this off, Ray binds to the loopback address and looks up no other.
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
            os.environ.setdefault("RAY_AUTH_MODE", "token")
        try:
            import ray
        except ImportError:
            raise PatchlensError("--ray needs Ray. Install patchlens with its extra: pip install '.[ray]'") from None
        from patchlens.host.workers.remote import Worker

        self._ray, self._owns_ray = ray, not ray.is_initialized()
        if self._owns_ray and address == "local":
            _start_local(ray, max(count or 1, torch.get_num_threads()))
        elif self._owns_ray:
            try:
                ray.init(address, logging_level="error")
            except ray.exceptions.AuthenticationError:
                raise PatchlensError(
                    f"The Ray cluster at {address} needs its token. Copy ~/.ray/auth_token from the first machine, or "
                    "name that file in RAY_AUTH_TOKEN_PATH, and set RAY_AUTH_MODE=token."
                ) from None
            except (ConnectionError, ValueError) as error:
                raise PatchlensError(f"Could not reach the Ray cluster at {address}: {error}") from None
        self._worker, self._count = Worker, count
        self._staffing: Staffing | None = None
        self.actors: list[Any] = []

    def staff(self, spreads: bool) -> None:
        """Have the workers that suit a model which `spreads` over several GPUs, or one which does not."""
        machines = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        wanted = staffing(machines, self._count, spreads)
        if wanted == self._staffing:
            return
        for actor in self.actors:
            self._ray.kill(actor)
        needs = self._ray.remote(num_cpus=1, num_gpus=wanted.gpus, max_concurrency=2, scheduling_strategy="SPREAD")
        self._staffing, self._kind, self._threads = wanted, needs(self._worker), wanted.threads
        self.actors = [self._kind.remote(self._threads) for _ in range(wanted.workers)]

    def replace(self, worker: int) -> None:
        self._ray.kill(self.actors[worker])
        self.actors[worker] = self._kind.remote(self._threads)

    def replace_all(self) -> None:
        for worker in range(len(self.actors)):
            self.replace(worker)

    def close(self) -> None:
        for actor in self.actors:
            self._ray.kill(actor)
        if self._owns_ray:
            self._ray.shutdown()


def _start_local(ray: Any, cpus: int) -> None:
    from unittest.mock import patch  # Here, since every run imports this module.

    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # In case Ray was imported before.
    # With the dashboard and usage statistics off, Ray still starts the dashboard's process, which does nothing but ask
    # the clouds' metadata addresses where it is. No setting leaves that process out.
    with patch("ray._private.node.Node.start_api_server", lambda node, **_: setattr(node, "_webui_url", "")):
        ray.init(
            "local",
            num_cpus=cpus,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            object_store_memory=2**29,
            logging_level="error",
        )
