"""Rounding is never a finding, and the audit tells it from a fault."""

import copy
import random
from functools import cache

import pytest
import torch

import patchlens
from patchlens import Edit, Example, PatchlensError, Read
from patchlens.engine.replay import attention
from patchlens.testing import ROWS, tiny_model
from support import close, family_model
from test_replay import random_prompts

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FINAL = [Read("resid_post", "last", [2])]


@cache
def loaded(name, dtype, replay=True):
    return patchlens.load(copy.deepcopy(family_model(name)).to(dtype), replay=replay)


def write_backs(rng, model, prompts):
    """For every site, edits that leave it as it is, at random places and in each way that a value can be given."""
    edits = []
    for site, found in model.sites.items():
        at = rng.choice(["all", "last", 1, -2, [rng.sample(range(len(p.tokens)), 2) for p in prompts]])
        layer = rng.choice([None, *model.layers(site)])
        unit = {found.unit: rng.choice([None, 1])} if found.unit else {}
        values = [model.read(prompts, site, "all"), model.read(prompts, site, at), prompts, lambda x, _: x]
        edits += [Edit(site, layer, **unit, at=at, value=value) for value in values]
        edits.append(Edit(site, layer, **unit, at=at, value=torch.zeros(1), add=True))
    return edits


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["llama3", "gpt2", "neox", "gemma2", "granite"])
def test_writing_back_a_sites_own_activations_changes_nothing(name, dtype, replay):
    """In half precision, not one bit. In float32, no more than its rounding."""
    model, rng = loaded(name, dtype, replay), random.Random(f"{name} {dtype}")
    prompts, _ = random_prompts(rng, model)
    edits, share = write_backs(rng, model, prompts), 1e-5 if dtype == torch.float32 else 0
    (base,), *variants = model.read_variants(prompts, edits, FINAL)
    for (variant,) in variants:
        close(variant.values, base.values, share)
    for edit in rng.sample(edits, 12):
        close(model.read_many(prompts, FINAL, [edit])[0].values, base.values, share)


def test_variants_that_change_nothing_have_no_effect_under_a_kernel_that_rounds_differently(monkeypatch):
    """As on a GPU, where the base run and the variants take different kernels."""
    model, rng, right = loaded("llama3", torch.bfloat16), random.Random(0), attention.VariantAttention.__call__
    monkeypatch.setattr(attention.VariantAttention, "__call__", lambda *arguments: right(*arguments) * 1.01)
    prompts, _ = random_prompts(rng, model)
    (base,), *variants, (real,) = model.read_variants(
        prompts, [*write_backs(rng, model, prompts), Edit("z", 1, 2)], FINAL
    )
    assert all(torch.equal(variant.values, base.values) for (variant,) in variants)
    assert (real.values != base.values).flatten(1).any(1).all()


def test_scores_too_large_for_float16_do_not_overflow():
    raw = tiny_model("llama")
    for layer in raw.model.layers:
        layer.self_attn.q_proj.weight.data *= 400
        layer.self_attn.k_proj.weight.data *= 400
    fast, plain = (patchlens.load(raw.half(), replay=replay) for replay in (True, False))
    prompts, twins = random_prompts(random.Random(0), fast)
    reads = [*FINAL, Read("pattern")]
    found = [
        model.read_variants(prompts, model.each(Edit("z", at="all", value=twins)), reads) for model in (fast, plain)
    ]
    for ours, theirs in zip(*found, strict=True):
        close(ours[0].values, theirs[0].values, 1e-3)
        close(ours[1].values.sum(-1), torch.ones(4, 3, 1, 4))


def test_examples_that_overflow_are_named_in_any_chunk(monkeypatch):
    monkeypatch.setattr("patchlens.host.running.job._JOINED_TOKENS", 0)
    raw = copy.deepcopy(family_model("llama2"))
    raw.model.embed_tokens.weight.data[400] = torch.inf
    task = [Example(str(i), [5, 400 if i in (33, 35, 38) else 9, 10 + i], 3) for i in range(40)]
    with pytest.raises(PatchlensError, match="overflowed in examples '33', '35', '38', so"):
        patchlens.run("evaluate", raw, task)
    assert patchlens.runs()["status"].to_list() == ["failed"]
    wanted = raw(torch.tensor([example.prompt for example in task[:32]])).logits[:, -1].log_softmax(-1)[:, 3]
    close(patchlens.show("last").frame()["value"], wanted.detach())


def test_matrix_products_of_fewer_digits_pass_the_audit(lab, monkeypatch):
    """As with TF32 on a GPU: float32 factors keep 10 bits, after a jitter that stands for another order of sums."""
    right = torch.nn.functional.linear

    def coarse(x):
        jittered = x * (1 + 1e-6 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0)))
        return (jittered.view(torch.int32) & -(2**13)).view(torch.float32) if x.dtype == torch.float32 else x

    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, *rest: right(coarse(x), *rest))
    assert 3e-4 < lab.run("patching", task=ROWS).info["audit_error"] < 0.1


FAULTS = {
    "zeroed": lambda right: lambda *arguments: right(*arguments) * 0,
    "weakened": lambda right: lambda *arguments: right(*arguments) * 0.7,
    "scale doubled": lambda right: lambda *a: right(*a[:5], a[5] * 2, *a[6:]),
    "scale 2% off": lambda right: lambda *a: right(*a[:5], a[5] * 1.02, *a[6:]),
}


def assert_the_audit_tells_faults_from_rounding(model, task, monkeypatch, is_too_noisy=False):
    def run():
        return patchlens.run("patching", model, task, params={"positions": "last", "layers": "1,2"})

    if is_too_noisy:
        with pytest.raises(PatchlensError, match="its results would be noise"):
            run()
    else:
        assert run().status == "done"
    for kernel in (attention.VariantAttention, attention.TrieAttention):
        for plant in FAULTS.values():
            with monkeypatch.context() as patch, pytest.raises(PatchlensError, match="The audit failed"):
                patch.setattr(kernel, "__call__", plant(kernel.__call__))
                run()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_planted_faults_fail_the_audit(tiny, dtype, monkeypatch):
    task = [Example(str(i), [0, 5 + i, 9, 33], 3, 4, [0, 50 + i, 9, 33]) for i in range(2)]
    assert_the_audit_tells_faults_from_rounding(patchlens.load(tiny, dtype=dtype), task, monkeypatch)


@pytest.mark.hub
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"])
def test_planted_faults_fail_the_audit_on_real_models(name, dtype, monkeypatch):
    task = list(patchlens.Registry().task("ioi", {"n": 1}).examples())
    is_too_noisy = "pythia" in name and dtype == "bfloat16"
    assert_the_audit_tells_faults_from_rounding(patchlens.load(name, dtype=dtype), task, monkeypatch, is_too_noisy)


def test_a_fault_of_half_precision_alone_fails_the_audit(lab, monkeypatch):
    right = attention.VariantAttention.__call__

    def broken(self, layer, q, *rest):
        return right(self, layer, q, *rest) * (0.7 if q.dtype == torch.bfloat16 else 1)

    monkeypatch.setattr(attention.VariantAttention, "__call__", broken)
    with pytest.raises(PatchlensError, match="The audit failed"):
        lab.run("patching", task=ROWS, model_options={"dtype": "bfloat16"})


@pytest.mark.hub
def test_pythia_in_half_precision():
    name, options = "EleutherAI/pythia-70m", {"params": {"positions": "last"}, "task_options": {"n": 2}}
    with pytest.raises(PatchlensError, match="In bfloat16.*would be noise"):
        patchlens.run("patching", name, "ioi", model_options={"dtype": "bfloat16", "replay": False}, **options)
    for method in ("logit-lens", "logit-attribution", "attention"):
        with pytest.raises(PatchlensError, match="In bfloat16.*would be noise"):
            patchlens.run(method, name, "ioi", model_options={"dtype": "bfloat16"}, task_options={"n": 3})
    half, full = (
        patchlens.run(
            "evaluate",
            name,
            "ioi",
            params={"metric": "logit_diff"},
            model_options={"dtype": dtype},
            task_options={"n": 3},
        )
        for dtype in ("float16", "float32")
    )
    assert (half.frame()["value"] - full.frame()["value"]).abs().max() <= 2 * half.info["audit_error"]  # Two logits.
    fast, plain = (
        patchlens.run("patching", name, "ioi", model_options={"dtype": "float16", "replay": replay}, **options)
        for replay in (True, False)
    )
    close(fast.frame()["value"], plain.frame()["value"], 0.01)


@pytest.mark.parametrize("method", ["attribution", "generate", "path-patching", "logit-lens"])
def test_other_methods_measure_their_noise_and_say_so(lab, method, capsys):
    task = [Example("a", [5, 9, 33], 3, 4, [6, 9, 33]), Example("b", [5, 9, 33, 2], 3, 4, [5, 9, 34, 2])]
    run = lab.run(method, task=task, model_options={"dtype": "bfloat16"})
    assert 1e-3 < run.info["audit_error"] < 0.5
    assert f"rounding moved a logit by up to {run.info['audit_error']:.2g}" in capsys.readouterr().err
