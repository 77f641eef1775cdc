"""The stand-in's own strictness, memory that runs short, and training."""

import numpy as np
import pytest
import torch
from polars.testing import assert_frame_equal

import patchlens
from patchlens import Method, PatchlensError
from patchlens.engine.budget import Budget
from patchlens.testing import ROWS, tiny_model, tiny_tokenizer


def test_the_stand_in_refuses_what_a_gpu_refuses(cards):
    cards.memory, cards.has_float64 = cards.used[0] + 1000, False
    x = torch.ones(3, device="gpu:0")
    for wrong in (
        lambda: x + torch.ones(3),
        lambda: x + torch.ones(3, device="gpu:1"),
        lambda: torch.ones(3)[torch.tensor([0], device="gpu:0")],
        lambda: x.normal_(generator=torch.Generator()),
        lambda: np.asarray(x),
        lambda: x.double(),
        lambda: x.repeat(100),
    ):
        with pytest.raises((RuntimeError, TypeError), match="gpu:0"):
            wrong()


def test_the_stand_in_counts(cards):
    before = cards.used[0]
    x = torch.ones(100).to("gpu:0")
    assert float((x * 2)[:10].sum()) == 20
    assert (cards.launches, dict(cards.waits)) == (2, {"upload": 1, "value": 1})
    assert cards.used[0] == before + 400


@pytest.mark.parametrize(
    "name, params",
    [
        ("attribution", {"level": "edges", "steps": 2, "confirm": 6}),
        ("path-patching", {"receivers": "2.1,mlp_out:1", "inputs": "q,k,v"}),
    ],
)
def test_work_that_is_cut_small_gives_the_same_rows(cards, monkeypatch, name, params):
    def rows(device):
        model = patchlens.load(tiny_model().to(device), tokenizer=tiny_tokenizer())
        run = patchlens.run(name, model, [ROWS[0], ROWS[5]], params=params)
        frames = [run.frame(table).drop("run_id") for table in run.names(views=False)]
        return [frame.sort([c for c, kind in frame.schema.items() if not kind.is_float()]) for frame in frames]

    whole = rows("cpu")
    monkeypatch.setattr(Budget, "bytes", 5000)  # Two positions of all senders.
    for ours, right in zip(rows("gpu:0"), whole, strict=True):
        assert_frame_equal(ours, right, rel_tol=1e-3, abs_tol=1e-4)


def test_a_model_that_does_not_fit_says_what_to_do(cards, tiny):
    cards.memory = cards.used[0] + 10_000
    with pytest.raises(PatchlensError, match="Out of memory while loading the model on gpu:0. Use -M dtype"):
        patchlens.load(tiny, device="gpu:0")


def test_a_folder_loads_onto_the_device_that_is_named(cards, tiny, model):
    there = patchlens.load(tiny, device="gpu:1")
    assert str(there.device) == "gpu:1"
    torch.testing.assert_close(there.logits([[0, 5, 9]]).cpu(), model.logits([[0, 5, 9]]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layers", [1, 2])
def test_training_without_float64_follows_the_cpu(cards, layers):
    cards.has_float64 = False
    options = {"params": {"epochs": 10, "width": 16, "layers": layers}, "task_options": {"p": 7}}
    there, here = (patchlens.train("modular", name[:3], device=name, **options).frame() for name in ("gpu:1", "cpu"))
    assert_frame_equal(there.drop("run_id"), here.drop("run_id"), rel_tol=1e-3)
    assert there.sort("epoch")["train_loss"].is_sorted(descending=True)


def test_a_method_that_takes_too_much_by_itself_gets_a_clear_error(cards, tiny):
    class Greedy(Method):
        def run(self, model, prompts):
            torch.empty(cards.memory, device=model.device)

    cards.memory = 2**25
    with pytest.raises(PatchlensError, match="Out of memory while running greedy"):
        patchlens.run(Greedy, tiny, ROWS, device="gpu:0")


@pytest.mark.parametrize("replay", [True, False])
def test_grouped_queries_in_a_window_stay_fused(cards, replay):
    here, there = (patchlens.load(tiny_model("mistral").to(name), replay=replay) for name in ("cpu", "gpu:0"))
    prompts = [list(range(12)), list(range(9))]
    torch.testing.assert_close(there.logits(prompts).cpu(), here.logits(prompts), rtol=1e-4, atol=1e-4)
    assert not cards.unfused_attention
