import pytest
import torch

import patchlens
from patchlens.testing import check_method, check_task


def test_the_plugins_conform():
    assert len(check_task("reviews")) == 48
    assert check_method("steering-vector", {"layer": 1}, task="reviews")["steering_residuals"].height == 48
    assert check_method("steer", {"layer": 1, "vector": torch.ones(32), "max_tokens": 2})["steered"].height == 36


@pytest.mark.hub
def test_the_vector_is_a_difference_of_means_and_steers_gpt2(tmp_path):
    model = patchlens.load("openai-community/gpt2")
    with patchlens.Lab(tmp_path / "store.duckdb", model=model) as lab:
        found = lab.run("steering-vector", task="reviews", params={"layer": 8})
        params = {"layer": 8, "vector": f"{found.run_id}:vector", "max_tokens": 3}
        steered = lab.run("steer", task="reviews", task_options={"neutral": True}, params=params)
        examples = list(lab.task("reviews").examples())
    signs = torch.tensor([1.0 if example.tags["mood"] == "positive" else -1.0 for example in examples])
    wanted = signs @ model.read(examples, "resid_pre", layers=[8]).values[:, 0, 0].cpu() / 24
    assert torch.allclose(found.tensor("vector"), wanted, atol=1e-3)
    down, same, up = steered.headline()["mean"]
    assert down + 1 < same < up - 1
    assert steered.frame().filter(example_id="0")["text"].n_unique() > 1
