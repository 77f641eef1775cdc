"""Starts or joins a Ray cluster, and keeps its actors."""

import os
from typing import Any

import torch

from patchlens.errors import PatchlensError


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
        from patchlens.host.remote import Worker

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
        resources, nodes = ray.cluster_resources(), [node for node in ray.nodes() if node["Alive"]]
        gpus, cpus = int(resources.get("GPU", 0)), max(1, int(resources.get("CPU", 1)))
        count = count or gpus or len(nodes)
        if count > cpus:
            raise PatchlensError(f"The cluster has {cpus} CPUs, which is too few for {count} workers.")
        self._threads = min(cpus // count, *(int(node["Resources"].get("CPU", 0)) or cpus for node in nodes))
        share = 1 / -(-count // gpus) if gpus else 0
        self._kind = ray.remote(num_cpus=1, num_gpus=share, max_concurrency=2, scheduling_strategy="SPREAD")(Worker)
        self.actors: list[Any] = [self._kind.remote(self._threads) for _ in range(count)]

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
