"""GPUs, as far as they can be tested without one."""

import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import patchlens
from patchlens import PatchlensError
from patchlens.host.running.loading import choose_device
from patchlens.host.workers.cluster import staffing
from patchlens.testing import ROWS, tiny_model, tiny_tokenizer
from patchlens_models.descent import Descent, loss_in_float32
from support import ROOT, close


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "tests/stand_in").glob("on_*.py")))
def test_on_the_stand_in(name, tmp_path):
    """The stand-in changes torch for good, so each file of its tests gets a process."""
    options = ["-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}"]
    command = [sys.executable, "-m", "pytest", *options, ROOT / "tests/stand_in" / name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("cuda, mps, chosen", [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")])
def test_the_default_device(monkeypatch, cuda, mps, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert choose_device(None) == chosen
    assert choose_device("cpu") == "cpu"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_model_that_is_all_on_disk(family, tmp_path):
    from accelerate import disk_offload

    models = tiny_model(family), disk_offload(tiny_model(family), tmp_path / "weights", torch.device("cpu"))
    whole, offloaded = (patchlens.load(raw, tokenizer=tiny_tokenizer()) for raw in models)
    assert offloaded.sites == whole.sites
    for name in ("W_E", "W_U", *dict(models[0].named_parameters())):
        close(offloaded.weight(name), whole.weight(name))
    close(offloaded.logits([[0, 5, 9]]), whole.logits([[0, 5, 9]]))
    close(*(patchlens.run("logit-attribution", model, ROWS).frame()["share"].sort() for model in (offloaded, whole)))
    assert all(weight.is_meta for weight in models[1].parameters())


@pytest.mark.parametrize(
    "gpus, count, spreads, workers, each",
    [
        ([4, 4], None, False, 8, 1),
        ([4, 4], 2, False, 2, 1),
        ([1], 3, False, 3, 1 / 3),
        ([0, 0], None, False, 2, 0),
        ([4, 4], None, True, 2, 4),
        ([0, 8, 4], None, True, 2, 4),
        ([8], 2, True, 2, 4),
        ([4, 4], 3, True, 3, 2),
        ([0], None, True, 1, 0),
    ],
)
def test_what_a_ray_worker_asks_for(gpus, count, spreads, workers, each):
    machines = [{"CPU": 8.0} | ({"GPU": float(own)} if own else {}) for own in gpus]
    assert staffing(machines, count, spreads)[:2] == (workers, each)
    with pytest.raises(PatchlensError, match="too few for 99 workers"):
        staffing(machines, 99, spreads)


@pytest.mark.parametrize("margin", [-30.0, 0.0, 25.0])
def test_the_float32_loss_keeps_what_float64_keeps(margin):
    labels = torch.arange(5)
    logits = torch.randn(5, 9, generator=torch.Generator().manual_seed(0)) + margin * torch.eye(5, 9)
    narrow, wide = logits.clone().requires_grad_(), logits.double().requires_grad_()
    ours, right = loss_in_float32(narrow, labels), torch.nn.functional.cross_entropy(wide, labels)
    (ours + right).backward()
    close(ours.detach(), right.detach())
    close(narrow.grad, wide.grad)


def test_a_training_step_is_captured_on_its_own_device(monkeypatch):
    events = []

    @contextmanager
    def noting(*event):
        events.append(event)
        yield
        events.append("left")

    monkeypatch.setattr(torch.cuda, "device", lambda device: noting("device", device))
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream=None: noting("capture", stream))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: f"a stream of {device}")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=None))
    training = SimpleNamespace(
        parameters=[SimpleNamespace(device="cuda:1")],
        optimizer=SimpleNamespace(zero_grad=lambda: None),
        _eager_step=lambda: events.append("step"),
    )
    Descent._capture(training)
    assert events == [("device", "cuda:1"), ("capture", "a stream of cuda:1"), "step", "left", "left"]


def test_a_lab_asks_ray_for_the_gpus_that_its_model_spreads_over(monkeypatch, tiny):
    import ray

    asked = []

    class Placed(Exception):
        pass

    def remote(**needs):
        asked.append(needs["num_gpus"])
        return lambda _: SimpleNamespace(remote=lambda threads: "an actor")

    def begin(job, examples):
        raise Placed(len(job.cluster.actors))

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 8.0, "GPU": 4.0}}])
    monkeypatch.setattr(ray, "remote", remote)
    monkeypatch.setattr(ray, "kill", lambda actor: None)
    monkeypatch.setattr("patchlens.host.workers.remote.RemoteJob.begin", begin)
    with patchlens.Lab(ray="already started") as lab:
        for options, workers in (({}, "4"), ({"device_map": "auto"}, "1")):
            with pytest.raises(Placed, match=workers):
                lab.run("evaluate", tiny, ROWS, model_options=options)
    assert asked == [1, 4]
