"""Short connections to a file that several processes share.

In DuckDB a writer locks out every other process, and a reader locks out writers. So each connection lasts for one
operation, and whoever finds the file taken waits.
"""

import os
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import duckdb
from filelock import BaseFileLock, FileLock

Connection = duckdb.DuckDBPyConnection
T = TypeVar("T")

# Queries reach neither the network nor any other file: `read_only` alone would still allow COPY TO.
_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_access": False,
    "python_enable_replacements": False,
    "storage_compatibility_version": "v1.2.0",
}
_SECONDS_BEFORE_TELLING = 2.0

# File locks belong to the process, so its threads take turns here.
_turn = threading.RLock()
# The stores of which the user has been told that their latest writes are in the log alone.
_behind: set[Path] = set()


class StoreError(Exception):
    """The store cannot do what was asked. The message says why."""


def lock(path: Path, name: str) -> BaseFileLock:
    """A lock beside the store, which the system frees when its holder dies."""
    return FileLock(path.with_name(path.name + ".locks") / name, thread_local=False)


def log_of(path: Path) -> Path:
    """Where DuckDB keeps what is committed until it has moved it to the file."""
    return path.with_name(path.name + ".wal")


def is_writable(path: Path) -> bool:
    """A writer also needs the folder, for the log, and the folder of locks."""
    places = (path, path.parent, path.with_name(path.name + ".locks"))
    return all(os.access(place, os.W_OK) for place in places if place.exists())


def tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def connect(path: Path, *, write: bool = False, sealed: bool = True) -> Iterator[Connection]:
    """Open the file for one operation. With `write`, the operation is one transaction.

    A `sealed` connection is a DuckDB instance of its own, in which anyone's SQL may run. Starting one takes 10 ms, so
    the store's own statements attach the file to an instance that the process keeps.
    """
    try:
        with _turn, ExitStack() as stack:
            with _gate(path):
                db = _wait_for(path, lambda: stack.enter_context((_start if sealed else _attach)(path, write)))
            if write:
                db.begin()
            yield db
            if write:
                db.commit()
                _move_log_to_file(db, path)
    except (duckdb.ConnectionException, duckdb.ResourceInUseException) as error:
        raise StoreError(f"This process has its own DuckDB connection to {path}. Close it, then try again.") from error
    except (duckdb.IOException, duckdb.FatalException, duckdb.TransactionException, OSError) as error:
        raise StoreError(f"Could not {'write' if write else 'read'} the store {path}: {error}") from error
    except duckdb.Error as error:
        raise StoreError(str(error)) from error
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # This is how DuckDB passes Ctrl-C on.
            raise KeyboardInterrupt from None
        raise


def interruptibly(db: Connection, work: Callable[[], T]) -> T:
    """Run a query on another thread. On the thread that waits for its workers, DuckDB sometimes never sees Ctrl-C."""
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(work)
        try:
            return result.result()
        finally:
            while not result.done():
                db.interrupt()
                wait([result], timeout=0.05)


def records(db: Connection, query: str, parameters: Sequence[object] = ()) -> list[dict[str, Any]]:
    cursor = db.execute(query, parameters)
    names = [column[0] for column in cursor.description]
    if twice := [name for name in names if names.count(name) > 1]:
        raise StoreError(f"The query gives several columns named {twice[0]!r}. Name each one with AS, or leave it out.")
    return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def _move_log_to_file(db: Connection, path: Path) -> None:
    """Closing the file does this too, but keeps quiet if it fails."""
    try:
        db.execute("CHECKPOINT")
        _behind.discard(path)
    except duckdb.Error as error:
        if path not in _behind:
            cause = str(error).splitlines()[0]
            tell(
                f"Warning: the latest results are in {log_of(path)} alone, since {path.name} could not be written: "
                f"{cause}\nKeep the two files together. The first write after the disk has room makes them one again."
            )
        _behind.add(path)


def _start(path: Path, write: bool) -> Connection:
    return duckdb.connect(path, read_only=not write, config=_CONFIG)


@cache
def _instance(process: int) -> Connection:
    """A forked process has none of the instance's threads, so it starts its own."""
    return duckdb.connect(config=_CONFIG | {"enable_external_access": True, "temp_directory": ""})


@contextmanager
def _attach(path: Path, write: bool) -> Iterator[Connection]:
    instance, is_detached = _instance(os.getpid()), False
    try:
        with instance.cursor() as db:
            db.execute(f"ATTACH {literal(str(path))} AS store (TYPE duckdb, READ_ONLY {not write}); USE store")
            yield db
        with suppress(duckdb.Error):  # What was committed is safe in the log, even if it cannot be moved to the file.
            is_detached = bool(instance.execute("DETACH store"))
    finally:
        if not is_detached:  # A failed write can leave the instance unusable. Closing it lets go of the file.
            _instance.cache_clear()
            instance.close()


def literal(text: str) -> str:
    """Text as an SQL string."""
    return "'" + text.replace("'", "''") + "'"


def _gate(path: Path) -> AbstractContextManager[object]:
    """Held while waiting for the file, so that a stream of readers cannot starve a writer. It is only a courtesy."""
    try:
        return lock(path, "gate").acquire(timeout=_SECONDS_BEFORE_TELLING, poll_interval=0.005)
    except OSError:  # It timed out, or the folder is read-only.
        return nullcontext()


def _wait_for(path: Path, attempt: Callable[[], Connection]) -> Connection:
    tell_at = time.monotonic() + _SECONDS_BEFORE_TELLING
    while True:
        try:
            return attempt()
        except duckdb.IOException as error:
            if not re.search("Could not set lock|already open in", str(error)):
                raise
            if time.monotonic() > tell_at:
                holder = re.search(r"(?:held|already open) in\s+(.*?\(PID \d+\))", str(error), re.DOTALL)
                who = holder[1] if holder else "another program"
                tell(f"Waiting for {path}, which is held by {who}. Close its connection.")
                tell_at = float("inf")
            time.sleep(random.uniform(0.003, 0.03))


def create(path: Path, script: str) -> None:
    """Make a new file under another name first, so that no one ever sees half a store."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _turn, lock(path, "create"):
            if path.exists() and path.stat().st_size:
                return
            draft = path.with_name(f"{path.name}.{os.getpid()}.new")
            try:
                with duckdb.connect(draft, config=_CONFIG) as db:
                    db.execute(f"BEGIN; {script}; COMMIT; CHECKPOINT")
                _set_log_aside(path)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
                log_of(draft).unlink(missing_ok=True)
    except (duckdb.Error, OSError) as error:
        raise StoreError(f"Could not create the store {path}: {error}") from error


def _set_log_aside(path: Path) -> None:
    """A log without its store would be applied to the new one. It is kept, since its store may only have moved."""
    if (log := log_of(path)).exists():
        aside = log.rename(log.with_name(f"{log.name}.{time.time_ns()}.old"))
        tell(f"{log.name} belongs to a store that is no longer at {path}. It was renamed {aside.name}.")


def is_duckdb(path: Path) -> bool:
    """Check the file's magic bytes, since DuckDB would also open CSV, Parquet and SQLite files."""
    if not path.is_file():
        return False
    try:
        with _turn, path.open("rb") as file:  # Closing any handle drops this process's locks on the file.
            return file.read(12)[8:] == b"DUCK"
    except PermissionError:
        # On Windows a writer keeps readers out. Attaching the file waits for it, and refuses other kinds of file too.
        return True
