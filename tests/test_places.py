"""The places that options name are the places that are edited. No row, column or option is dropped."""

import pytest
import torch

import by_hand
import patchlens
from patchlens import Example, PatchlensError
from patchlens.testing import ROWS
from support import close

TASK = [Example("a", [0, 5, 9, 33], 3, 4, [0, 6, 9, 33]), Example("b", [0, 8, 40, 41], 5, 6, [0, 7, 40, 41])]
MLP = "SELECT 'mlp_out' AS site, 1 AS layer, NULL AS head"
PLACES = [
    (MLP, [("mlp_out", 1, None)]),
    ("mlp_out:1", [("mlp_out", 1, None)]),
    ("SELECT 'mlp_post' AS site, 1 AS layer, 2 AS neuron", [("mlp_post", 1, 2)]),
    ("SELECT 1 AS layer, 2 AS neuron", [("mlp_post", 1, 2)]),
    ("SELECT 1 AS Layer, 2 AS HEAD, 0.5::DOUBLE AS effect, 12 AS n", [("z", 1, 2)]),
    (f"{MLP} UNION ALL SELECT 'z', 2, 3", [("mlp_out", 1, None), ("z", 2, 3)]),
    ("1", [("z", 1, None)]),
]


@pytest.mark.parametrize("named, places", PLACES)
def test_ablation_and_knockout_hit_what_a_row_names(lab, model, named, places):
    writes = [(site, layer, [3], unit, 0.0) for site, layer, unit in places]
    wanted = [by_hand.run(model.adapter.module, e.prompt, writes)[0][-1].log_softmax(-1)[e.answer] for e in TASK]
    ablated = lab.run("ablation", task=TASK, params={"heads": named, "ablate": "zero"}).frame()
    close(ablated["value"], torch.stack(wanted))
    assert set(ablated["site"][0].split(",")) == {site for site, _, _ in places}
    close(
        lab.run("evaluate", task=TASK, params={"knockout": named, "ablate": "zero"}).frame()["value"],
        torch.stack(wanted),
    )


def test_each_row_says_which_kind_of_unit_it_is(lab):
    rows = lab.run("ablation", task=TASK, params={"heads": "0.1,mlp_out:1,mlp_post:2.7", "mode": "each"}).frame()
    assert set(rows.select("site", "layer", "head", "neuron").rows()) == {
        ("z", 0, 1, None),
        ("mlp_out", 1, None, None),
        ("mlp_post", 2, None, 7),
    }


@pytest.mark.parametrize("named, site, unit", [(MLP, "mlp_out", None), ("mlp_post:1.2", "mlp_post", 2)])
def test_an_mlp_as_the_receiver_of_paths(lab, model, named, site, unit):
    raw, example, everywhere = model.adapter.module, TASK[0], range(4)
    clean, corrupt = (by_hand.run(raw, tokens)[1] for tokens in (example.prompt, example.corrupt_prompt))
    rows = lab.run("path-patching", task=TASK, params={"receivers": named}).frame().filter(example_id="a")
    wanted = []
    for layer, head in rows.select("layer", "head").rows():
        held = [("z", i, everywhere, None, clean["z", i]) for i in range(3)]
        heard = by_hand.run(raw, example.prompt, [*held, ("z", layer, everywhere, head, corrupt["z", layer][:, head])])
        value = heard[1][site, 1] if unit is None else heard[1][site, 1][:, unit]
        logits = by_hand.run(raw, example.prompt, [(site, 1, everywhere, unit, value)])[0][-1]
        wanted.append(logits[3] - logits[4])
    assert rows.height == 8
    close(rows["value"], torch.stack(wanted))


def test_a_mean_is_never_the_examples_own_activation(lab, model):
    with pytest.raises(PatchlensError, match="only reference prompt.*ablate=zero"):
        lab.run("ablation", task=TASK[:1])
    apart = [Example(e.id, e.prompt, e.answer, subset=e.id) for e in TASK]
    found = lab.run("ablation", task=apart, params={"heads": "1.2"}).frame().filter(example_id="a")["value"]
    other = by_hand.run(model.adapter.module, TASK[1].prompt)[1]["z", 1][3, 2]
    close(
        found,
        by_hand.run(model.adapter.module, TASK[0].prompt, [("z", 1, [3], 2, other)])[0][-1:].log_softmax(-1)[:, 3],
    )


@pytest.mark.parametrize("method", ["patching", "ablation", "attention"])
def test_a_layer_named_twice_counts_once(lab, method):
    once, twice = (lab.run(method, task=ROWS, params={"layers": layers}).frame() for layers in ("1", "1,1"))
    assert twice.drop("run_id").equals(once.drop("run_id"))


def test_one_token_of_a_span_can_be_typed_in_a_list(lab):
    run = lab.run("patching", task=ROWS, params={"positions": "[last,subject[-1]]", "layers": 0})
    assert run.params["positions"] == ["last", "subject[-1]"]
    assert lab.run("patching", task=ROWS, params={"positions": "last,subject[-1]", "layers": 0}).reused


EDGE = "SELECT 'result' AS site, 0 AS layer, 1 AS head, 'q' AS to_site, 2 AS to_layer, 0 AS to_head"


@pytest.mark.parametrize(
    "method, params, message",
    [
        ("ablation", {"heads": "SELECT 1 AS layer, 2 AS haed"}, "'haed' would be ignored"),
        ("ablation", {"heads": "SELECT 1 AS layer, 2 AS head, 'S2' AS position"}, "'position' would be ignored"),
        ("ablation", {"heads": "SELECT 'mlp_out' AS site, 1 AS layer, 2 AS head"}, "mlp_out has no heads"),
        ("ablation", {"heads": "SELECT 'mlp_post' AS site, 1 AS layer, 2 AS head"}, "mlp_post has neurons"),
        ("ablation", {"heads": "SELECT 1 AS layer, 2 AS head", "site": "mlp_post"}, "mlp_post has neurons"),
        ("ablation", {"heads": "SELECT 1 AS layer, unnest([2, 2]) AS head"}, "more than once"),
        ("ablation", {"heads": "SELECT 1 AS layer, 2 AS head, 'x' AS subset"}, "subset 'x', which no example has"),
        ("ablation", {"heads": MLP, "site": "result"}, "site would have no effect"),
        ("ablation", {"heads": "1.2", "layers": 0}, "layers would have no effect"),
        ("ablation", {"random_order": True}, "needs mode=growing"),
        ("ablation", {"mode": "complement"}, "nothing would be ablated"),
        ("ablation", {"mode": "growing", "steps": 10**9}, "less than or equal to 2000"),
        ("ablation", {"ablate": "zero", "reference": "ioi"}, "reference would have no effect"),
        ("faithfulness", {"ranking": EDGE}, "an edge cannot be used here"),
        ("faithfulness", {"ranking": "SELECT 1 AS layer, 2 AS head, 'x' AS subset"}, "cannot differ by subset"),
        ("evaluate", {"knockout": "SELECT 1 AS layer, 2 AS head WHERE false"}, "gave no rows"),
        ("evaluate", {"knockout": "SELECT 1 AS layer, 2 AS head, 'x' AS subset"}, "which no example has"),
        ("evaluate", {"knockout": "1.9"}, "has no 1.9 at z"),
        ("evaluate", {"knockout_at": "all"}, "needs a knockout"),
        ("path-patching", {"inputs": "v"}, "needs heads among the receivers"),
        ("path-patching", {"receivers": "2.4", "inputs": "k"}, "has no 2.4"),
        ("attribution", {"level": "edges", "site": "mlp_post"}, "needs level=nodes"),
        ("logit-lens", {"abidance_spans": "all"}, "needs abidance"),
        ("flow", {"regions": "subjet"}, "No example has the region"),
        ("attention", {"keys": "subject[5]"}, "has no position"),
    ],
)
def test_what_would_be_dropped_is_refused(lab, method, params, message):
    with pytest.raises(PatchlensError, match=message):
        lab.run(method, task=ROWS, params=params)


def test_a_toy_model_is_refused_a_task_of_another_size():
    patchlens.train("modular", "toy", params={"epochs": 0, "width": 8}, task_options={"p": 11})
    assert patchlens.run("evaluate", "toy", "modular", task_options={"p": 11}).frame().height == 121
    with pytest.raises(PatchlensError, match=r"\(12, 11, 3\), but modular has \(8, 7, 3\)"):
        patchlens.run("evaluate", "toy", "modular", task_options={"p": 7})
