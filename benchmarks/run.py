"""Times patchlens beside its peers, and prints the tables of docs/performance.md. Name parts to run only those."""

import os
import platform
import sys
from importlib.metadata import version
from tempfile import TemporaryDirectory

import torch

import calls
import gpu
import methods
import studies
import sweeps
import system
import training
from floors import peak_rate

PARTS = {
    "yardsticks": sweeps.yardsticks,
    "training": training.epochs,
    "methods": methods.compare,
    "calls": calls.one_prompt,
    "steering": calls.steering,
    "spectrum": methods.spectrum,
    "shapes": sweeps.shapes,
    "plugin": sweeps.plugin,
    "store": system.store,
    "startup": system.startup,
    "ray": system.ray,
    "scaling": system.scaling,
    "studies": studies.quick,
    "gpu": gpu.llama,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"Unknown part {unknown.pop()}. Known: {', '.join(PARTS)}.")
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "transformer-lens", "nnsight"))
    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads, "
        f"{peak_rate() / 1e9:.0f} GFLOP/s in float32. {packages}."
    )
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["PATCHLENS_STORE"] = os.path.join(folder, "store.duckdb")
        for name in sys.argv[1:] or PARTS:
            print(f"\n## {name}\n", flush=True)
            PARTS[name]()
