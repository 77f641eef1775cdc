"""Errors and intervals, through the views that users read."""

import json

import duckdb
import numpy as np
import polars as pl
import pytest

from patchlens import PatchlensError
from patchlens_plugins.common.intervals import Count, Mean, Ratio, summary
from patchlens_plugins.interventions.patching import Patching

EFFECT = 0.4


def simulated(runs, sizes, gap, *, repeated=False, seed=0):
    """Rows of many runs whose true effect is EFFECT. Each has clusters of `sizes`, and a gap whose spread is 1.

    A cluster is one problem, or if `repeated`, copies of one row that name no problem.
    """
    rng = np.random.default_rng(seed)
    cluster = np.repeat(np.arange(len(sizes)), sizes)

    def noise():
        shared = rng.normal(size=(runs, len(sizes)))[:, cluster]
        return (shared if repeated else 0.8 * shared + 0.6 * rng.normal(size=shared.shape)).ravel()

    corrupt, gaps = noise(), gap + noise()
    clusters, index = np.tile(cluster, runs), np.tile(np.arange(len(cluster)), runs)
    return pl.DataFrame(
        {
            "run_id": np.repeat(np.arange(runs), sum(sizes)).astype(str),
            "example_id": index.astype(str),
            "problem": None if repeated else clusters.astype(str),
            "token": clusters if repeated else index,
            "clean": corrupt + gaps,
            "corrupt": corrupt,
            "value": corrupt + EFFECT * gap + 0.7 * (gaps - gap) + 0.5 * noise(),
        }
    )


def stored(rows):
    """A database with `rows` as the tables of a patching run, and the real view."""
    db = duckdb.connect()
    db.register("rows", rows)
    db.execute(
        f"""CREATE TABLE examples AS
            SELECT run_id, example_id, NULL AS subset, problem::VARCHAR AS problem, [token] AS token_ids FROM rows;
        CREATE TABLE patching AS SELECT run_id, example_id, 'z' AS site, 0 AS layer, 0 AS head, NULL AS neuron,
            'all' AS position, NULL AS token_index, value FROM rows;
        CREATE TABLE patching_baselines AS SELECT run_id, example_id, NULL AS subset, 'all' AS position,
            NULL AS token_index, NULL AS layout, clean, corrupt, corrupt AS unpatched FROM rows;
        CREATE VIEW patching_summary AS {Patching.views[0].query}"""
    )
    return db


def summarised(rows):
    return stored(rows).sql("FROM patching_summary").pl()


def coverage(found):
    return ((found["effect_low"] <= EFFECT) & (found["effect_high"] >= EFFECT)).mean()


@pytest.mark.parametrize(
    ("sizes", "gap", "repeated"),
    [
        pytest.param([1] * 40, 3.0, False, id="strong gap"),
        pytest.param([1] * 40, 0.5, False, id="weak gap"),
        pytest.param([5] * 16, 3.0, False, id="related examples"),
        pytest.param([5] * 16, 0.8, False, id="related examples and a weak gap"),
        pytest.param([8] * 10, 3.0, True, id="repeated rows"),
        pytest.param([4] * 3, 8.0, False, id="three clusters"),
        pytest.param([1] * 10 + [2, 2, 3, 3, 4, 4, 6, 6, 8, 10], 3.0, False, id="clusters of unequal size"),
    ],
)
def test_intervals_cover_the_true_effect(sizes, gap, repeated):
    assert 0.93 <= coverage(summarised(simulated(2000, sizes, gap, repeated=repeated))) <= 0.97


def test_without_a_gap_the_interval_is_unbounded():
    found = summarised(simulated(2000, [2] * 15, 0.0))
    unbounded = (found["effect_low"] == -np.inf) & (found["effect_high"] == np.inf)
    assert 0.93 <= unbounded.mean() <= 0.97


def test_the_view_equals_a_jackknife_and_the_definition_of_fiellers_interval():
    sizes = [1, 1, 1, 2, 2, 5, 3]
    rows = simulated(1, sizes, 2.0)
    (found,) = summarised(rows).rows(named=True)
    value, change, gap = (
        x.to_numpy() for x in (rows["value"], *(rows[c] - rows["corrupt"] for c in ("value", "clean")))
    )
    cluster = np.repeat(np.arange(7), sizes)

    def error(x):
        return np.sqrt(6 / 7 * sum((x[cluster != c].mean() - x.mean()) ** 2 for c in range(7)))

    effect = change.mean() / gap.mean()
    expected = {"n": 15, "mean": value.mean(), "stderr": error(value), "gap": gap.mean(), "gap_stderr": error(gap)}
    expected |= {"effect": effect, "effect_stderr": error(change - effect * gap) / abs(gap.mean())}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    for end, t in (("effect_low", 2.4469), ("effect_high", -2.4469)):
        residual = change - found[end] * gap
        assert residual.mean() / error(residual) == pytest.approx(t, abs=1e-3)


def test_repeating_every_row_changes_only_n():
    once = simulated(1, [1] * 12, 2.0, repeated=True)
    many = pl.concat([once] * 25).with_columns(example_id=pl.int_range(300).cast(str))
    (first,), (second,) = summarised(once).rows(named=True), summarised(many).rows(named=True)
    assert first["stderr"] == pytest.approx(once["value"].std() / 12**0.5)
    assert second == pytest.approx(first | {"n": 300})


def test_one_prompt_under_two_problems_counts_once():
    once = simulated(1, [2] * 6, 2.0)
    again = once.with_columns(pl.col("example_id", "problem") + " again")
    assert summarised(pl.concat([once, again]))["stderr"][0] == pytest.approx(summarised(once)["stderr"][0])


def test_one_cluster_has_a_mean_but_no_error():
    (found,) = summarised(simulated(1, [6], 2.0)).rows(named=True)
    assert found["effect"] is not None
    assert [found[name] for name in ("stderr", "effect_stderr", "effect_low", "effect_high")] == [None] * 4


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 5, 6, 10, 30, 500])
def test_an_interval_holds_95_percent_of_students_distribution(freedom):
    query = summary("patching", "", Mean("mean", "value", stderr="stderr", interval=True))
    (found,) = stored(simulated(1, [1] * (freedom + 1), 1.0)).sql(query).pl().rows(named=True)
    t = (found["mean_high"] - found["mean"]) / found["stderr"]
    # With t = sqrt(freedom) * tan(angle), the angle's density is cos ** (freedom - 1).
    angles = np.linspace(0, np.pi / 2, 400_001)
    density = np.cos(angles) ** (freedom - 1)
    assert density[angles < np.arctan(t / freedom**0.5)].sum() / density.sum() == pytest.approx(0.95, abs=1e-4)


def test_each_column_leaves_out_its_own_nulls():
    db = stored(simulated(1, [1, 1, 2, 2], 1.0))
    db.execute(
        """CREATE TABLE found AS SELECT '0' AS run_id, * FROM (VALUES
            ('0', 1, 2), ('1', NULL, 4), ('2', 3, NULL), ('3', NULL, 6), ('4', NULL, 1), ('5', NULL, 2)
        ) t(example_id, x, y)"""
    )
    columns = Count("n"), Count("xs", "x"), Mean("x", "x", stderr="error"), Mean("y", "y"), Ratio("share", "x", "y")
    (found,) = db.sql(f"SELECT n, xs, x, error, y, share FROM ({summary('found', '', *columns)})").fetchall()
    assert found == pytest.approx((6, 2, 2, 1, 3, 0.5))


def test_a_filter_on_the_run_reaches_every_table():
    db = stored(simulated(3, [2, 2], 1.0))
    ((_, plan),) = db.sql("EXPLAIN (FORMAT json) FROM patching_summary WHERE run_id = '1'").fetchall()
    steps, scans = json.loads(plan), []
    for step in steps:
        steps += step["children"]
        scans += [step["extra_info"]] if "Table" in step["extra_info"] else []
    assert [scan["Table"] for scan in scans].count("memory.main.patching") == 1
    assert all("run_id = '1'" in str(scan["Filters"]) for scan in scans)


@pytest.mark.parametrize("gap", [0.0, 3.0])
def test_the_headline_ranks_effects_only_where_there_is_a_gap(gap):
    db = stored(simulated(1, [1] * 40, gap))
    (row,) = db.sql(Patching.headline.replace("$run", "'0'")).pl().rows(named=True)
    if gap:
        assert row["effect_low"] < row["effect"] < row["effect_high"]
        assert row["note"] is None
    else:
        assert (row["effect"], row["head"]) == (None, None)
        assert "no gap" in row["note"]
    assert row["gap"] == pytest.approx(gap, abs=0.5)


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_an_effect_that_must_be_one_has_no_error(lab, direction):
    run = lab.run("patching", task="ioi", task_options={"n": 12}, params={"site": "embed", "direction": direction})
    (found,) = run.frame("patching_summary").rows(named=True)
    assert (found["effect"], found["effect_stderr"]) == pytest.approx((1, 0), abs=1e-3)


@pytest.mark.parametrize("params", [{"ablate": "zero"}, {"reference": "ioi"}])
def test_patching_against_the_corrupt_prompt_refuses_the_options_of_a_knockout(lab, params):
    with pytest.raises(PatchlensError, match="needs against=knockout"):
        lab.run("patching", task="ioi", params=params)
