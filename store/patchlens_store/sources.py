"""Which runs the rows of a query come from.

The query is asked again with runs hidden from it: a run is a source if the answer with that run
alone, among its method's, differs from the answer with none of them. And the answer must stay the same when all runs
are hidden but its sources and those that it names.
"""

import random
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import duckdb

from patchlens_store.connection import Connection, StoreError, records
from patchlens_store.schema import quote, words

Run = dict[str, Any]
_SHORTEST_ID = 4  # Shorter text starts some run's id by chance.
_TEXT = r"'((?:[^']|'')*)'"


class MixedRuns(StoreError):
    """A query's rows could come from several runs that it does not name."""


def rows_of_single_runs(db: Connection, query: str) -> tuple[list[dict[str, Any]], list[Run]]:
    """The rows of a query that reads one run of each method, unless it names its runs. Also those it read unnamed.

    Of runs that repeat one another, as after --force or a merge, it reads the one that the store would return.
    """
    runs = records(
        db,
        """SELECT run_id, label, method, model, task, status, coalesce(fingerprint, run_id) AS identity FROM runs
        ORDER BY status = 'done' DESC, started_at DESC""",
    )
    answer = records(db, query)  # Any error in the query shows here, as it would outside an option.
    tables = _tables_read(db, query)
    methods = {method for method in tables.values() if method}
    named, latest = _named(db, query, runs), _latest(db, query, runs)
    sources, repeats, others = [], [], []
    untied = _with_ties_broken(db, query)
    _make_hideable(db, tables)
    with _repeatable(db):
        for method in sorted(methods - {run["method"] for run in named + latest}):
            found = _sources(db, untied, [run for run in runs if run["method"] == method])
            if len({run["identity"] for run in found}) > 1:
                raise _ambiguous(method, found)
            sources += found[:1]
            repeats += [run["run_id"] for run in found[1:]]
        if meant := named + latest + sources:
            others = [run for run in runs if run not in meant and (run["method"] in methods or "examples" in tables)]
            _check_unread(db, untied, meant, others, repeats)
    if others:
        _hide(db, [run["run_id"] for run in others])
        answer = records(db, query)
    return answer, sources + [run for run in latest if run not in named]


def _tables_read(db: Connection, query: str) -> dict[str, str | None]:
    """The tables of results and examples that the query may read, directly or through views, with their methods."""
    declared = db.execute("SELECT name, method, query FROM declarations").fetchall()
    mentioned: set[str] = set()
    new = words(query)
    while new:
        mentioned |= new
        new = {word for name, _, view in declared if name in new for word in words(view or "")} - mentioned
    tables = [*declared, ("examples", None, None)]
    return {name: method for name, method, view in tables if name in mentioned and not view}


def _named(db: Connection, query: str, runs: list[Run]) -> list[Run]:
    """The runs that the query names by id or label."""
    texts = {text.replace("''", "'") for text in re.findall(_TEXT, query)}
    ids = {text.rstrip("%") for text in texts if len(text.rstrip("%")) >= _SHORTEST_ID}
    ids |= _values(db, query, rf"\brun\s*\(\s*(?!'last'){_TEXT}\s*\)")
    labels = texts if "label" in words(query) else set()
    return [run for run in runs if run["run_id"].startswith(tuple(ids)) or run["label"] in labels]


def _latest(db: Connection, query: str, runs: list[Run]) -> list[Run]:
    """The runs that the query picks for being last, which says nothing of their model."""
    ids = _values(db, query, rf"\b(run\s*\(\s*'last'|last_run\s*\(\s*{_TEXT})\s*\)")
    return [run for run in runs if run["run_id"] in ids]


def _values(db: Connection, query: str, call: str) -> set[str]:
    """What each call of this form in the query gives."""
    return {db.execute(f"SELECT {found[0]}").fetchall()[0][0] for found in re.finditer(call, query, re.IGNORECASE)}


def _with_ties_broken(db: Connection, query: str) -> str:
    """The query, with all its columns added to a final ORDER BY. How ties fall depends on the size of the tables."""
    ordered = re.fullmatch(r"(.*\border\s+by\b.*?)(\b(?:limit|offset)\b[^()]*)?", query.strip("; \n"), re.I | re.S)
    if not ordered:
        return query
    columns = ", ".join(str(number + 1) for number in range(len(db.sql(query).columns)))
    untied = f"{ordered[1]}\n, {columns} {ordered[2] or ''}"
    try:
        db.sql(untied)
    except (duckdb.ParserException, duckdb.BinderException):  # That ORDER BY was not the query's last clause.
        return query
    return untied


def _make_hideable(db: Connection, tables: Collection[str]) -> None:
    """Put a temporary view in front of each of these tables. The store's own views then read through it."""
    (catalog,) = db.execute("SELECT current_database()").fetchall()[0]
    _hide(db, [])
    for name in tables:
        db.execute(
            f"CREATE TEMP VIEW {quote(name)} AS FROM {quote(catalog)}.main.{quote(name)} "
            "WHERE NOT list_contains(getvariable('hidden_runs'), run_id)"
        )


@contextmanager
def _repeatable(db: Connection) -> Iterator[None]:
    """Within the block, answers can be compared exactly."""
    db.execute("SET threads = 1")  # Sums then round alike each time.
    # A seed would not do, since numbers may be drawn for rows that the query then leaves out.
    db.execute("CREATE TEMP MACRO random() AS 0::DOUBLE")
    yield
    db.execute("RESET threads; DROP MACRO temp.main.random")
    db.execute("SELECT setseed(?)", [random.random()])


def _hide(db: Connection, run_ids: Collection[str]) -> None:
    db.execute("SET VARIABLE hidden_runs = ?::VARCHAR[]", [list(run_ids)])


def _answer_without(db: Connection, query: str, hidden: Collection[str]) -> list[str] | None:
    """The rows while some runs are hidden. Their order counts if the query asks for one."""
    _hide(db, hidden)
    db.execute("SELECT setseed(0)")  # A sample is then the same each time.
    try:
        rows = list(map(repr, db.execute(query).fetchall()))
    except (duckdb.BinderException, duckdb.ConversionException, duckdb.InvalidInputException):
        return None  # Without rows, a PIVOT lacks its columns.
    return rows if "order" in words(query) else sorted(rows)


def _check_unread(db: Connection, query: str, meant: list[Run], others: list[Run], repeats: list[str]) -> None:
    """Refuse a query whose answer depends on any of the `others`."""
    hidden = [run["run_id"] for run in others if run["run_id"] not in repeats]
    if hidden and _answer_without(db, query, repeats + hidden) != _answer_without(db, query, repeats):
        raise MixedRuns(
            f"The query's rows depend on other runs than {' and '.join(map(describe, meant))}. Name each run that it "
            "should read, and let that hold in every subquery, in every join, and on both sides of an OR."
        )


def _sources(db: Connection, query: str, runs: list[Run]) -> list[Run]:
    """The sources among one method's runs. The search ends at the first that makes the query ambiguous."""
    everyone = {run["run_id"] for run in runs}
    without_any = _answer_without(db, query, everyone)
    found = []
    for run in runs:
        if _answer_without(db, query, everyone - {run["run_id"]}) != without_any:
            found.append(run)
            if run["identity"] != found[0]["identity"]:
                break
    if not found and _answer_without(db, query, set()) != without_any:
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
