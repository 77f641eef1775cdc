import os

import pytest
import torch

import patchlens
from patchlens.testing import save_tiny_model
from support import prontoqa_text

os.environ["OMP_NUM_THREADS"] = "1"  # The tests run side by side.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATCHLENS_STORE", str(tmp_path / "store.duckdb"))
    monkeypatch.setattr("patchlens_models.lens_sources.cache_folder", lambda: tmp_path_factory.getbasetemp() / "cache")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama, whose tokenizer knows the words of the built-in tasks."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), text=prontoqa_text())


@pytest.fixture(scope="session")
def model(tiny):
    return patchlens.load(tiny, device="cpu")


@pytest.fixture
def lab(tiny):
    with patchlens.Lab(model=tiny, device="cpu") as made:
        yield made
