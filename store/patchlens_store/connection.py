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
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path

import duckdb
from filelock import BaseFileLock, FileLock

Connection = duckdb.DuckDBPyConnection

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


class StoreError(Exception):
    """The store cannot do what was asked. The message says why."""


def lock(path: Path, name: str) -> BaseFileLock:
    """A lock beside the store, which the system frees when its holder dies."""
    return FileLock(path.with_name(path.name + ".locks") / name, thread_local=False)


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
    except (duckdb.ConnectionException, duckdb.ResourceInUseException) as error:
        raise StoreError(f"This process has its own DuckDB connection to {path}. Close it, then try again.") from error
    except (duckdb.IOException, duckdb.FatalException, duckdb.TransactionException, OSError) as error:
        raise StoreError(f"Could not {'write' if write else 'read'} the store {path}: {error}") from error
    except duckdb.Error as error:
        raise StoreError(str(error)) from error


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
                print(f"Waiting for {path}, which is held by {who}. Close its connection.", file=sys.stderr, flush=True)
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
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    except (duckdb.Error, OSError) as error:
        raise StoreError(f"Could not create the store {path}: {error}") from error


def is_duckdb(path: Path) -> bool:
    """Check the file's magic bytes, since DuckDB would also open CSV, Parquet and SQLite files."""
    if not path.is_file():
        return False
    with _turn, path.open("rb") as file:  # Closing any handle drops this process's locks on the file.
        return file.read(12)[8:] == b"DUCK"
