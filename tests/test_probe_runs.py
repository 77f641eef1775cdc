"""A probing run keeps its probes, resumes, and reads each layer once."""

import pickle
import random
import signal
import subprocess
import sys

import pytest
import torch
from polars.testing import assert_frame_equal

import by_hand
import patchlens
from patchlens import Example, Method, Model, Saved, SavedTensor
from patchlens.engine import budget
from patchlens_plugins.learned import probe_fitting, probing
from support import family_model


def examples(subsets=(None,)):
    rng = random.Random(0)
    prompts = [[rng.randrange(2, 5), rng.randrange(6, 300), rng.randrange(6, 300)] for _ in range(120)]
    return [
        Example(str(i), ids, subset=subsets[i % len(subsets)], tags={"kind": "cab"[ids[0] - 2], "time": 1.7e9 + ids[0]})
        for i, ids in enumerate(prompts)
    ]


def output(run, name, x):
    """What a saved probe gives for [example, feature], as the manual says."""
    numbers = [""] if "/linear/" in name else "0123"
    for number in numbers:
        x = x @ run.tensor(f"{name}/weight{number}").T + run.tensor(f"{name}/bias{number}")
        x = x if number == numbers[-1] else x.relu()
    return x


@pytest.mark.parametrize(
    ("params", "place", "where", "features"),
    [
        ({}, "1", {}, lambda cache: cache["resid_post", 1][-1]),
        ({"positions": "2,0"}, "1", {}, lambda cache: cache["resid_post", 1][[2, 0]].flatten()),
        ({"site": "z", "positions": "each"}, "1.3@1", {"head": 3, "token_index": 1}, lambda cache: cache["z", 1][1, 3]),
    ],
)
def test_a_saved_probe_gives_its_stored_score(params, place, where, features):
    raw, task = family_model("llama2"), examples()
    params = {"label": "kind,time", "probe": "linear,mlp", "epochs": 20, "held_out": "prompt", **params}
    run = patchlens.run("probing", raw, task, params=params)
    tested = [task[int(i)] for i in run.frame("probe_samples").filter(split="test")["example_id"]]
    x = torch.stack([features(by_hand.run(raw, example.prompt)[1]) for example in tested])
    kinds = torch.tensor(["abc".index(example.tags["kind"]) for example in tested])
    times = torch.tensor([example.tags["time"] for example in tested], dtype=torch.float64)
    for probe in ("linear", "mlp"):
        stored = dict(run.frame().filter(probe=probe, layer=1, **where)["label", "score"].rows())
        accuracy = (output(run, f"kind/{probe}/{place}", x).argmax(1) == kinds).float().mean()
        errors = output(run, f"time/{probe}/{place}", x)[:, 0] - times
        r2 = 1 - errors.square().mean() / times.var(correction=0)
        assert stored == pytest.approx({"kind": accuracy.item(), "time": r2.item()}, abs=1e-3)


class Taking(Method):
    needs_model = needs_task = False
    probe: SavedTensor = None

    def run(self, model, prompts):
        yield Saved("taken", self.probe)


def test_a_later_run_takes_a_probe_by_name_whatever_its_subset_is_called():
    run = patchlens.run("probing", family_model("llama2"), examples(["a:b/c"]), params={"label": "time", "layers": 0})
    name = "a%3Ab%2Fc/time/linear/0/weight"
    later = patchlens.run(Taking, params={"probe": f"{run.run_id}:{name}"})
    assert torch.equal(later.tensor("taken"), run.tensor(name))


def test_probes_that_need_too_much_room_are_left_out_by_kind(capsys):
    def kinds(mib):
        params = {"label": "kind", "probe": "mlp,linear", "epochs": 1, "save_mib": mib}
        run = patchlens.run("probing", family_model("llama2"), examples(), params=params)
        return {name.split("/")[1] for name in run.sql("SELECT name FROM tensors WHERE run_id = $run")["name"]}

    assert (kinds(1), kinds(0)) == ({"linear", "mlp"}, set())
    assert "not saved" not in capsys.readouterr().err
    assert kinds(0.05) == {"linear"}
    assert "The mlp probes are not saved. That needs save_mib=1." in capsys.readouterr().err


def test_follow_ups_share_a_pass_if_its_layers_fit_and_give_the_same_rows_if_not(monkeypatch):
    def rows():
        params = {"label": "time", "site": "z", "positions": "each", "probe": "linear,mlp", "epochs": 2}
        run = patchlens.run("probing", family_model("llama2"), examples(), params=params | {"held_out": "prompt"})
        return run.frame().drop("run_id").sort("layer", "head", "token_index", "probe")

    def counting(model, prompts, sites, at, layers):
        passes.append(layers)
        return stream(model, prompts, sites, at, layers)

    together, passes, stream = rows(), [], Model.stream
    monkeypatch.setattr(Model, "stream", counting)
    monkeypatch.setattr(probing, "_MULTIPLY_ADDS_PER_FOLLOW_UP", 1)
    assert_frame_equal(rows(), together, abs_tol=1e-2)
    monkeypatch.setattr(budget, "_CPU_BYTES", 20_000)
    assert_frame_equal(rows(), together, abs_tol=1e-2)
    assert passes == [[0, 1, 2], [0], [1], [2]]


KILLED = """
import os, pickle, signal, sys
import patchlens
from patchlens.host.running.recorder import Recorder

commit = Recorder.commit
def fatal(recorder, outcome, chunks, **columns):
    commit(recorder, outcome, chunks, **columns)
    if outcome.tensors:
        recorder.wait()
        os.kill(os.getpid(), signal.SIGKILL)
Recorder.commit = fatal
patchlens.run("probing", *pickle.load(sys.stdin.buffer), params={"label": "kind"})
"""


def test_probing_resumes_after_a_kill(tiny, monkeypatch):
    task = examples("abc")
    killed = subprocess.run([sys.executable, "-c", KILLED], input=pickle.dumps((tiny, task)), check=False)
    assert killed.returncode == -signal.SIGKILL
    assert patchlens.runs().select("status", "chunks").rows() == [("interrupted", "5/7")]
    fits, descend = [], probe_fitting.descend
    monkeypatch.setattr(probe_fitting, "descend", lambda *given, **named: fits.append(1) or descend(*given, **named))
    resumed = patchlens.run("probing", tiny, task, params={"label": "kind"})
    assert len(fits) == 2
    whole = patchlens.run("probing", tiny, task, params={"label": "kind"}, force=True)
    for table in ("probes", "probe_samples"):
        assert_frame_equal(resumed.frame(table).drop("run_id"), whole.frame(table).drop("run_id"))
    assert torch.equal(resumed.tensor("a/kind/linear/2/weight"), whole.tensor("a/kind/linear/2/weight"))
