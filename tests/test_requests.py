"""What is given to the host is used or refused."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pydantic import PrivateAttr

import patchlens
from patchlens import Method, PatchlensError, Report, Row, Section, Study
from patchlens.testing import ROWS, save_tiny_model
from support import ROOT, close

CAPITALS = str(ROOT / "examples/capitals.csv")


@pytest.mark.parametrize(
    "method, arguments, message",
    [
        ("spectrum", {"model": "m", "task": "ioi"}, "uses no task"),
        ("spectrum", {"model": "m", "task_options": {"n": 2}}, "uses no task"),
        ("spectrum", {"model": "m", "params": {"correct_only": True}}, "correct_only would have no effect"),
        ("histogram", {"task": ROWS, "model": "m"}, "uses no model"),
        ("histogram", {"task": ROWS, "model_options": {"dtype": "float32"}}, "uses no model"),
        ("histogram", {"task": ROWS, "params": {"correct_only": True}}, "correct_only would have no effect"),
        ("histogram", {"task": ROWS, "params": {"skip_unequal": True}}, "skip_unequal would have no effect"),
        ("evaluate", {"task": ROWS, "model_options": {"dtype": "float32"}}, "needs a model"),
        ("histogram", {"task": CAPITALS, "task_options": {"path": CAPITALS}}, "file is given twice"),
        ("histogram", {"task": ROWS, "task_options": {"rows": ROWS}}, "rows are given twice"),
        (Row, {"task": ROWS}, "is not a method"),
    ],
)
def test_input_without_effect_is_refused(method, arguments, message):
    with pytest.raises(PatchlensError, match=message):
        patchlens.run(method, **arguments)


def test_training_and_studies_refuse_what_they_would_drop():
    with pytest.raises(PatchlensError, match="takes no `ray`"):
        patchlens.train("modular", "toy", ray="local")
    with pytest.raises(PatchlensError, match="-M sets options of --model"):
        patchlens.study("knapsack", model_options={"dtype": "float32"})
    assert not list(Path().iterdir())


def test_a_labs_default_model_may_go_unused(lab):
    assert lab.run("histogram", task=ROWS).info["model"] is None
    lab.study_name = "mine"
    assert lab.run("histogram", lab.model, ROWS).reused


def test_a_grid_gives_each_method_what_it_uses(tiny):
    def study(block, **lab):
        Path("grid.toml").write_text(f"[[run]]\n{block}")
        patchlens.study("grid.toml", **lab)

    for block, lab, message in (
        (f"method = 'spectrum'\nmodel = '{tiny}'\ntask = 'ioi'", {}, "uses no task.*Nothing was run"),
        (f"method = 'spectrum'\nmodel = '{tiny}'", {"model": tiny}, "--model would have no effect"),
        (f"method = 'spectrum'\nmodel = '{tiny}'", {"model_options": {"dtype": "float32"}}, "-M sets options"),
    ):
        with pytest.raises(PatchlensError, match=message):
            study(block, **lab)
    study("method = ['spectrum', 'evaluate']\ntask = 'ioi'\ntask_options = { n = [2, 3] }", model=tiny)
    assert patchlens.runs().select("method", "task").rows() == [("spectrum", None), *[("evaluate", "ioi")] * 2]
    assert Path("out/grid/report.html").read_text(encoding="utf-8").count("data:image/png") == 3


class Sum(Row):
    value: int


class Adding(Method):
    needs_model = needs_task = False
    tables = (Sum,)
    terms: list[int] = [1]
    times: int = 1
    _extra: int = PrivateAttr(0)

    def run(self, model, prompts):
        yield Sum(value=sum(self.terms) * self.times + self._extra)


def test_an_instance_runs_as_it_stands_or_is_refused():
    method = Adding(times=2)
    method.terms.append(4)
    assert patchlens.run(method).frame()["value"].item() == 10
    assert patchlens.run(method, params={"times": 3}).frame()["value"].item() == 15
    method._extra = 100
    with pytest.raises(PatchlensError, match="_extra set, which a run would not see"):
        patchlens.run(method)


def test_threads_share_a_lab(lab, tiny):
    models = [tiny, save_tiny_model("other", seed=3)] * 2
    sites = ["z", "z", "mlp_out", "attn_out"]

    def values(lab, model, site):
        return lab.run("patching", model, ROWS, params={"site": site}).frame()["value"]

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(values, [lab] * 4, models, sites))
    with patchlens.Lab("alone.duckdb") as alone:
        for found, model, site in zip(together, models, sites, strict=True):
            close(found, values(alone, model, site))


def test_sections_whose_titles_give_one_file_name_keep_their_own_figures():
    class Twins(Study):
        def run(self, lab):
            titles = ("一", "二", "Loss", "loss!")
            return Report("", "", [Section(title, "", "", "SELECT 1", lambda *_: None) for title in titles])

    patchlens.study(Twins, out="out")
    assert len(list(Path("out/figures").iterdir())) == 4
