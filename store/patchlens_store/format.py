"""The tables that every store has, and the format's version."""

from dataclasses import dataclass
from pathlib import Path

from patchlens_store.connection import Connection, StoreError, connect, is_duckdb
from patchlens_store.migrations import MIGRATIONS
from patchlens_store.schema import Column, Table, comment_script


def version() -> int:
    return len(MIGRATIONS) + 1


@dataclass(frozen=True)
class _HostView(Table):
    query: str

    def script(self) -> str:
        return f"CREATE VIEW {self.name} AS {self.query}; {self.comments()}"

    def comments(self) -> str:
        return comment_script("VIEW", self.name, self.comment, {c.name: c.comment for c in self.columns})


def _table(name: str, comment: str, *columns: tuple[str, str, str]) -> Table:
    return Table(name, comment, tuple(Column(*column) for column in columns))


_RUN = ("run_id", "VARCHAR", "The run.")
_LINK = (("study", "VARCHAR", "The study's name."), ("step", "VARCHAR", "The step's name."), _RUN)
RUN_TABLES = (
    _table(
        "runs",
        "One row per run, with its provenance.",
        _RUN,
        ("label", "VARCHAR", "A name that the user gave the run."),
        ("method", "VARCHAR", "The method or trainer."),
        ("model", "VARCHAR", "The model, as it was named."),
        ("task", "VARCHAR", "The task."),
        ("params", "JSON", "The method's options, with defaults filled in and queries resolved."),
        ("model_options", "JSON", "The model's options."),
        ("task_options", "JSON", "The task's options."),
        ("status", "VARCHAR", "running, done, failed or interrupted."),
        ("error", "VARCHAR", "Why the run failed."),
        ("started_at", "TIMESTAMP", "When the run first started, in UTC."),
        ("finished_at", "TIMESTAMP", "When the run ended, in UTC."),
        ("n_chunks", "INTEGER", "Chunks in the whole run."),
        ("n_layers", "INTEGER", "The model's layers."),
        ("n_heads", "INTEGER", "The model's query heads per layer."),
        ("model_revision", "VARCHAR", "The Hub commit, or a digest of the local files."),
        ("dtype", "VARCHAR", "The dtype of the weights."),
        ("device", "VARCHAR", "Where the model ran."),
        ("seed", "BIGINT", "The seed of the method's random choices."),
        ("versions", "JSON", "Versions of Python and of the packages used."),
        ("audit_error", "DOUBLE", "Largest difference in logits between replay and plain passes: the rounding noise."),
        ("fingerprint", "VARCHAR", "Digest of all that decides the numbers. Null if that cannot be known."),
        ("asked_at", "TIMESTAMP", "When this store was last asked for the run, in UTC. Null if it was only merged in."),
    ),
    _table(
        "study_history",
        "The runs behind each step of a study, for every time that it was run.",
        *_LINK,
        ("invocation", "VARCHAR", "Shared by the steps of one time that the study was run."),
        ("linked_at", "TIMESTAMP", "When the step ended, in UTC."),
    ),
    _table(
        "examples",
        "The examples that a run used, as the model saw them.",
        _RUN,
        ("example_id", "VARCHAR", "The example, unique within its run."),
        ("prompt", "VARCHAR", "The prompt's text. Null if the task gives token ids."),
        ("answer", "VARCHAR", "The right answer."),
        ("wrong_answer", "VARCHAR", "The answer that the right one is compared with."),
        ("subset", "VARCHAR", "The example's group, such as a subtask. Summaries are per subset."),
        ("problem", "VARCHAR", "Shared by examples that belong together."),
        ("tags", "JSON", "The task's tags and probe labels."),
        ("token_ids", "INTEGER[]", "The prompt's token ids."),
        ("tokens", "VARCHAR[]", "The prompt's tokens as text. SQL lists count from 1: use tokens[token_index + 1]."),
        ("answer_ids", "INTEGER[]", "The answer's token ids."),
        ("corrupt_ids", "INTEGER[]", "The corrupt prompt's token ids, if the run used one."),
        ("spans", "JSON", "The token indices of each named span."),
    ),
    _table(
        "chunks",
        "Progress marks. Each is committed with the rows of its chunk.",
        _RUN,
        ("chunk", "INTEGER", "The chunk's number."),
        ("seconds", "DOUBLE", "Time spent computing it."),
    ),
    _table(
        "tensors",
        "Tensors that runs saved.",
        _RUN,
        ("name", "VARCHAR", "The tensor's name within its run."),
        ("data", "BLOB", "A safetensors file with one entry, `tensor`."),
    ),
)
JSON_COLUMNS = [column.name for column in RUN_TABLES[0].columns if column.type == "JSON"]
STUDY_RUNS = _HostView(
    "study_runs",
    "The runs behind each step of a study, the latest time that it was run. One run can serve several studies.",
    tuple(Column(*column) for column in _LINK),
    """SELECT study, step, run_id FROM study_history
    QUALIFY invocation = arg_max(invocation, linked_at) OVER (PARTITION BY study) ORDER BY linked_at, rowid""",
)
TABLES = (
    *RUN_TABLES,
    STUDY_RUNS,
    _table(
        "declarations",
        "The tables and views that methods declared.",
        ("name", "VARCHAR", "Its name in this store."),
        ("declared_as", "VARCHAR", "The name that the method gave it. Differs for rows of an earlier row model."),
        ("method", "VARCHAR", "The method that owns it."),
        ("query", "VARCHAR", "A view's query. Null for a table."),
        ("outdated", "BOOLEAN", "Declared by an earlier patchlens. It is declared again when it is next read."),
    ),
    _table("patchlens_format", "Marks the file as a store.", ("version", "INTEGER", "The format's version.")),
)
# `run` takes what the command line takes as RUN. `last_run` is the finished run of a method that was last asked for.
# Runs that were only merged in come before all others.
MACROS = """
CREATE OR REPLACE MACRO run(wanted) AS (
    SELECT coalesce(
        CASE WHEN wanted = 'last' THEN arg_max(r.run_id, (r.asked_at NOT NULL, r.asked_at, r.started_at)) END,
        max(r.run_id) FILTER (wanted IN (r.run_id, r.label)),
        CASE WHEN wanted <> '' AND count(*) FILTER (starts_with(r.run_id, wanted)) = 1
            THEN max(r.run_id) FILTER (starts_with(r.run_id, wanted)) END,
        error('No single run has the label or id ''' || wanted || '''. `patchlens runs` lists them.'))
    FROM runs r);
CREATE OR REPLACE MACRO last_run(wanted) AS (
    SELECT coalesce(
        arg_max(r.run_id, (r.asked_at NOT NULL, r.asked_at, r.started_at)),
        error('There is no finished run of ' || wanted || '.'))
    FROM runs r WHERE r.method = wanted AND r.status = 'done')
"""


def script() -> str:
    """The SQL that makes an empty store."""
    tables = [table.script() for table in TABLES]
    return "; ".join([*tables, MACROS, f"INSERT INTO patchlens_format VALUES ({version()})"])


def check(path: Path) -> bool:
    """Refuse, without writing, what is no store or is too new. Returns whether the store has the present format."""
    if not is_duckdb(path):
        raise _not_a_store(path)
    with connect(path, sealed=False) as db:
        found = _stored_version(db, path)
    if found > version():
        raise StoreError(f"{path} has format {found}, and this patchlens reads up to {version()}. Upgrade patchlens.")
    return found == version()


def migrate(path: Path) -> None:
    """Bring an older store up to date in one transaction."""
    with connect(path, write=True) as db:
        for migration in MIGRATIONS[_stored_version(db, path) - 1 :]:
            db.execute(migration)
        db.execute("UPDATE patchlens_format SET version = ?", [version()])
        # What holds no data is made as in a new store, so that no migration need repeat it.
        db.execute(f"DROP VIEW IF EXISTS {STUDY_RUNS.name}; {STUDY_RUNS.script()}; {MACROS}")
        for table in TABLES:
            db.execute(table.comments())


def _not_a_store(path: Path) -> StoreError:
    return StoreError(f"{path} is not a patchlens store, and was left as it is. Name another file with --store.")


def _stored_version(db: Connection, path: Path) -> int:
    if not db.execute("FROM duckdb_tables() WHERE table_name = 'patchlens_format'").fetchall():
        raise _not_a_store(path)
    return int(db.execute("SELECT version FROM patchlens_format").fetchall()[0][0])
