"""A probe cannot learn a coin flip, and a slip in a label does not change what it is asked."""

import random

import numpy as np
import pytest
import torch

import patchlens
from patchlens import Example, PatchlensError
from patchlens_plugins.learned import probe_fitting
from patchlens_plugins.learned.probe_labels import read_labels
from support import family_model

NAMES = range(100, 260)
COIN = {name: random.Random(name).choice(["heads", "tails"]) for name in NAMES}
QUICK = {"label": "coin", "layers": 1, "probe": "mlp", "epochs": 40, "learning_rate": 0.01}


def named(before, after):
    """Each name in five templates of token ids."""
    return [
        Example(
            f"{name}/{t}",
            [*before(t), name, *after(t)],
            spans={"name": (len(before(t)), len(before(t)) + 1)},
            tags={"coin": COIN[name]},
        )
        for name in NAMES
        for t in range(5)
    ]


OPENING = named(lambda t: [7], lambda t: [10 + t, 9])
CLOSING = named(lambda t: [10 + t, 9], lambda t: [])


def probed(task, **params):
    return patchlens.run("probing", family_model("llama2"), task, params=QUICK | params)


@pytest.mark.parametrize(
    ("task", "params"),
    [
        (OPENING, {"positions": "name"}),
        (OPENING, {"positions": "1"}),
        (OPENING, {"positions": "name", "held_out": "prefix"}),
        (OPENING, {"positions": "name,last"}),
        (OPENING, {"positions": "1,last"}),
        (OPENING, {"positions": "each"}),
        (CLOSING, {"positions": "name"}),
        (CLOSING, {"positions": "last"}),
        (CLOSING, {"positions": "each"}),
        (CLOSING, {"positions": "last", "site": "embed", "layers": 0, "held_out": "prefix"}),
    ],
)
def test_a_coin_flip_per_name_cannot_be_read(task, params):
    run = probed(task, **params)
    sides = {(name.partition("/")[0], side) for name, side in run.frame("probe_samples")["example_id", "split"].rows()}
    assert len(sides) == len(NAMES)
    assert run.frame()["score"].max() < 0.75  # 0.5, give or take 0.08 for 40 names.


def test_holding_out_only_prompts_lets_a_probe_learn_the_names_by_heart():
    assert probed(OPENING, positions="name", held_out="prompt").frame()["score"].item() > 0.95


def test_a_name_is_the_same_text_at_the_start_of_a_prompt_and_in_another_case(lab):
    names = ["Anna", "Brian", "Carl", "David", "Emma", "Frank", "Grace", "Henry"]
    rows = [
        {"prompt": template.format(text), "span_name": text, "name": name, "coin": "ab"[i % 2]}
        for i, name in enumerate(names)
        for template, text in (("{} went", name), ("Then {} went", name), ("We know {} went", name.upper()))
    ]
    run = lab.run("probing", task=rows, params={"label": "coin", "positions": "name", "layers": 0, "epochs": 1})
    query = "SELECT DISTINCT tags->>'name', split FROM probe_samples JOIN examples USING (run_id, example_id)"
    assert run.sql(query).height == len(names)


def test_each_token_is_scored_on_inputs_that_training_lacks(capsys):
    task = named(lambda t: [7, 10 + t], lambda t: [])
    scores = probed(task, positions="each", epochs=1).frame().sort("token_index")
    # The first token is the same everywhere, the second has five forms, and the third makes each prompt its own.
    assert scores["n_test"].to_list() == [200, 0, 200]
    assert scores["score"].is_null().to_list() == [False, True, False]
    assert "Tokens 1 have no score" in capsys.readouterr().err


def test_a_position_that_every_prompt_shares_scores_like_its_control():
    (row,) = probed(OPENING, positions="0").frame().rows(named=True)
    assert (row["n_test"], row["score"]) == (200, pytest.approx(row["control"]))


def test_a_tasks_own_split_may_not_share_what_is_probed():
    task = [Example(**vars(e) | {"split": "test" if e.id.endswith("0") else "train"}) for e in OPENING]
    with pytest.raises(PatchlensError, match=r"'100/0' and '100/1' have the same tokens up to.*held_out"):
        probed(task, positions="name")
    with pytest.raises(PatchlensError, match="test_share would have no effect"):
        probed(task, test_share=0.5)
    with pytest.raises(PatchlensError, match="has the split 'validation'"):
        probed([Example(**vars(task[0]) | {"split": "validation"}), *task[1:]])


@pytest.mark.parametrize(
    ("params", "name"),
    [
        ({"label": "coin", "ridge": 1.0}, "ridge"),
        ({"label": "size", "probe": "mlp", "ridge": 1.0}, "ridge"),
        ({"label": "size", "epochs": 5}, "epochs"),
    ],
)
def test_options_that_no_probe_uses_are_refused(params, name):
    task = [Example(str(i), [i], tags={"coin": "ab"[i % 2], "size": i}) for i in range(12)]
    with pytest.raises(PatchlensError, match=f"{name} would have no effect"):
        patchlens.run("probing", family_model("llama2"), task, params=params)


def test_repeated_labels_and_layers_give_one_row():
    assert probed(CLOSING, label="coin,coin", layers="1,1", probe="mlp,mlp", epochs=1).frame().height == 1


def test_the_error_counts_a_name_once():
    (row,) = probed(OPENING, positions="name").frame("probe_summary").rows(named=True)
    assert row["n_test"] == 200
    assert row["stderr"] == pytest.approx((row["score"] * (1 - row["score"]) / 39) ** 0.5, rel=1e-4)


def test_the_error_is_a_jackknife_over_the_groups_that_count():
    right, groups = np.array([1, 0, 1, 1, 0, 1, 0, 0]), np.array([5, 5, 5, 2, 9, 9, 4, 7])
    counted = groups != 7
    moves = [right[counted & (groups != group)].mean() - right[counted].mean() for group in (5, 2, 9, 4)]
    error = probe_fitting.accuracy_error(
        torch.tensor(right == 1)[None], torch.tensor(counted)[None], torch.tensor(groups)
    )
    assert error.item() == pytest.approx((3 / 4 * np.square(moves).sum()) ** 0.5)


def labels(values, target="auto"):
    found = read_labels([Example(str(i), "x", tags={"y": value}) for i, value in enumerate(values)], "y", target)
    return found.values.tolist(), found.classes


@pytest.mark.parametrize(
    ("values", "target", "expected"),
    [
        (["Yes", "no", "yes ", "NO"], "auto", ([1, 0, 1, 0], 2)),
        ([True, "true", "FALSE", False], "auto", ([1, 1, 0, 0], 2)),
        ([1, "1.0", "0", 0.0], "auto", ([1, 1, 0, 0], 2)),
        ([1, 1.0, "2", "3.0"], "classification", ([0, 0, 1, 2], 3)),
        (["1.5", 2, "-3e0"], "auto", ([1.5, 2, -3], 0)),
        ([True, "false"], "regression", ([1, 0], 0)),
        (["caf\u00e9", "cafe\u0301", "tea"], "auto", ([0, 0, 1], 2)),
        (["EU", "NA", "1"], "classification", ([1, 2, 0], 3)),
    ],
)
def test_labels_are_read_as_in_a_clean_file(values, target, expected):
    assert labels(values, target) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "1,5", "2", "3"], "example '1' is '1,5', which is no plain number"),
        (["0,5", "1,5", "2,5"], "no plain number"),
        (["10%", "20%", "30%"], "no plain number"),
        (["1", "2", "3", "n/a"], "example '3' is 'n/a', which looks like a missing value"),
        (["yes", "no", "N/A"], "missing value"),
        (["1", "2", "3", "four"], "'four', while others are numbers"),
        (["Red", "blue", "red"], "'red', and another is 'Red'"),
    ],
)
def test_doubtful_labels_stop_the_run(values, message):
    with pytest.raises(PatchlensError, match=message):
        labels(values)


def test_no_answer_reaches_a_probe(lab):
    def run(**answers):
        rows = [
            {"prompt": f"We know {i} and ", "coin": "ab"[i % 2]} | {k: v[i % 2] for k, v in answers.items()}
            for i in range(24)
        ]
        return lab.run("probing", task=rows, params={"label": "coin", "layers": 1, "epochs": 5})

    plain, answered = run(), run(answer=("Paris is", "Rome is"), wrong_answer=("Paris and", "Rome and"))
    assert answered.frame("examples")["token_ids"].to_list() == plain.frame("examples")["token_ids"].to_list()
    assert answered.frame()["train_score", "score"].rows() == plain.frame()["train_score", "score"].rows()
