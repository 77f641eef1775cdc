from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import patchlens
from patchlens import PatchlensError
from patchlens.testing import check_adapter
from patchlens_models import checkpoints
from patchlens_models.steps import last_logits
from patchlens_models.trainer import Toy
from support import close

SMALL = {"params": {"epochs": 30, "checkpoint_every": 10, "width": 16}, "task_options": {"n": 3}}


@pytest.mark.parametrize("name, options", [("knapsack", {}), ("modular", {"p": 47})])
def test_the_fast_step_equals_transformer_lens(name, options):
    task = patchlens.Registry().task(name, options)
    bridge, examples = checkpoints.build(Toy().recipe(task), "cpu"), list(task.examples())[::7]
    torch.manual_seed(0)
    for parameter in bridge.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    tokens, labels = torch.tensor([e.prompt for e in examples]), torch.tensor([e.answer for e in examples])
    ours, theirs = (
        torch.nn.functional.cross_entropy(x, labels) for x in (last_logits(bridge, tokens)(), bridge(tokens)[:, -1])
    )
    close(ours.detach(), theirs.detach(), 1e-5)
    for a, b in zip(*(torch.autograd.grad(loss, list(bridge.parameters())) for loss in (ours, theirs)), strict=True):
        assert (a - b).abs().max() <= 1e-4 * b.abs().max() + 1e-8  # The key bias has no gradient but rounding.


@pytest.mark.parametrize("layers", [1, 2])
def test_a_resumed_training_continues_exactly(layers):
    params = SMALL["params"] | {"layers": layers}
    whole = patchlens.train("knapsack", "whole", params=params, task_options={"n": 3}, device="cpu")
    patchlens.train("knapsack", "parts", params=params | {"epochs": 10}, task_options={"n": 3}, device="cpu")
    parts = patchlens.train("knapsack", "parts", params=params, task_options={"n": 3}, device="cpu")
    a, b = (load_file(f"{folder}/epoch-0000030.safetensors") for folder in ("whole", "parts"))
    assert all(torch.equal(a[name], b[name]) for name in a)
    assert parts.frame().drop("run_id").equals(whole.frame().drop("run_id"))
    assert whole.frame()["train_loss"][-1] < whole.frame()["train_loss"][0]


def test_each_checkpoint_is_a_model_and_nothing_is_overwritten():
    curves = patchlens.train("knapsack", "out", **SMALL).frame()
    for epoch in (10, 30):
        run = patchlens.run(
            "evaluate", "out", "knapsack", model_options={"epoch": epoch}, task_options={"n": 3, "only": "test"}
        )
        assert -run.frame()["value"].mean() == pytest.approx(curves.filter(epoch=epoch)["test_loss"].item(), rel=1e-4)
    assert patchlens.train("knapsack", "out", **SMALL).reused
    with pytest.raises(PatchlensError, match="trained with other seed"):
        patchlens.train("knapsack", "out", params=SMALL["params"] | {"seed": 1}, task_options={"n": 3})
    with pytest.raises(PatchlensError, match="no checkpoint 7. It has 0, 10, 20, 30"):
        patchlens.load("out", epoch=7)
    Path("out/epoch-0000030.safetensors").unlink()
    assert not patchlens.train("knapsack", "out", **SMALL).reused
    with pytest.raises(PatchlensError, match="holds other files"):
        patchlens.train("knapsack", ".", **SMALL)


def test_a_trained_model_knows_its_tasks_dimensions():
    patchlens.train("modular", "out", params={"epochs": 0, "width": 8}, task_options={"p": 11})
    assert patchlens.load("out").adapter.dimensions == (12, 11, 3)


@pytest.mark.parametrize(
    "params, message",
    [
        ({"width": 1_000_000}, "width: .* 8192"),
        ({"layers": 1_000_000}, "layers: .* 256"),
        ({"epochs": 10**12}, "epochs: .* 10000000"),
        ({"epochs": 10**6, "checkpoint_every": 1}, "1,000,000 checkpoints, and the limit is 10,000"),
        ({"width": 8192, "layers": 256}, "needs about .* GiB, and the limit on cpu is"),
    ],
)
def test_a_training_past_a_limit_is_refused_and_leaves_no_folder(params, message):
    with pytest.raises(PatchlensError, match=message):
        patchlens.train("knapsack", "out", params=params, task_options={"n": 3}, device="cpu")
    assert not Path("out").exists()


@pytest.mark.parametrize("mistake", [{"learning_rate": 1e30}, {"learning_rate": 1e300}, {"weight_decay": 1e30}])
def test_a_training_that_diverges_fails_and_makes_way_for_the_corrected_one(mistake):
    with pytest.raises(PatchlensError, match="diverged: by epoch"):
        patchlens.train("knapsack", "out", params=SMALL["params"] | mistake, task_options={"n": 3})
    assert checkpoints.epochs_in(Path("out")) == [0]
    corrected, fresh = (patchlens.train("knapsack", folder, **SMALL).frame() for folder in ("out", "fresh"))
    assert corrected.drop("run_id").equals(fresh.drop("run_id"))


def test_what_a_training_learned_before_it_diverged_is_kept():
    params = SMALL["params"] | {
        "weight_decay": 3000,
        "checkpoint_every": 2,
        "epochs": 200,
    }  # Weights double each epoch.
    with pytest.raises(PatchlensError, match="diverged"):
        patchlens.train("knapsack", "out", params=params, task_options={"n": 3})
    learned = patchlens.load("out", epoch=2).weight("W_E")
    patchlens.train("knapsack", "out", **SMALL)
    assert checkpoints.epochs_in(Path("out")) == [0, 10, 20, 30]
    assert patchlens.load("out/failed-1", epoch=2).weight("W_E").equal(learned)


def test_a_folder_with_a_recipe_and_no_checkpoint_takes_another_training():
    Path("out").mkdir()
    checkpoints.write_recipe(Path("out"), {"width": 1_000_000})
    assert patchlens.train("knapsack", "out", **SMALL).frame()["epoch"].max() == 30


@pytest.mark.parametrize(
    "method, params, table",
    [
        ("patching", {"positions": "capacity,each"}, "patching"),
        ("ablation", {}, "ablation"),
        ("probing", {"site": "z", "positions": "each", "label": "W1"}, "probes"),
        ("logit-lens", {"site": "result,resid_post", "abidance": True}, "logit_lens"),
        ("attention", {}, "attention"),
        ("flow", {}, "flow_nodes"),
        ("attribution", {"level": "edges"}, "attribution"),
        ("logit-attribution", {}, "logit_attribution"),
    ],
)
def test_language_model_methods_run_on_the_toy_model(method, params, table):
    run = patchlens.run(
        method, "knapsack", "knapsack", params=params, model_options={"epochs": 20}, task_options={"rows": 40}
    )
    assert run.frame(table).height >= 20


def test_a_users_own_bridge_agrees_with_the_hugging_face_adapter(tiny):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(tiny, device="cpu")
    mine = []
    bridge.add_hook("blocks.0.hook_resid_pre", lambda x, hook: mine.append(1))
    assert len(check_adapter(bridge).sites) == 13
    for site in ("z", "k", "pattern", "resid_mid", "result", "mlp_out"):
        ours, theirs = (
            patchlens.run("patching", m, patchlens.testing.ROWS[:2], params={"site": site}) for m in (bridge, tiny)
        )
        close(ours.frame()["value"], theirs.frame()["value"])
    mine.clear()
    bridge(torch.tensor([[3, 4]]))
    assert mine == [1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_captured_step_equals_the_cpus():
    on_gpu, on_cpu = (patchlens.train("knapsack", device, device=device, **SMALL).frame() for device in ("cuda", "cpu"))
    close(on_gpu["train_loss"], on_cpu["train_loss"], 1e-3)
