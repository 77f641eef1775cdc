import random

import numpy as np
import pytest
import torch

import by_hand
import patchlens
from patchlens import Example, PatchlensError
from patchlens_plugins.learned import probe_fitting
from patchlens_plugins.learned.splits import split_examples
from support import family_model


def examples(count=240):
    rng = random.Random(0)
    rows = [[rng.randrange(2, 6), rng.randrange(2, 6), rng.randrange(6, 300)] for _ in range(count)]
    return [
        Example(str(i), row, tags={"first": row[0], "odd": row[0] % 2 == 1, "same": row[0] % 2 == row[1] % 2})
        for i, row in enumerate(rows)
    ]


def test_regression_equals_numpys_least_squares():
    raw, task = family_model("llama2"), examples()
    run = patchlens.run("probing", raw, task, params={"label": "first", "layers": 1})
    test = np.array(run.frame("probe_samples")["split"] == "test")
    x = np.array([[*by_hand.run(raw, e.prompt)[1]["resid_post", 1][-1], 1] for e in task])
    y = np.array([e.tags["first"] for e in task])
    errors = x[test] @ np.linalg.lstsq(x[~test], y[~test])[0] - y[test]
    assert run.frame()["score"].item() == pytest.approx(1 - (errors**2).mean() / y[test].var(), abs=2e-3)


def test_only_an_mlp_reads_a_parity_from_a_pair_and_no_control_does():
    params = {"label": "odd,same", "site": "embed", "positions": "0,1", "probe": "linear,mlp"}
    params["held_out"] = "prompt"  # There are 16 pairs, and the question is whether a probe can represent them.
    rows = patchlens.run("probing", family_model("llama2"), examples(600), params=params).frame()
    scores = {(label, probe): score for label, probe, score in rows.select("label", "probe", "score").rows()}
    assert scores["odd", "linear"] == scores["same", "mlp"] == 1
    assert scores["same", "linear"] < 0.8
    assert rows["control"].max() < 0.8


@pytest.mark.parametrize("seed", range(5))
def test_no_prompt_problem_or_entity_is_on_both_sides(seed):
    rng = random.Random(seed)
    task = [
        Example(str(i), [rng.randrange(900)], problem=str(rng.randrange(500)), entities=[str(rng.randrange(700))])
        for i in range(200)
    ]
    sides = split_examples(task, 0.25, seed).sides
    for key in (lambda e: e.prompt[0], lambda e: e.problem, lambda e: e.entities[0]):
        train, test = ({key(e) for e in task if sides[e.id] == side} for side in ("train", "test"))
        assert train and test and not train & test


def test_a_tasks_own_split_is_checked():
    with pytest.raises(PatchlensError, match="'a' and 'b' have the same entity"):
        split_examples(
            [Example("a", "x", entities=["e"], split="train"), Example("b", "y", entities=["e"], split="test")], 0.25, 0
        )


def test_scaling_is_fitted_on_train_alone():
    train, test = torch.tensor([[1.0, 5.0], [3.0, 5.0]]), torch.tensor([[102.0, 9.0]])
    scaling = probe_fitting.feature_scaling(train)
    assert (scaling.apply(train).tolist(), scaling.apply(test).tolist()) == ([[-1, 0], [1, 0]], [[100, 0]])
