from pathlib import Path

import pytest

import patchlens
from patchlens import PatchlensError
from patchlens.host.report import report_of_runs, write_report
from patchlens_models.hub import HuggingFace
from patchlens_plugins.studies import cot_queries
from support import ROOT

COT = {"n": 2, "induction_n": 1, "pairs": 18, "probe_epochs": 1, "shots": 1}


def test_cot_study(tiny):
    page = patchlens.study("cot", model=tiny, params=COT | {"correct_only": False}).read_text()
    for title in [*(f"Figure {n}." for n in (2, 3, 4, 5, 6, 7, 9, 13, 14)), "Figures 10 to 12.", "Table 1."]:
        assert f">{title}" in page
    assert page.count('class="verdict') == 5 and "too few examples" in page
    assert page.count("<img") == len(list(Path("out/cot/figures").iterdir())) >= 7
    steps = patchlens.sql("SELECT step, task_options->>'start' FROM study_runs JOIN runs USING (run_id)").rows()
    assert ("pruning", "1") in steps and ("decision", "0") in steps


def test_cot_study_of_a_model_that_gets_nothing_right(tiny, capsys):
    page = patchlens.study("cot", model=tiny, params=COT).read_text()
    assert page.count('class="verdict too few examples"') == 5
    assert "-P correct_only=false" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("right", "steps"),
    [
        ("number = 0 AND subset = '1'", {"decision", "attention", "lens", "flow"}),
        ("subset = '1'", {"decision", "attention", "pruning", "lens", "flow"}),
    ],
)
def test_cot_study_leaves_out_the_steps_that_have_no_examples(tiny, monkeypatch, right, steps):
    # No example counts beyond those that `right` names. A random model gets none right, so the runs must keep all.
    usable = cot_queries.usable
    monkeypatch.setattr(cot_queries, "usable", lambda condition, _: usable(f"{condition} AND {right}", False))
    page = patchlens.study("cot", model=tiny, params=COT | {"correct_only": False, "knockout_at": "all"}).read_text()
    done = set(patchlens.sql("SELECT step FROM study_runs")["step"])
    assert done - {"accuracy", "accuracy-false", "probes", "overlap"} == steps
    assert page.count('class="verdict') == page.count("Rule: ") == 5


def test_knapsack_study():
    params = {"epochs": 20, "other_epochs": 2, "modular_epochs": 2, "rows": 64}
    page = patchlens.study("knapsack", params=params).read_text()
    assert page.count('class="verdict') == 9 and page.count("<img") == 9
    # No probe can read an input that lies ahead of its token.
    assert patchlens.sql("SELECT max(score) FROM probes WHERE label = 'capacity' AND token_index < 8").item() < 0.01


def test_ioi_study(tiny):
    page = patchlens.study("ioi", model=tiny, params={"n": 4, "threshold": 0.001}).read_text()
    assert page.count("<img") >= 5 and "The circuit" in page
    assert patchlens.sql("SELECT DISTINCT count(*) AS n FROM examples GROUP BY run_id")["n"].to_list() == [4]


def test_a_study_file_loads_each_model_once_and_is_validated_first(tiny, monkeypatch):
    loads, load = [], HuggingFace.load
    monkeypatch.setattr(HuggingFace, "load", lambda *args: loads.append(1) or load(*args))
    block = (
        f'[[run]]\nmodel = "{tiny}"\ntask = "{ROOT}/examples/capitals.csv"\nmodel_options.dtype = ["float32", '
        '"bfloat16"]\n'
    )
    text = (
        f'{block}method = "patching"\nparams = {{ site = ["z", "mlp_out"], positions = "last" }}\n{block}method = '
        '"evaluate"\n'
    )
    for mistake, message in (
        ("params.metrik = 1", "Did you mean 'metric'.*Nothing was run"),
        ("param.x = 1", "Did you mean 'params'"),
        ("[", "Could not read"),
    ):
        Path("grid.toml").write_text(text + mistake)
        with pytest.raises(PatchlensError, match=message):
            patchlens.study("grid.toml")
    assert not loads
    Path("grid.toml").write_text(text)
    assert patchlens.study("grid.toml").read_text().count("<img") == 6
    assert (len(loads), patchlens.sql("FROM study_runs WHERE study = 'grid'").height) == (2, 6)


def test_users_text_stays_text_in_pages_and_labels(lab):
    hostile = "<script>$\\nope{$</script>"
    run = lab.run("evaluate", task=[{"prompt": "a", "answer": "b", "subset": hostile}])
    page = write_report(report_of_runs(hostile, [run]), lab.store, Path("out")).read_text()
    assert "<script>" not in page + run._repr_html_() and "&lt;script&gt;" in page
    assert run.plot()._repr_png_().startswith(b"\x89PNG")
