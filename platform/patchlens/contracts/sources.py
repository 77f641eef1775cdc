"""The text of each module as it was when it was imported, since a file may be edited while its old code runs."""

import os
import sys
import sysconfig
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType

_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_WATCHED_SINCE = time.time()
_texts: dict[str, bytes] = {}  # By file.
_outdated: set[str] = set()  # Files whose running code is older than the text that is kept.


def is_library(path: str) -> bool:
    """Whether a file or folder came with Python, or was copied into place by an installer."""
    return "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD_LIBRARY)


def file_of(module: ModuleType | None) -> str | None:
    name = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return name if isinstance(name, str) and name.endswith(".py") else None


def read(file: str) -> bytes:
    """The text of a file that is about to be run."""
    _outdated.discard(file)
    _texts[file] = Path(file).read_bytes()
    return _texts[file]


def text_of(file: str) -> bytes:
    """The text from which a file was last run. If it ran before imports were watched, its text when first asked for."""
    if file not in _texts:
        read(file)
        if not is_library(file) and _was_edited_unwatched(file):
            _outdated.add(file)
    return _texts[file]


def has_changed(file: str) -> bool:
    """Whether a file is known to have been edited since it was run."""
    return text_of(file) != Path(file).read_bytes() or file in _outdated


def _was_edited_unwatched(file: str) -> bool:
    """For a file that ran before imports were watched: whether it is newer than that, or than its import's bytecode."""
    is_newer = _WATCHED_SINCE < os.stat(file).st_mtime <= time.time()
    return is_newer or (not sys.dont_write_bytecode and _has_old_bytecode(file))


def remember(name: str) -> None:
    """Keep the text of a module that defines a plugin, wherever it is installed."""
    if file := file_of(sys.modules.get(name)):
        with suppress(OSError):
            if file not in _texts:
                read(file)


def _has_old_bytecode(file: str) -> bool:
    try:
        return os.stat(cache_from_source(file)).st_mtime_ns < os.stat(file).st_mtime_ns
    except OSError:
        return False


class _Watcher:
    """Sees each import, and keeps the text of what is not a library. It finds nothing, so imports work as ever."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> None:
        is_ours = name.startswith("patchlens_")
        if name.startswith("patchlens.") or (path and not is_ours and all(map(is_library, path))):
            return
        spec = PathFinder.find_spec(name, path)
        file = spec.origin if spec else None
        if file and file.endswith(".py") and (is_ours or not is_library(file)):
            with suppress(OSError):
                read(file)
                if _has_old_bytecode(file):  # Python would still use it after an edit within the same second.
                    os.remove(cache_from_source(file))


sys.meta_path.insert(0, _Watcher)
