"""The installed methods' tables and views, for a store in which an earlier patchlens declared them."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from patchlens.errors import PatchlensError

if TYPE_CHECKING:
    from patchlens.host.discovery.registry import Registry
    from patchlens_store import Declaration


def declared_by(registry: Registry) -> list[Declaration]:
    from patchlens.host.running.arrow import declaration_of

    return [declaration_of(producer) for producer in registry.producers().values()]


@cache
def installed() -> list[Declaration]:
    """Plugins import torch. A program that only queries is spared that: another process reads them for it."""
    if "torch" in sys.modules:
        from patchlens.host.discovery.registry import Registry

        return declared_by(Registry())
    with TemporaryDirectory() as folder:
        answer = Path(folder) / "declarations"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-m", __name__, str(answer)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise PatchlensError(f"The store's views are outdated, and the plugins could not be read:\n{done.stderr}")
        declarations: list[Declaration] = pickle.loads(answer.read_bytes())
    return declarations


if __name__ == "__main__":
    import patchlens

    Path(sys.argv[1]).write_bytes(pickle.dumps(declared_by(patchlens.Registry())))
