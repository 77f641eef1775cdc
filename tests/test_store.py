import csv
import subprocess
import sys
import threading
from pathlib import Path

import duckdb
import polars as pl
import pytest
from pydantic import create_model

import patchlens
from patchlens import Example, Method, Row
from patchlens.testing import ROWS
from patchlens_store import Store, StoreError, format
from support import ROOT

TASK = [Example("a", [1])]


def method_giving(**values):
    row = create_model("Note", __base__=Row, **{name: (type(value), ...) for name, value in values.items()})

    class Notes(Method):
        needs_model = False
        tables = (row,)

        def run(self, model, prompts):
            yield row(**values)

    return Notes


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM runs",
        "DROP TABLE runs",
        "COPY runs TO 'leak.csv'",
        "ATTACH 'other.duckdb'",
        "FROM 'secret.csv'",
        "SET enable_external_access = true",
    ],
)
def test_queries_change_nothing_and_touch_no_file(query):
    patchlens.run(method_giving(value=1), task=TASK)
    Path("secret.csv").write_text("a\n1\n")
    with pytest.raises(StoreError):
        patchlens.sql(query)
    assert patchlens.runs().height == 1
    assert not Path("leak.csv").exists() and not Path("other.duckdb").exists()


def test_pivots_tags_options_and_comments(lab):
    lab.run("patching", task=ROWS)
    assert patchlens.sql("PIVOT patching_summary ON head USING avg(effect) GROUP BY layer").shape == (3, 5)
    query = """SELECT tags->>'region' AS region, sum(1) AS n FROM examples JOIN runs USING (run_id)
        WHERE (params->>'site') = ? GROUP BY ALL ORDER BY ALL"""
    assert patchlens.sql(query, ["z"]).rows() == [("east", 6), ("west", 6)]
    assert all(column["about"] and column["comment"] for column in lab.store.schema())


def test_old_results_stay_readable_when_a_row_model_changes():
    shapes = [{"value": 1}, {"value": 2, "extra": 0.5}, {"extra": 1.5}, {"value": "text"}]
    runs = [patchlens.run(method_giving(**values), task=TASK) for values in shapes]
    patchlens.merge("store.duckdb", store="other.duckdb")
    for store in ("store.duckdb", "other.duckdb"):
        for run, values in zip(runs, shapes, strict=True):
            assert patchlens.show(run.run_id, store=store).frame().select(list(values)).to_dicts() == [values]


def test_label_merge_and_delete(lab):
    first, second = lab.run("patching", task=ROWS), lab.run("evaluate", task=ROWS)
    patchlens.label(first.run_id[:6], "it's mine")
    with pytest.raises(StoreError, match="already names"):
        patchlens.label("last", "it's mine")
    assert sorted(patchlens.merge("store.duckdb", store="other.duckdb")) == sorted([first.run_id, second.run_id])
    assert patchlens.merge("store.duckdb", store="other.duckdb") == []
    query = "SELECT layer, head, round(effect, 9) FROM patching_summary ORDER BY ALL"
    assert patchlens.sql(query, store="other.duckdb").equals(patchlens.sql(query))
    patchlens.delete("it's mine")
    assert patchlens.sql(
        "SELECT DISTINCT run_id FROM (FROM patching UNION BY NAME FROM examples UNION BY NAME FROM runs)"
    ).rows() == [(second.run_id,)]
    assert patchlens.show("it's mine", store="other.duckdb").frame().height == 144


def test_exports_are_whole_and_safe_in_a_spreadsheet():
    run = patchlens.run(method_giving(formula="=1+1", padded=" @x", number=-1.5, negative="-1"), task=TASK)
    patchlens.export(out="parquet")
    assert pl.read_parquet("parquet/note.parquet").equals(run.frame())
    patchlens.export(run.run_id, out="csv", format="csv")
    with open("csv/note.csv", encoding="utf-8-sig") as file:
        assert list(csv.reader(file))[1][1:] == ["'=1+1", "' @x", "-1.5", "-1"]
    with pytest.raises(StoreError, match="not an empty folder"):
        patchlens.export(out="csv")


def test_what_is_no_store_or_too_new_is_refused_untouched():
    Path("table.csv").write_text("a,b\n1,2\n")
    Store("newer.duckdb", create_missing=True)
    for name, change in (
        ("foreign.duckdb", "CREATE TABLE mine AS SELECT 1"),
        ("newer.duckdb", "UPDATE patchlens_format SET version = 99"),
    ):
        with duckdb.connect(name) as db:
            db.execute(change)
    for name, message in (
        ("table.csv", "not a patchlens store"),
        ("foreign.duckdb", "not a patchlens store"),
        ("newer.duckdb", "format 99"),
    ):
        before = Path(name).read_bytes()
        with pytest.raises(StoreError, match=message):
            patchlens.run(method_giving(value=1), task=TASK, store=name)
        assert Path(name).read_bytes() == before
    with pytest.raises(StoreError, match="no store at"):
        patchlens.sql("FROM runs", store="missing.duckdb")


@pytest.mark.parametrize("version", range(1, format.version() + 1))
def test_each_released_format_opens_whole(version, lab):
    with duckdb.connect("store.duckdb") as db:
        db.execute((ROOT / f"tests/formats/{version}.sql").read_text())
        tables = [name for (name,) in db.execute("SELECT table_name FROM duckdb_tables()").fetchall()]
        before = {name: db.sql(f"FROM {name}").pl() for name in set(tables) - {"patchlens_format", "declarations"}}
    for name, frame in before.items():
        assert patchlens.sql(f"FROM {name}").select(frame.columns).equals(frame)
    old = patchlens.show("old")
    assert old.frame("patching_summary").height == 4 and old.plot().axes
    assert old.tensor("vector").tolist() == [1, 2]
    assert lab.run("patching", task=ROWS).frame().height == 144
    fresh, opened = (Store(name, create_missing=True).schema() for name in ("fresh.duckdb", "store.duckdb"))
    assert all(column in opened for column in fresh)


def test_migrations_run_in_order_or_not_at_all(monkeypatch):
    patchlens.run(method_giving(value=1), task=TASK)
    monkeypatch.setattr(format, "MIGRATIONS", [*format.MIGRATIONS, "UPDATE note SET value = value + 1", "BROKEN"])
    with pytest.raises(StoreError):
        Store()
    format.MIGRATIONS[-1] = "UPDATE note SET value = value * 10"
    assert [patchlens.sql("SELECT value FROM note").item() for _ in range(2)] == [20, 20]


def test_a_run_waits_for_an_idle_notebook_and_says_who_it_is(capsys, monkeypatch):
    monkeypatch.setattr("patchlens_store.connection._SECONDS_BEFORE_TELLING", 0)
    Store(create_missing=True)
    script = "import duckdb; db = duckdb.connect('store.duckdb', read_only=True); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as notebook:
        notebook.stdout.readline()
        threading.Timer(3, notebook.kill).start()
        assert patchlens.run(method_giving(value=1), task=TASK).frame().height == 1
    assert f"(PID {notebook.pid})" in capsys.readouterr().err


def test_this_process_holding_the_store_is_an_error_not_a_hang():
    Store(create_missing=True)
    with duckdb.connect(Path("store.duckdb").resolve()), pytest.raises(StoreError, match="its own DuckDB connection"):
        patchlens.runs()
