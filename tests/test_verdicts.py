"""A verdict judges the claim beside it, from an interval by problem."""

import duckdb
import polars as pl
import pytest

from patchlens_plugins.studies import cot_findings, ioi_findings
from patchlens_plugins.studies.statistics import share, wilson


class Stored:
    """A run of problems with ten examples each, and tables that are made from `examples` by the given queries."""

    def __init__(self, problems=100, **tables):
        self.info = {"n_layers": 10, "n_heads": 10, "task_options": {"n": 10 * problems}}
        self.params = {"regions": ["few_shot", "question", "generated"]}
        self.db = duckdb.connect()
        self.db.execute(
            f"""CREATE TABLE examples AS SELECT 'r' AS run_id, i::VARCHAR AS example_id, i, '0' AS subset, i // 10 AS p,
            p::VARCHAR AS problem, [i] AS token_ids,
            '{{"kind": "copy"}}'::JSON AS tags FROM range({10 * problems}) t(i)"""
        )
        for name, query in tables.items():
            self.db.execute(f"CREATE TABLE {name} AS SELECT run_id, {query}")

    def sql(self, query) -> pl.DataFrame:
        return self.db.sql(query.replace("$run", "'r'")).pl()


def test_wilson_interval():
    assert wilson(81, 263)[1:] == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_ten_alike_subtasks_of_a_problem_count_as_one_draw():
    query = "SELECT run_id, example_id, ({})::INT AS value FROM examples"
    assert share(Stored(21), query.format("p < 7")) == pytest.approx(wilson(20 / 3, 20, 2.086), abs=1e-4)
    assert share(Stored(21), query.format("true")) == pytest.approx(wilson(21, 21, 2.086), abs=1e-4)
    assert share(Stored(1), query.format("true")) is None


@pytest.mark.parametrize(
    ("needed", "kept", "verdict"), [(90, 100, "differs"), (40, 100, "agrees"), (40, 90, "mixed"), (40, 82, "differs")]
)
def test_shared_heads(needed, kept, verdict):
    rows = f"example_id, 'induction' AS set_name, {100 - needed} AS size, (p < {kept})::INT AS value, 1 AS baseline"
    finding = cot_findings._shared_heads(Stored(ablation=f"{rows} FROM examples"))
    assert finding.verdict == verdict
    assert f"needs {needed}% of the heads" in finding.measured


@pytest.mark.parametrize(("shots", "verdict"), [(20, "agrees"), (7, "mixed"), (0, "differs")])
def test_sources(shots, verdict):
    regions = f"(VALUES ('few_shot', {shots}), ('question', 66), ('generated', 26), (NULL, 100)) t(region, percent)"
    run = Stored(flow_nodes=f"example_id, region, p < percent AS reads_answer FROM examples, {regions}")
    finding = cot_findings._sources(run)
    assert finding.verdict == verdict
    assert f"few_shot: {shots}% " in finding.measured


@pytest.mark.parametrize(("problems", "verdict"), [(10, "mixed"), (100, "agrees")])
def test_writers_in_seven_problems_of_ten(problems, verdict):
    run = Stored(problems, flow_trees="example_id, if(p % 10 < 7, 3, 0) AS writers FROM examples")
    assert cot_findings._writers(run).verdict == verdict


@pytest.mark.parametrize(("first_abiding", "verdict"), [(5, "agrees"), (2, "differs")])
def test_rift(first_abiding, verdict):
    run = Stored(
        answer_writers="example_id, 8 AS layer FROM examples",
        context_abidance=f"""example_id, layer, (layer >= {first_abiding})::INT AS abiding
        FROM examples, range(10) t(layer)""",
    )
    assert cot_findings._rift(run).verdict == verdict


@pytest.mark.parametrize(
    ("mlp", "linear", "verdict"),
    [
        ("0.9 - 0.1 * abs(layer - 4)", "0.4", "agrees"),
        ("0.9 - 0.1 * abs(layer - 4)", "0.4 + 0.05 * layer", "differs"),
        ("if(layer = 4, 0.9, 0.5)", "0.4", "differs"),
        ("least(0.9, 0.3 + 0.1 * layer + 0.2 * (layer > 0)::INT) - 0.2 * (layer < 8)::INT", "0.4", "differs"),
        ("0.9 - 0.05 * abs(layer - 4)", "0.4", "mixed"),
    ],
)
def test_mixing(mlp, linear, verdict):
    run = Stored(
        probe_samples="example_id, 'test' AS split FROM examples",
        probes=f"""'0' AS subset, probe, layer, if(probe = 'mlp', {mlp}, {linear})::DOUBLE AS score,
            0.005::DOUBLE AS stderr, 10000 AS n_test
            FROM (SELECT 'r' AS run_id), range(10) t(layer), unnest(['mlp', 'linear']) u(probe)""",
    )
    assert cot_findings._mixing(run).verdict == verdict


def paths(changes, noise):
    """Each sender changes a logit difference of 3 by its share, give or take `noise`."""
    senders = ", ".join(f"({name.replace('.', ', ')}, {change})" for name, change in changes.items())
    return Stored(
        path_patching=f"""example_id, layer, head, 3.0 AS clean, 3 * (1 + change + {noise} * (p % 2 * 2 - 1)) AS value
        FROM examples, (VALUES {senders}) t(layer, head, change)"""
    )


@pytest.mark.parametrize(
    ("top", "noise", "verdict"), [(-0.7, 0.1, "agrees"), (-0.7, 1, "mixed"), (-0.3, 0.1, "differs")]
)
def test_direct_effects(top, noise, verdict):
    changes = {"9.9": top, "9.6": -0.27, "10.0": -0.21, "10.7": 0.42, "11.10": 0.24}
    assert ioi_findings._direct_effects(paths(changes, noise)).verdict == verdict


@pytest.mark.parametrize(("rival", "verdict"), [(-0.01, "agrees"), (-0.09, "mixed"), (-0.2, "differs")])
def test_steering_heads(rival, verdict):
    changes = {"7.3": -0.1, "7.9": -0.2, "8.6": -0.3, "8.10": -0.3, "5.5": rival}
    assert ioi_findings._steering(paths(changes, 0.1)).verdict == verdict
