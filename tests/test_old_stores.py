"""A store of format 1, with a run of every built-in method, stays whole and usable."""

import io
import subprocess
import sys
from pathlib import Path

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

import patchlens
from patchlens import Method, Row, View
from patchlens.cli import app
from patchlens.testing import ROWS, save_tiny_model
from patchlens_store import StoreError
from support import ROOT, close


@pytest.fixture
def tables():
    """Makes the store, and gives its tables as they were."""
    with duckdb.connect("store.duckdb") as db:
        db.execute((ROOT / "tests/formats/1-methods.sql").read_text(encoding="utf-8"))
        names = {name for (name,) in db.execute("SELECT table_name FROM duckdb_tables()").fetchall()}
        return {name: db.sql(f"FROM {name}").pl() for name in names - {"patchlens_format", "declarations"}}


@pytest.fixture
def read_only(monkeypatch):
    """File modes do not bind the superuser, who may be running the tests."""
    return lambda: monkeypatch.setattr("patchlens_store.store.is_writable", lambda path: path.name != "store.duckdb")


def assert_whole(tables, store):
    for name, frame in tables.items():
        found = patchlens.sql(f"FROM {name.replace('study_runs', 'study_history')}", store=store)
        assert_frame_equal(found.select(frame.columns), frame, check_exact=True, check_row_order=name != "study_runs")


@pytest.mark.parametrize("is_writable", [True, False])
def test_every_run_is_shown_reported_exported_and_merged(tables, read_only, is_writable):
    before = Path("store.duckdb").read_bytes()
    if not is_writable:
        read_only()
    run_ids = tables["runs"]["run_id"].to_list()
    for run_id in run_ids:
        run = patchlens.show(run_id)
        assert run.headline().height, run
        for view in run.names(views=True)[:1]:
            assert run.frame(view).height, view
    report = CliRunner().invoke(app, ["report", *run_ids], catch_exceptions=False).stdout.strip()
    assert Path(report).read_text(encoding="utf-8").count("data:image/png") == len(run_ids)
    assert patchlens.show("last").run_id == run_ids[-1]
    patchlens.export(out="export")
    assert pl.read_parquet("export/patching.parquet")["value"].equals(tables["patching"]["value"])
    assert "effect_low" in pl.read_parquet("export/patching_summary.parquet")
    assert patchlens.merge("store.duckdb", store="new.duckdb") == run_ids
    for store in ("store.duckdb", "new.duckdb"):
        assert_whole(tables, store)
    assert (Path("store.duckdb").read_bytes() == before) != is_writable


def test_merging_leaves_the_other_store_as_it_is_and_brings_present_views(tables):
    before = Path("store.duckdb").read_bytes()
    patchlens.merge("store.duckdb", store="new.duckdb")
    assert Path("store.duckdb").read_bytes() == before
    query = "FROM patching_summary ORDER BY ALL"
    assert_frame_equal(patchlens.sql(query, store="new.duckdb"), patchlens.sql(query))
    patchlens.show("heads", store="new.duckdb").plot().savefig(io.BytesIO(), format="png")


def test_sql_gives_present_views_without_importing_torch(tables):
    script = """import sys, patchlens
print(*patchlens.sql("SELECT gap FROM patching_summary WHERE run_id = run('heads')")["gap"])
assert "torch" not in sys.modules"""
    gaps = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split()
    baselines = tables["patching_baselines"].filter(run_id=tables["runs"].filter(label="heads")["run_id"].item())
    close(list(map(float, gaps)), [(baselines["clean"] - baselines["corrupt"]).mean()] * 4)
    assert patchlens.sql("FROM declarations WHERE outdated").is_empty()


def test_a_built_in_study_that_ran_twice_is_told_apart_and_a_grid_is_not(tables):
    links = tables["study_runs"].rows()
    assert [study for study, _, _ in links] == ["cot", "cot", "grid", "grid"]
    assert sorted(patchlens.sql("FROM study_runs").rows()) == sorted(links[1:])


def test_no_old_run_answers_a_new_request(tables):
    """These are requests that the store's runs were made for."""
    with patchlens.Lab(model=save_tiny_model("tiny"), device="cpu") as lab:
        runs = [
            lab.run("evaluate", task=ROWS[:3]),
            lab.run("histogram", task=ROWS[:3]),
            lab.run("spectrum", params={"rows": 2}),
        ]
    assert not any(run.reused for run in runs)
    assert patchlens.runs().height == tables["runs"].height + 3


def test_a_trainers_run_is_not_returned_across_a_change_of_numerics(monkeypatch):
    def reused():
        return patchlens.train("modular", "toy", params={"epochs": 2}, task_options={"p": 5}).reused

    assert [reused(), reused()] == [False, True]
    monkeypatch.setattr("patchlens.host.lab.NUMERICS", -1)
    assert not reused()


def test_a_view_that_fails_keeps_no_other_method_from_being_read(tables, capsys):
    class Broken(Method):
        tables = (type("Mine", (Row,), {}),)
        views = (View("my_summary", "", "SELECT nothing FROM mine"),)

        def run(self, model, prompts):
            return ()

    with duckdb.connect("store.duckdb") as db:
        db.execute(
            "CREATE TABLE mine (run_id VARCHAR); INSERT INTO declarations VALUES ('mine', 'mine', 'broken', NULL)"
        )
    with patchlens.Lab(plugins=[Broken]) as lab:
        assert lab.sql("SELECT gap FROM patching_summary").height == 8
    assert "broken keeps the views of an earlier patchlens" in capsys.readouterr().err


def test_a_read_only_store_returns_its_runs_and_refuses_the_rest(tiny, read_only, monkeypatch, capsys):
    first, _ = (patchlens.run("evaluate", tiny, rows) for rows in (ROWS, ROWS[:2]))
    before = Path("store.duckdb").read_bytes()
    read_only()
    monkeypatch.setattr("patchlens_store.store.lock", None)
    monkeypatch.setattr("patchlens_models.hub.HuggingFace.load", None)
    assert patchlens.run("evaluate", tiny, ROWS).run_id == first.run_id
    assert f"`last` does not become {first.run_id}" in capsys.readouterr().err
    for change in (
        lambda: patchlens.run("evaluate", tiny, ROWS[:3]),
        lambda: patchlens.label("last", "mine"),
        lambda: patchlens.delete("last"),
    ):
        with pytest.raises(StoreError, match="is read-only here"):
            change()
    assert Path("store.duckdb").read_bytes() == before
