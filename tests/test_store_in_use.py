"""Names and documented queries stay right beside other models' runs, repeats, merges and repeated studies."""

import re
from collections import defaultdict
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest

import patchlens
from pages import blocks, run_page, stand_ins
from patchlens import PatchlensError, Report, Study, option
from patchlens.testing import ROWS, save_tiny_model
from patchlens_store import StoreError
from support import ROOT, close

UNNAMED = "SELECT layer, head FROM patching_summary WHERE site = 'z' ORDER BY effect DESC LIMIT 3"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("other"), seed=5)


def effects(run, by=()):
    """Each head's effect, largest first, from the run's own rows and with no SQL."""
    rows = run.frame().join(run.frame("patching_baselines"), on="example_id")
    tags = run.frame("examples").select(
        "example_id", *(pl.col("tags").str.json_path_match(f"$.{t}").alias(t) for t in by)
    )
    effect = (pl.col("value") - pl.col("corrupt")).mean() / (pl.col("clean") - pl.col("corrupt")).mean()
    means = rows.join(tags, on="example_id").group_by(*by, "layer", "head").agg(effect=effect)
    return means.sort("effect", descending=True)


def top_heads(*runs):
    means = pl.concat(map(effects, runs)).group_by("layer", "head").mean().sort("effect", descending=True)
    return means.select("layer", "head").head(3).rows()


def ablated(lab, query, model=None):
    run = lab.run("ablation", model, ROWS, params={"heads": query})
    return sorted((layer, head) for layer, head, *_ in run.params["heads"])


def named(name):
    return patchlens.sql(f"SELECT {name}").item()


def test_last_is_the_run_last_asked_for(lab):
    first, second = (lab.run("generate", task=ROWS[:2], params={"max_tokens": n}) for n in (1, 2))
    assert lab.run("generate", task=ROWS[:2], params={"max_tokens": 1}).reused
    assert patchlens.show("last").run_id == named("run('last')") == first.run_id
    lens = lab.run("logit-lens", task="generated", task_options={"run": "last"})
    assert lens.frame("examples").height == 2  # One token for each of two prompts.
    assert named("last_run('generate')") == first.run_id
    lab.run("generate", task=ROWS[:2], params={"max_tokens": 1})
    patchlens.delete("last")
    assert patchlens.runs()["run_id"].to_list() == [second.run_id, lens.run_id]


def test_a_run_from_a_fast_clock_does_not_stay_last(lab):
    lab.run("evaluate", task=ROWS)
    with duckdb.connect("store.duckdb") as db:
        db.execute("UPDATE runs SET asked_at = asked_at + INTERVAL 1 DAY")
    assert lab.run("evaluate", task=ROWS[:2]).run_id == patchlens.show("last").run_id


def test_a_merge_leaves_last_where_it_is(lab, tiny):
    ours = lab.run("evaluate", task=ROWS)
    patchlens.run("histogram", task=ROWS, store="elsewhere.duckdb")
    newest = patchlens.run("histogram", task=ROWS[:2], store="elsewhere.duckdb")
    theirs = patchlens.run("evaluate", tiny, ROWS[:2], store="elsewhere.duckdb")
    patchlens.merge("elsewhere.duckdb")
    assert patchlens.show("last").run_id == named("run('last')") == named("last_run('evaluate')") == ours.run_id
    assert named("last_run('histogram')") == newest.run_id  # None was asked for here.
    assert lab.run("evaluate", task=ROWS[:2]).run_id == named("last_run('evaluate')") == theirs.run_id


def test_a_models_folder_is_the_same_however_it_is_spelt(lab):
    save_tiny_model("m")
    assert [lab.run("evaluate", name, ROWS).reused for name in ("m", "./m/", "m/")] == [False, True, True]


def test_names_in_sql_and_labels_after_force(lab):
    first = lab.run("evaluate", task=ROWS)
    patchlens.label("last", "mine")
    forced = lab.run("evaluate", task=ROWS, force=True)
    assert named("run('mine')") == named(f"run('{first.run_id[:8]}')") == first.run_id
    patchlens.label("last", "mine")
    assert patchlens.runs()["label"].to_list() == [None, "mine"]
    with duckdb.connect("store.duckdb", read_only=True) as db:
        assert db.sql("SELECT run('mine')").fetchall() == [(forced.run_id,)]
    for name in ("run('mien')", "run('')", "last_run('flow')"):
        with pytest.raises(StoreError, match="No single run|no finished run of flow"):
            patchlens.sql(f"FROM runs WHERE run_id = {name}")
    with pytest.raises(StoreError, match="already names"):
        patchlens.label(forced.run_id, first.run_id)


def test_an_options_query_reads_one_of_several_repeats(lab, tiny):
    run = lab.run("patching", task=ROWS)
    lab.run("patching", task=ROWS, force=True)
    lab.run("patching", task=ROWS, params={"site": "mlp_out"})
    patchlens.run("patching", tiny, ROWS, store="elsewhere.duckdb")
    patchlens.merge("elsewhere.duckdb")
    assert ablated(lab, UNNAMED) == sorted(top_heads(run))
    assert lab.option_rows("SELECT count(*) AS n FROM patching WHERE site = 'z'") == [{"n": 144}]
    assert len(lab.option_rows("PIVOT (FROM patching WHERE site = 'z') ON head USING avg(value) GROUP BY layer")) == 3


def test_an_options_query_never_takes_another_models_heads_unasked(lab, other):
    theirs = lab.run("patching", other, ROWS)
    with pytest.raises(PatchlensError, match=f"reads a run of {other}.*{theirs.run_id}"):
        ablated(lab, UNNAMED)
    ours = lab.run("patching", task=ROWS)
    assert sorted(top_heads(ours)) != sorted(top_heads(theirs))
    lab.run("attribution", task=ROWS, params={"site": "z"})
    mixing = (
        UNNAMED,
        "SELECT layer, head FROM patching GROUP BY ALL ORDER BY avg(value) LIMIT 3",
        "SELECT layer, head FROM patching_printed_scores ORDER BY score LIMIT 1",
        "SELECT layer, head FROM patching GROUP BY ALL HAVING count(DISTINCT run_id) = 2",
        "SELECT layer, head FROM (FROM attribution_summary WHERE run_id = run('last')) "
        "JOIN patching_summary USING (layer, head) ORDER BY effect * estimate LIMIT 3",
    )
    for query in mixing:
        with pytest.raises(PatchlensError, match=f"several runs of patching, such as {ours.run_id}.*{theirs.run_id}"):
            ablated(lab, query)

    patchlens.label(theirs.run_id, "their's")
    for condition, runs in (
        ("run_id = last_run('patching')", [ours]),
        (f"run_id = '{theirs.run_id}'", [theirs]),
        ("run_id = run('their''s')", [theirs]),
        ("label = 'their''s'", [theirs]),
        (f"model = '{other}'", [theirs]),
        (f"run_id IN ('{ours.run_id}', '{theirs.run_id}')", [ours, theirs]),
    ):
        query = f"""SELECT layer, head FROM patching_summary JOIN runs USING (run_id) WHERE {condition}
            GROUP BY ALL ORDER BY avg(effect) DESC LIMIT 3"""
        assert ablated(lab, query) == sorted(top_heads(*runs))


def test_naming_one_run_does_not_let_a_query_read_others(lab, other):
    ours, theirs = lab.run("patching", task=ROWS), lab.run("patching", other, ROWS)
    patchlens.label(ours.run_id, "a")
    start, top = "SELECT layer, head FROM patching_summary WHERE", "ORDER BY effect DESC LIMIT 3"
    for query in (
        f"{start} run_id = run('a') AND layer = 2 OR layer = 1",
        f"{start} run_id = last_run('patching') AND layer = 2 OR layer = 1",
        f"{start} run_id <> run('a') {top}",
        f"{start} run_id = run('a') OR true GROUP BY ALL ORDER BY avg(effect)",
        "SELECT layer, head FROM (FROM patching_summary ORDER BY effect DESC LIMIT 12) WHERE run_id = run('a')",
        "SELECT count(*) FROM patching JOIN examples USING (example_id) WHERE patching.run_id = run('a')",
    ):
        with pytest.raises(PatchlensError, match="depend on other runs than"):
            ablated(lab, query)
    for latest in ("run('last')", "RUN ( 'last' )", "last_run('patching')"):
        with pytest.raises(PatchlensError, match=f"reads a run of {other}.*{theirs.run_id}"):
            ablated(lab, f"{start} run_id = {latest} {top}")
    assert ablated(lab, f"{start} run_id = run('last') {top}", other) == sorted(top_heads(theirs))
    assert ablated(lab, f"{start} run_id = run('a') {top}", other) == sorted(top_heads(ours))
    draws = [lab.option_rows(f"{start} run_id = run('a') ORDER BY random()") for _ in range(2)]
    assert len(draws[0]) == len(draws[1]) == 12 and draws[0] != draws[1]


def test_ties_in_a_named_run_are_no_sign_of_mixing_in_a_large_store(lab):
    run = lab.run("patching", task=ROWS)
    with duckdb.connect("store.duckdb") as db:
        db.execute("UPDATE patching SET value = 0")
        db.execute(
            "INSERT INTO patching SELECT patching.* REPLACE (layer + 3 * i AS layer) FROM patching, range(1, 60) t(i)"
        )
        for table in ("runs", "patching", "patching_baselines", "examples"):
            db.execute(f"INSERT INTO {table} SELECT r.* REPLACE ('copy' || i AS run_id) FROM {table} r, range(30) t(i)")
    query = f"SELECT layer, head FROM patching_summary WHERE run_id = run('{run.run_id}') ORDER BY effect"
    assert [len(lab.option_rows(query + end)) for end in ("", " LIMIT 500;")] == [720, 500]


class Deciding(Study):
    name = "cot"
    n: int = option(12, "Examples.")

    def run(self, lab):
        lab.run("patching", task=ROWS[: self.n], step="decision")
        return Report("A study", "", [])


def test_a_repeated_study_replaces_its_steps_and_keeps_its_history(tiny, other):
    (query,) = re.findall(r'patchlens sql "(.*?)"', (ROOT / "README.md").read_text(), re.DOTALL)
    by_step = "SELECT effect FROM patching_summary JOIN study_runs USING (run_id) WHERE step = 'decision'"
    for model, n in ((tiny, 12), (other, 12), (tiny, 6), (tiny, 12)):
        patchlens.study(Deciding, model=model, params={"n": n})
        right = effects(patchlens.run("patching", model, ROWS[:n], store="alone.duckdb"))["effect"]
        close(patchlens.sql(query)["effect"], right[:10])
        close(patchlens.sql(by_step)["effect"].sort(descending=True), right)
    patchlens.study(Deciding, model=tiny, store="alone.duckdb")
    for _ in range(2):
        patchlens.merge("alone.duckdb")
    close(patchlens.sql(query)["effect"], right[:10])
    assert patchlens.sql("SELECT count(DISTINCT invocation), count(*) FROM study_history").row(0) == (5, 5)


def test_the_cookbook_in_a_crowded_store(tmp_path_factory):
    models = stand_ins(tmp_path_factory)
    changes = models | {
        '"n": 16': '"n": 6',
        ">= 16": ">= 6",
        "confirm=10": "confirm=6",
        '"flow"': '"flow", max_nodes=9',
    }
    changes['"checkpoint_every": 10}'] = '"checkpoint_every": 10}, task_options={"rows": 200}'
    run_page("docs/sql.md", changes)
    first, second = models.values()
    for store in ("store.duckdb", "elsewhere.duckdb"):
        with patchlens.Lab(store) as lab:
            for method in ("patching", "attribution", "logit-lens"):
                for model, n in ((first, 6), (second, 3)):
                    lab.run(method, model, "ioi", task_options={"n": n}, force=True)
            lab.run("flow", second, "ioi", task_options={"n": 2}, params={"max_nodes": 9})
            lab.run("spectrum", "toy", model_options={"epoch": 10}, force=True)
            lab.train("knapsack", "toy", params={"epochs": 30, "checkpoint_every": 10}, task_options={"rows": 200})
    patchlens.merge("elsewhere.duckdb")
    queries = [code.replace(">= 16", ">= 6") for language, _, code in blocks("docs/sql.md") if language == "sql"]
    top, heatmap, by_tag, prompts, agreement, misleading, depth, paths, training, costs = map(patchlens.sql, queries)

    heads = patchlens.show("heads")
    right = effects(heads)
    close(top["effect"], sorted(right["effect"], key=abs, reverse=True)[:5])
    close(heatmap.drop("layer").to_numpy().ravel(), right.sort("layer", "head")["effect"].round(2), share=0.01)
    close(by_tag["effect"], sorted(effects(heads, ["order"])["effect"], key=abs, reverse=True)[:6])
    rows = heads.frame().filter(layer=2, head=1).join(heads.frame("patching_baselines"), on="example_id")
    close(prompts["change"], sorted(rows["value"] - rows["corrupt"], key=abs, reverse=True)[:3])

    estimates = patchlens.show("estimates").frame("attribution_summary")
    both = right.join(estimates, on=["layer", "head"])
    assert agreement.row(0) == (pytest.approx(np.corrcoef(both["effect"], both["estimate"])[0, 1]), 12)
    errors = (estimates["estimate"] - estimates["exact"]).abs().drop_nulls().sort(descending=True)
    close((misleading["estimate"] - misleading["exact"]).abs(), errors[:5])

    for label, model in (("lens", first), ("other lens", second)):  # Each of three layers is a third.
        lens = patchlens.show(label).frame("logit_lens")
        close(depth[model], lens.group_by("layer").agg(pl.col("answer_prob").mean()).sort("layer")["answer_prob"])

    nodes = {(n["example_id"], n["node_id"]): n for n in patchlens.show("trees").frame("flow_nodes").to_dicts()}
    examples_of = defaultdict(set)
    for (example, _), node in nodes.items():
        steps = []
        while node:
            steps.append(f"{node['layer']}.{node['head']}")
            node = nodes.get((example, node["parent_id"]))
        examples_of[" -> ".join(steps)].add(example)
    counts = sorted(((path, len(examples)) for path, examples in examples_of.items()), key=lambda p: (-p[1], p[0]))
    assert counts and paths.rows() == counts[:10]

    curve = patchlens.show("training").frame("training")
    for row, epoch in zip(training.rows(), (0, 10, 20), strict=True):
        rank = patchlens.show(f"epoch {epoch}").frame("spectrum_summary").filter(matrix="model")["effective_rank"]
        assert row == pytest.approx((epoch, rank.item(), curve.filter(epoch=epoch)["test_accuracy"].item()))

    assert costs.height == 5 + 2 * 3
    for run_id, seconds in costs.select("run_id", "seconds").rows():
        assert seconds == pytest.approx(patchlens.show(run_id).frame("chunks")["seconds"].sum())


def test_the_queries_of_the_usage_page_and_the_tutorial_in_a_crowded_store(lab, other):
    (option,) = re.findall(r'"heads=(.*?)"', (ROOT / "docs/usage.md").read_text())
    (query,) = re.findall(r'patchlens sql "(.*?)"', (ROOT / "docs/tutorial.md").read_text())
    plugins = [Path(ROOT / "examples/head_swap.py")]
    for model, force in ((lab.model, False), (other, False), (lab.model, True), (other, False)):
        patching = lab.run("patching", model, ROWS, force=force)
        assert ablated(lab, option, model) == sorted(top_heads(patching))
        swaps = patchlens.run("swap-heads", model, ROWS, force=force, plugins=plugins).frame()
        means = swaps.group_by("layer", "head").agg(pl.col("value").mean())["value"]
        close(patchlens.sql(query)["mean"], means.sort()[:3])
