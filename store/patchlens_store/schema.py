"""Tables and views as data, and how a declaration meets what a store already holds."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from patchlens_store.connection import Connection, StoreError, literal


def quote(name: str) -> str:
    """A name as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def words(query: str) -> set[str]:
    """Among these is the name of every table that the query reads."""
    return set(re.findall(r"\w+", query.lower()))


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    comment: str


@dataclass(frozen=True)
class Table:
    name: str
    comment: str
    columns: tuple[Column, ...]

    def script(self) -> str:
        columns = ", ".join(f"{quote(c.name)} {c.type}" for c in self.columns)
        return f"CREATE TABLE {quote(self.name)} ({columns}); {self.comments()}"

    def comments(self) -> str:
        return comment_script("TABLE", self.name, self.comment, {c.name: c.comment for c in self.columns})


@dataclass(frozen=True)
class View:
    """A summary. Its query has a `run_id` column, by which unfinished runs are left out."""

    name: str
    comment: str
    query: str
    comments: dict[str, str]


@dataclass(frozen=True)
class Declaration:
    """All that one method keeps in a store."""

    method: str
    tables: tuple[Table, ...]
    views: tuple[View, ...]


def comment_script(kind: str, name: str, comment: str, columns: dict[str, str]) -> str:
    lines = [f"COMMENT ON {kind} {quote(name)} IS {literal(comment)}"]
    lines += [f"COMMENT ON COLUMN {quote(name)}.{quote(c)} IS {literal(text)}" for c, text in columns.items()]
    return "; ".join(lines)


def read_table(db: Connection, name: str) -> Table:
    """The declaration of a table or view that the store holds."""
    (comment,) = db.execute(
        "SELECT comment FROM duckdb_tables() WHERE table_name = $1 "
        "UNION ALL SELECT comment FROM duckdb_views() WHERE view_name = $1",
        [name],
    ).fetchall()[0]
    return Table(name, comment or "", _columns(db, name))


def _columns(db: Connection, name: str) -> tuple[Column, ...]:
    columns = db.execute(
        "SELECT column_name, data_type, coalesce(comment, '') FROM duckdb_columns() "
        "WHERE table_name = ? AND NOT internal ORDER BY column_index",
        [name],
    ).fetchall()
    return tuple(Column(*column) for column in columns)


def declare(db: Connection, method: str, tables: Iterable[Table] = (), views: Iterable[View] = ()) -> None:
    """Make a method's tables and views exist as declared, under names that are free or its own."""
    declared = {name: rest for name, *rest in db.execute("SELECT name, method, query FROM declarations").fetchall()}
    parts: list[Table | View] = [*tables, *views]
    for part in parts:
        owner, query = declared.get(part.name, (None, None))
        if owner not in (None, method):
            raise StoreError(
                f"In this store, {part.name!r} holds results of the method {owner!r}. "
                f"Give the table of {method!r} another name, or use another store."
            )
        if not owner and part.name in _names(db):
            raise StoreError(f"This store already has a table {part.name!r}. Give that of {method!r} another name.")
        if isinstance(part, Table):
            _declare_table(db, part, method, exists=bool(owner))
        elif part.query != query:
            _declare_view(db, part, method)


def _names(db: Connection) -> set[str]:
    return {name.lower() for (name,) in db.execute("SELECT table_name FROM information_schema.tables").fetchall()}


def _declare_table(db: Connection, table: Table, method: str, exists: bool) -> None:
    """Create or extend a table. If a column changed type, the earlier rows move whole to NAME_v1, NAME_v2, ..."""
    if exists:
        stored = {c.name: c for c in _columns(db, table.name)}
        if all(stored.get(c.name, c).type == c.type for c in table.columns):
            for column in table.columns:
                if column.name not in stored:
                    db.execute(f"ALTER TABLE {quote(table.name)} ADD COLUMN {quote(column.name)} {column.type}")
            if any(stored.get(c.name) != c for c in table.columns):
                db.execute(table.comments())
            return
        taken = _names(db)
        earlier = next(name for i in count(1) if (name := f"{table.name}_v{i}") not in taken)
        db.execute(f"ALTER TABLE {quote(table.name)} RENAME TO {quote(earlier)}")
        db.execute("UPDATE declarations SET name = ? WHERE name = ?", [earlier, table.name])
    db.execute(table.script())
    db.execute("INSERT INTO declarations VALUES ($1, $1, $2, NULL, false)", [table.name, method])


def _declare_view(db: Connection, view: View, method: str) -> None:
    db.execute(
        f"CREATE OR REPLACE VIEW {quote(view.name)} AS "
        f"FROM ({view.query}\n) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done')"
    )
    names = [name for name, *_ in db.execute(f"DESCRIBE {quote(view.name)}").fetchall()]
    comments = {name: view.comments.get(name) or name.replace("_", " ").capitalize() + "." for name in names}
    db.execute(comment_script("VIEW", view.name, view.comment, comments))
    db.execute("DELETE FROM declarations WHERE name = ?", [view.name])
    db.execute("INSERT INTO declarations VALUES ($1, $1, $2, $3, false)", [view.name, method, view.query])
