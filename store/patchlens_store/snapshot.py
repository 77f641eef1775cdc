"""A private copy of a store that may not be changed, in which it can be brought up to date."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

from patchlens_store.connection import connect, log_of


def snapshot(path: Path) -> Path:
    """The copy lasts until the process ends, and is made again if the store has changed."""
    states = [file.stat() for file in (path, log_of(path)) if file.exists()]
    return _copy(path, tuple((state.st_mtime_ns, state.st_size) for state in states))


@cache
def _copy(path: Path, state: object) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="patchlens-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    copy = folder / path.name
    with connect(path, sealed=False):  # It keeps writers out, until the copying of the file itself closes that file.
        if log_of(path).exists():
            shutil.copyfile(log_of(path), log_of(copy))
        shutil.copyfile(path, copy)
    return copy
