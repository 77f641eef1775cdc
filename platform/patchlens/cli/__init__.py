"""The command line. Its modules import torch and the plugins only inside the commands that need them."""

import atexit
import gc
import os
import sys

from patchlens.cli import compute, plugins, results
from patchlens.cli.common import app
from patchlens.errors import PatchlensError
from patchlens_store import StoreError

__all__ = ["app", "compute", "main", "plugins", "results"]


def main() -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages spare torch a page fault per 4 KiB it allocates.
    # Full collections walk all that torch and transformers import: for 0.7 s while they load, and 1 s at exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="patchlens")
    except (PatchlensError, StoreError, OSError) as error:
        sys.exit(f"Error: {error}")
