"""A run's identity: when the store answers, and when it must not."""

import shutil
import time
from pathlib import Path

import pytest

import patchlens
from patchlens import Example, Method, Metric, PatchlensError, Row, Saved
from patchlens.host.running import chunks
from patchlens.host.running.recorder import Recorder
from patchlens.testing import ROWS, save_tiny_model
from support import ROOT, family_model

PLUGIN = """
from patchlens import Method, Metric, Row
import {helper}

class Number(Row):
    value: float

def level(output):
    return output.residual.sum(-1) * 0 + {level}

LEVEL = Metric("level", level)

class Constant(Method):
    tables = (Number,)
    def run(self, model, prompts):
        yield Number(value={value} + {helper}.OFFSET + float(model.score(prompts, "level")[0]))
    @staticmethod
    def plot(run, figure):
        figure.text(0, 0, "{caption}")
"""


def test_a_stored_run_returns_without_loading_weights(tiny, monkeypatch):
    first = patchlens.run("patching", tiny, ROWS)
    forced = patchlens.run("patching", tiny, ROWS, force=True)
    monkeypatch.setattr("patchlens_models.hub.HuggingFace.load", None)
    again = patchlens.run("patching", tiny, ROWS, params={"site": "z"})
    assert (first.reused, forced.reused, again.reused) == (False, False, True)
    assert first.run_id != forced.run_id == again.run_id
    assert first.frame().height == 144
    assert again.info["versions"]["torch"] and again.info["model_revision"] and again.info["finished_at"]


def test_edited_code_is_never_answered_from_the_store(tiny):
    helper = f"helper_{abs(hash(Path.cwd()))}"

    def run(**changes):
        Path("plugin.py").write_text(
            PLUGIN.format(**{"helper": helper, "value": 1, "level": 0, "caption": "a"} | changes)
        )
        done = patchlens.run("constant", tiny, ROWS, plugins=["plugin.py"])
        return done.reused, done.frame()["value"].item()

    Path(f"{helper}.py").write_text("OFFSET = 0")
    assert [run(), run(), run(caption="b"), run(value=2), run(level=5)] == [
        (False, 1),
        (True, 1),
        (True, 1),
        (False, 2),
        (False, 6),
    ]
    Path(f"{helper}.py").write_text("OFFSET = 100")
    assert [run(), run()] == [(False, 101), (True, 101)]


def test_edited_data_weights_and_options_are_never_answered_from_the_store():
    shutil.copy(ROOT / "examples/capitals.csv", "data.csv")
    save_tiny_model("model")

    def reused(**more):
        return patchlens.run("evaluate", "model", "data.csv", **more).reused

    assert [reused(), reused()] == [False, True]
    Path("data.csv").write_text(Path("data.csv").read_text().replace("Paris", "Lyon"))
    assert [reused(), reused()] == [False, True]
    save_tiny_model("model", seed=1)
    assert [reused(), reused(model_options={"dtype": "bfloat16"}), reused(params={"metric": "prob"})] == [False] * 3


def test_a_query_counts_by_its_result(lab):
    options = [f"SELECT 1 AS layer, {head} AS head" for head in ("2", "1 + 1", "3")]
    assert [lab.run("ablation", task=ROWS, params={"heads": heads}).reused for heads in options] == [False, True, False]


class Count(Row):
    value: int


def test_what_cannot_be_fingerprinted_is_always_computed(lab):
    class Local(Method):
        tables = (Count,)

        def run(self, model, prompts):
            yield Count(value=len(prompts))

    live, task = family_model("gpt2"), [Example("a", [3, 4], 5)]
    runs = [run for _ in range(2) for run in (lab.run(Local, task=ROWS), lab.run("evaluate", live, task))]
    assert [(run.reused, run.info["fingerprint"]) for run in runs] == [(False, None)] * 4


def test_a_loaded_model_is_recorded_by_name_but_never_answered_from_the_store(lab, tiny):
    from transformers import AutoModelForCausalLM

    named = lab.run("evaluate", task=ROWS, model_options={"replay": False}).info
    loaded = patchlens.load(tiny, replay=False)
    for run in (lab.run("evaluate", loaded, ROWS), lab.run("evaluate", loaded, ROWS)):
        assert (run.reused, run.info["fingerprint"]) == (False, None)
        assert all(run.info[column] == named[column] for column in ("model", "model_revision", "model_options"))
    raw = lab.run("evaluate", AutoModelForCausalLM.from_pretrained(tiny), ROWS).info
    assert (raw["model"], raw["fingerprint"]) == (tiny, None)


def test_a_run_leaves_a_loaded_model_its_seed_and_uses_its_metrics(lab, tiny):
    loaded = patchlens.load(tiny)
    loaded.seed, loaded.metrics = 7, {"three": Metric("three", lambda output: output.residual[..., 0] * 0 + 3)}
    run = lab.run("patching", loaded, ROWS[:2], params={"metric": "three", "seed": 1, "layers": "0"})
    assert run.frame()["value"].unique().to_list() == [3]
    assert (loaded.seed, list(loaded.metrics)) == (7, ["three"])


def test_a_run_is_identified_without_its_device(tiny):
    first = patchlens.run("evaluate", tiny, ROWS, device="cpu")
    assert patchlens.run("evaluate", tiny, ROWS, device="cuda:99").run_id == first.run_id
    for device, force in (("cuda:99", True), ("gpu", False)):
        with pytest.raises(PatchlensError, match=f"The device '{device}' cannot be used"):
            patchlens.run("evaluate", tiny, ROWS, device=device, force=force)


class Counting(Method):
    needs_model = False
    tables = (Count,)

    def run(self, model, prompts):
        yield Count.columns(value=[int(prompt.id) for prompt in prompts])

    def finish(self, context):
        yield Saved("total", context.sql('SELECT sum(value) FROM "count" WHERE run_id = $run').to_torch())


@pytest.mark.parametrize("error, status", [(KeyboardInterrupt(), "interrupted"), (ValueError("no"), "failed")])
def test_a_run_resumes_with_no_row_missing_or_doubled(error, status, monkeypatch):
    task = [Example(str(i), [i]) for i in range(100)]
    seen, trouble, compute = [], [error], chunks.compute

    def fragile(method, model, prompts):
        seen.append(prompts[0].id)
        if trouble and prompts[0].id == "64":
            raise trouble.pop()
        return compute(method, model, prompts)

    monkeypatch.setattr(chunks, "compute", fragile)
    with pytest.raises(type(error)):
        patchlens.run(Counting, task=task)
    assert patchlens.runs().select("status", "chunks").rows() == [(status, "2/4")]
    seen.clear()
    run = patchlens.run(Counting, task=task)
    assert seen == ["64", "96"]
    assert (sorted(run.frame()["value"]), run.tensor("total").item()) == (list(range(100)), 4950)
    assert (patchlens.runs().height, run.status, run.info["error"]) == (1, "done", None)


def test_ctrl_c_during_the_last_write_leaves_a_finished_run(monkeypatch):
    finish = Recorder.finish

    def interrupted(*arguments):
        finish(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Recorder, "finish", interrupted)
    with pytest.raises(KeyboardInterrupt):
        patchlens.run(Counting, task=[Example("7", [7])])
    run = patchlens.run(Counting, task=[Example("7", [7])])
    assert (run.reused, run.tensor("total").item()) == (True, 7)


def test_a_slow_chunk_finds_the_run_and_earlier_chunks_in_the_store():
    class Watching(Method):
        needs_model = False
        tables = (Count,)

        def run(self, model, prompts):
            if prompts[0].id == "32":
                deadline = time.monotonic() + 30
                while patchlens.runs().select("status", "chunks").rows() != [("running", "1/2")]:
                    assert time.monotonic() < deadline
            yield Count(value=len(prompts))

    assert patchlens.run(Watching, task=[Example(str(i), [i]) for i in range(40)]).frame()["value"].to_list() == [32, 8]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"method": "paching"}, "Unknown method 'paching'. Did you mean 'patching'"),
        ({"task": "prontoq"}, "Did you mean 'prontoqa'"),
        ({"params": {"position": "last"}}, "Unknown patching option 'position'. Did you mean 'positions'"),
        ({"params": {"site": "resid-pre"}}, "Did you mean 'resid_pre'"),
        ({"params": {"metric": "logitdiff"}}, "Did you mean 'logit_diff'"),
        ({"params": {"positions": "subjet"}}, "Did you mean 'subject'"),
        ({"params": {"layers": "3"}}, "no layer 3"),
        ({"params": {"direction": "up"}}, "direction: Input should be 'denoise' or 'noise'"),
        ({"model_options": {"dtyp": "x"}}, "Did you mean 'dtype'"),
        ({"method": "ablation", "params": {"heads": "1.4"}}, "has no 1.4"),
        ({"method": "ablation", "params": {"heads": 1.1}}, "write heads as text"),
        ({"method": "flow", "params": {"max_nodes": 10**6}}, "less than or equal to 5000"),
        ({"task": [{"prompt": "a", "answer": "b"}]}, "Example '0' has no corrupt_prompt"),
        ({"task": [{"prompt": "a", "answer": "b", "corrupt_prompt": "c"}]}, "Example '0' has no wrong_answer"),
        ({"task": None}, "needs a task"),
    ],
)
def test_mistakes_are_named(lab, arguments, message):
    with pytest.raises(PatchlensError, match=message):
        lab.run(**{"method": "patching", "task": ROWS} | arguments)


def test_a_sweep_past_the_limit_is_refused(lab, monkeypatch):
    monkeypatch.setattr("patchlens.engine.model.MAX_CELLS", 100)
    with pytest.raises(PatchlensError, match="the limit is 100. Choose fewer layers"):
        lab.run("patching", task=ROWS, params={"positions": "each"})


class Total(Method):
    needs_model = needs_task = False
    tables = (Count,)
    rows: patchlens.Records

    def run(self, model, prompts):
        yield Count(value=sum(row["x"] for row in self.rows))


def test_any_query_can_be_an_option():
    assert patchlens.run(Total, params={"rows": "SELECT unnest([1, 2, 3]) AS x"}).frame()["value"].item() == 6


def test_means_can_come_from_another_task(lab):
    """The mean of one other prompt is that prompt's activation, so it must follow the file."""
    for prompt in (ROWS[0]["corrupt_prompt"], ROWS[2]["prompt"]):
        Path("other.csv").write_text(f"prompt\n{prompt}\n")
        task = [ROWS[0] | {"corrupt_prompt": prompt}]
        choices = {"reference": "file:path=other.csv,n=1"}, {"ablate": "corrupt"}
        runs = [lab.run("ablation", task=task, params={"positions": "last"} | params) for params in choices]
        mean, corrupt = (run.frame("ablation_summary").sort("layer", "head")["change"] for run in runs)
        assert mean.abs().max() > 1e-2
        assert mean.to_list() == pytest.approx(corrupt.to_list(), abs=1e-4)
