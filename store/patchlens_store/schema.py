"""Tables and views as data, and how a declaration meets what a store already holds."""

from dataclasses import dataclass
from itertools import count

from patchlens_store.connection import Connection, StoreError


def quote(name: str) -> str:
    """A name as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def _text(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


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
        return _comments("TABLE", self.name, self.comment, {c.name: c.comment for c in self.columns})


@dataclass(frozen=True)
class View:
    """A summary. Its query has a `run_id` column, by which unfinished runs are left out."""

    name: str
    comment: str
    query: str
    comments: dict[str, str]


def _comments(kind: str, name: str, comment: str, columns: dict[str, str]) -> str:
    lines = [f"COMMENT ON {kind} {quote(name)} IS {_text(comment)}"]
    lines += [f"COMMENT ON COLUMN {quote(name)}.{quote(c)} IS {_text(text)}" for c, text in columns.items()]
    return "; ".join(lines)


def read_table(db: Connection, name: str) -> Table:
    """The declaration of a table or view that the store holds."""
    (comment,) = db.execute(
        "SELECT comment FROM duckdb_tables() WHERE table_name = $1 "
        "UNION ALL SELECT comment FROM duckdb_views() WHERE view_name = $1",
        [name],
    ).fetchall()[0]
    columns = db.execute(
        "SELECT column_name, data_type, coalesce(comment, '') FROM duckdb_columns() "
        "WHERE table_name = ? AND NOT internal ORDER BY column_index",
        [name],
    ).fetchall()
    return Table(name, comment or "", tuple(Column(*column) for column in columns))


def _claim(db: Connection, name: str, method: str) -> bool:
    """Check that the name is free or this method's, and say whether it exists."""
    owners = db.execute("SELECT method FROM declarations WHERE name = ?", [name]).fetchall()
    if owners and owners[0][0] != method:
        raise StoreError(
            f"In this store, {name!r} holds results of the method {owners[0][0]!r}. "
            f"Give the table of {method!r} another name, or use another store."
        )
    if not owners and db.execute("FROM information_schema.tables WHERE lower(table_name) = ?", [name]).fetchall():
        raise StoreError(f"This store already has a table {name!r}. Give the table of {method!r} another name.")
    return bool(owners)


def declare_table(db: Connection, table: Table, method: str) -> None:
    """Create or extend a table. If a column changed type, the earlier rows move whole to NAME_v1, NAME_v2, ..."""
    if _claim(db, table.name, method):
        stored = {c.name: c for c in read_table(db, table.name).columns}
        if all(stored.get(c.name, c).type == c.type for c in table.columns):
            for column in table.columns:
                if column.name not in stored:
                    db.execute(f"ALTER TABLE {quote(table.name)} ADD COLUMN {quote(column.name)} {column.type}")
            if any(stored.get(c.name) != c for c in table.columns):
                db.execute(table.comments())
            return
        taken = {name for (name,) in db.execute("SELECT table_name FROM information_schema.tables").fetchall()}
        earlier = next(name for i in count(1) if (name := f"{table.name}_v{i}") not in taken)
        db.execute(f"ALTER TABLE {quote(table.name)} RENAME TO {quote(earlier)}")
        db.execute("UPDATE declarations SET name = ? WHERE name = ?", [earlier, table.name])
    db.execute(table.script())
    db.execute("INSERT INTO declarations VALUES ($1, $1, $2, NULL)", [table.name, method])


def declare_view(db: Connection, view: View, method: str) -> None:
    exists = _claim(db, view.name, method)
    if exists and db.execute("FROM declarations WHERE name = ? AND query = ?", [view.name, view.query]).fetchall():
        return
    db.execute(
        f"CREATE OR REPLACE VIEW {quote(view.name)} AS "
        f"FROM ({view.query}\n) WHERE run_id IN (SELECT run_id FROM runs WHERE status = 'done')"
    )
    names = [name for name, *_ in db.execute(f"DESCRIBE {quote(view.name)}").fetchall()]
    comments = {name: view.comments.get(name) or name.replace("_", " ").capitalize() + "." for name in names}
    db.execute(_comments("VIEW", view.name, view.comment, comments))
    db.execute("DELETE FROM declarations WHERE name = ?", [view.name])
    db.execute("INSERT INTO declarations VALUES ($1, $1, $2, $3)", [view.name, method, view.query])
