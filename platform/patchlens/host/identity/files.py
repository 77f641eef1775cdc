"""Digests of files and folders."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from patchlens.host.identity import Unknowable

_DIGEST_IS_CACHED_FROM = 2**26  # Bytes.
_MOST_ENTRIES = 10_000  # Of a folder that a plugin names.


def cache_folder() -> Path:
    """Where patchlens keeps what it can make again: $XDG_CACHE_HOME/patchlens, by default under ~/.cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "patchlens"


def digest_files(paths: Iterable[Path]) -> str:
    """A digest of the names and contents of files. A large file is read again only after it has changed."""
    return hashlib.sha256(repr(sorted((path.name, _digest(path)) for path in paths)).encode()).hexdigest()


def contents(name: str) -> object:
    """What the file or folder of this name holds, or None if there is none."""
    path = os.path.expanduser(name) if "\0" not in name else ""
    if not os.path.exists(path):
        return None
    try:
        if not os.path.isdir(path):
            return _digest_regular(Path(path))
        return sorted((file.relative_to(path).as_posix(), _digest_regular(file)) for file in _files_in(path))
    except OSError as error:
        raise Unknowable(f"{name} could not be read: {error}") from None


def stamps(folder: Path) -> object:
    """The name, size and time of each file in a folder."""
    files = [file for file in _files_in(str(folder)) if "__pycache__" not in file.parts and file.is_file()]
    stats = {file.relative_to(folder).as_posix(): file.stat() for file in files}
    return sorted((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items())


def _files_in(folder: str) -> list[Path]:
    files: list[Path] = []
    entries = 0
    for parent, folders, names in os.walk(folder, followlinks=True):
        files += [Path(parent, name) for name in names]
        entries += len(folders) + len(names)
        if entries > _MOST_ENTRIES:
            raise Unknowable(f"it names the folder {folder}, which has more than {_MOST_ENTRIES:,} entries")
    return files


def _digest_regular(path: Path) -> str:
    if not path.is_file():  # Reading a pipe would empty it.
        raise Unknowable(f"{path} is not a regular file")
    return _digest(path)


def _digest(path: Path) -> str:
    stat = path.stat()
    state = repr((str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))
    note = cache_folder() / "digests" / hashlib.sha256(state.encode()).hexdigest()
    if note.is_file() and len(known := note.read_text()) == 64:
        return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size >= _DIGEST_IS_CACHED_FROM:
        with suppress(OSError):  # Without the note, the file is only read again.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest
