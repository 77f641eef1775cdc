"""Which runs the rows of a query come from.

The query is not parsed. It is asked again with runs hidden from it: a run is a source if the answer with that run
alone, among its method's, differs from the answer with none of them.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import duckdb

from patchlens_store.connection import Connection, StoreError, records
from patchlens_store.schema import quote, words

Run = dict[str, Any]
_SHORTEST_ID = 4  # Shorter text starts some run's id by chance.


class MixedRuns(StoreError):
    """A query's rows could come from several runs that it does not name."""


def rows_of_single_runs(db: Connection, query: str) -> tuple[list[dict[str, Any]], list[Run]]:
    """The rows of a query that reads one run of each method, unless it names its runs. Also the unnamed runs it read.

    Of runs that repeat one another, as after --force or a merge, it reads the one that the store would return.
    """
    runs = records(
        db,
        """SELECT run_id, label, method, model, task, status, coalesce(fingerprint, run_id) AS identity FROM runs
        ORDER BY status = 'done' DESC, started_at DESC""",
    )
    unnamed = _methods_read(db, query) - {run["method"] for run in _named(db, query, runs)}
    answer = records(db, query)
    if not unnamed:
        return answer, []
    sources, repeats = [], []
    with _hiding(db, unnamed):
        for method in sorted(unnamed):
            found = _sources(db, query, [run for run in runs if run["method"] == method])
            if len({run["identity"] for run in found}) > 1:
                raise _ambiguous(method, found)
            sources += found[:1]
            repeats += [run["run_id"] for run in found[1:]]
        if repeats:
            _hide(db, repeats)
            answer = records(db, query)
    return answer, sources


def _methods_read(db: Connection, query: str) -> set[str]:
    """The methods whose tables the query may read, directly or through views."""
    declared = db.execute("SELECT name, method, coalesce(query, '') FROM declarations").fetchall()
    mentioned: set[str] = set()
    new = words(query)
    while new:
        mentioned |= new
        new = {word for name, _, view in declared if name in new for word in words(view)} - mentioned
    return {method for name, method, _ in declared if name in mentioned}


def _named(db: Connection, query: str, runs: list[Run]) -> list[Run]:
    texts = {text.replace("''", "'") for text in re.findall(r"'((?:[^']|'')*)'", query)}
    ids = {text.rstrip("%") for text in texts if len(text.rstrip("%")) >= _SHORTEST_ID}
    for call in re.findall(r"\brun\(\s*'(?:[^']|'')*'\s*\)", query, re.IGNORECASE):
        ids.add(db.execute(f"SELECT {call}").fetchall()[0][0])
    labels = texts if "label" in words(query) else set()
    return [run for run in runs if run["run_id"].startswith(tuple(ids)) or run["label"] in labels]


@contextmanager
def _hiding(db: Connection, methods: Collection[str]) -> Iterator[None]:
    """Put a temporary view in front of each of these methods' tables. The store's own views then read through it."""
    (catalog,) = db.execute("SELECT current_database()").fetchall()[0]
    _hide(db, [])
    for name, method in db.execute("SELECT name, method FROM declarations WHERE query IS NULL").fetchall():
        if method in methods:
            db.execute(
                f"CREATE TEMP VIEW {quote(name)} AS FROM {quote(catalog)}.main.{quote(name)} "
                "WHERE NOT list_contains(getvariable('hidden_runs'), run_id)"
            )
    db.execute("SET threads = 1")  # Sums then round alike each time, so that answers can be compared exactly.
    try:
        yield
    finally:
        db.execute("RESET threads")


def _hide(db: Connection, run_ids: Collection[str]) -> None:
    db.execute("SET VARIABLE hidden_runs = ?::VARCHAR[]", [list(run_ids)])


def _sources(db: Connection, query: str, runs: list[Run]) -> list[Run]:
    """The sources among one method's runs. The search ends at the first that makes the query ambiguous."""

    def answer_without(hidden: set[str]) -> list[str] | None:
        _hide(db, hidden)
        try:
            return sorted(map(repr, db.execute(query).fetchall()))
        except (duckdb.BinderException, duckdb.ConversionException, duckdb.InvalidInputException):
            return None  # Without rows, a PIVOT lacks its columns.

    everyone = {run["run_id"] for run in runs}
    without_any = answer_without(everyone)
    found = []
    for run in runs:
        if answer_without(everyone - {run["run_id"]}) != without_any:
            found.append(run)
            if run["identity"] != found[0]["identity"]:
                break
    if not found and answer_without(set()) != without_any:
        return runs  # No run gives rows alone, so the query joins several.
    return found


def describe(run: Run) -> str:
    about = ", ".join(run[key] for key in ("label", "model", "task") if run[key])
    return f"{run['run_id']} ({about})" if about else str(run["run_id"])


def _ambiguous(method: str, runs: list[Run]) -> MixedRuns:
    return MixedRuns(
        f"The query's rows could come from several runs of {method}, such as {describe(runs[0])} and "
        f"{describe(runs[-1])}. Name each run that it should read, as in WHERE run_id = run('{runs[0]['run_id']}'). "
        "`patchlens runs` lists them."
    )
