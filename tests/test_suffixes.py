"""Gradients and generation through replay, against passes that were written independently."""

import random
from dataclasses import replace

import pytest
import torch

import by_hand
import patchlens
from patchlens import Activations, Edit, Example, Read
from support import FAMILIES, close, family_model, spying
from test_replay import SITES, random_prompts


def answered(rng, model, count=4):
    prompts, twins = random_prompts(rng, model, count)
    return model.tokenize(Example(str(i), p.tokens, 3 + i, 9) for i, p in enumerate(prompts)), twins


def gathered(model, prompts, reads, edits=()):
    """For each example: its metric, and for each read its activations and gradients."""
    found = {}
    for block in model.gradients(prompts, reads, "logit_diff", edits):
        for i, e in enumerate(block.examples):
            found[e] = (
                block.metric[i],
                [(x.of(i), g.of(i)) for x, g in zip(block.activations, block.gradients, strict=True)],
            )
    return [found[e] for e in range(len(prompts))]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["llama3", "gpt2"])
def test_gradients_equal_those_of_passes_by_hand(name, seed, monkeypatch):
    raw, rng = family_model(name), random.Random(seed)
    model = patchlens.load(raw, replay=seed > 0)
    if seed == 3:
        monkeypatch.setattr("patchlens.engine.budget._CPU_BYTES", 2**17)
    prompts, _ = answered(rng, model)
    at = [sorted(rng.sample(range(1, len(prompt.tokens)), 2)) for prompt in prompts]
    sites = rng.sample(SITES, 3) if seed == 2 else SITES
    edit = Edit("mlp_out", 0, at=-2, value=0.3, add=True)
    found = gathered(model, prompts, [Read(site, at) for site in sites], [edit])
    for prompt, positions, (metric, by_read) in zip(prompts, at, found, strict=True):
        seen = {}

        def watch(site, layer, x, seen=seen):
            if (site, layer) == ("mlp_out", 0):
                x = x + 0.3 * (torch.arange(len(x)) == len(x) - 2)[:, None]
            seen[site, layer] = x.clone()
            return seen[site, layer]

        logits = by_hand.forward(raw, prompt.tokens, watch)[-1]
        value = logits[prompt.answer] - logits[9]
        wanted = dict(zip(seen, torch.autograd.grad(value, list(seen.values())), strict=True))
        close(metric, value.detach())
        for site, ours in zip(sites, by_read, strict=True):
            for mine, theirs in zip(ours, (seen, wanted), strict=True):
                close(
                    mine, torch.stack([theirs[site, layer][positions].detach() for layer in model.layers(site)]), 1e-3
                )


@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_equal_plain_passes_and_finite_differences_in_every_family(name):
    fast, plain = (patchlens.load(family_model(name), replay=replay) for replay in (True, False))
    rng, generator = random.Random(name), torch.Generator().manual_seed(0)
    prompts = fast.tokenize(Example(str(n), [rng.randrange(2, 200) for _ in range(n)], 3, 4) for n in (9, 7))
    at = [range(len(prompt.tokens) - 3, len(prompt.tokens)) for prompt in prompts]
    reads = [Read(site, at, fast.layers(site)[-1] // 2) for site in fast.sites]
    (ours,), theirs = fast.gradients(prompts, reads, "logit_diff"), gathered(plain, prompts, reads)
    for number, gradient in enumerate(ours.gradients):
        for e in range(2):
            close(gradient.of(e), theirs[e][1][number][1], 1e-3)
        noise = torch.randn(gradient.values.shape, generator=generator) * (gradient.values != 0)
        step = 0.01 * (gradient.values / gradient.values.norm() + noise / noise.numel() ** 0.5)
        edits = [
            Edit(gradient.site, *gradient.layers, at=at, value=replace(gradient, values=s), add=True)
            for s in (step, -step)
        ]
        up, down = fast.sweep(prompts, edits, "logit_diff").values.sum(0)
        assert float(up - down) / 2 == pytest.approx(float((gradient.values * step).sum()), rel=0.02), gradient.site


def tokens_through(model):
    seen = []
    return seen, spying(model.adapter.layers[1].mlp, lambda x: seen.append(x.shape[1]))


def test_gradients_touch_only_the_tokens_from_the_first_that_is_read():
    model = patchlens.load(family_model("llama3"))
    prompts = model.tokenize(Example(str(i), [*range(2, 32), *[40 + i] * (2 + i)], 3, 4) for i in range(2))
    seen, hook = tokens_through(model)
    with hook:
        list(model.gradients(prompts, [Read("z", [[30], [30]])], "logit_diff"))
    assert seen == [30, 2 + 3]


@pytest.mark.parametrize("name", FAMILIES)
def test_generation_equals_transformers_in_every_family(name, monkeypatch):
    """The prompts differ in length, outgrow any window, end at different steps, and fill several batches."""
    monkeypatch.setattr("patchlens.engine.budget._CPU_BYTES", 2**15)
    raw, rng = family_model(name), random.Random(name)
    model = patchlens.load(raw)
    prompts, _ = random_prompts(rng, model, count=6)
    wanted = []
    for prompt in prompts:
        tokens = list(prompt.tokens)
        for _ in range(6):
            tokens.append(int(raw(torch.tensor([tokens])).logits[0, -1].argmax()))
        wanted.append(tokens[-6:])
    end = wanted[0][2]
    model.adapter.end_tokens = [end]
    cut = [tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in wanted]
    assert [list(one.tokens) for one in model.generate(prompts, 6)] == cut


@pytest.mark.parametrize("site", SITES)
def test_edits_of_generated_tokens_equal_those_on_the_plain_executor(site):
    fast, plain = (patchlens.load(family_model("llama3"), replay=replay) for replay in (True, False))
    prompts, twins = random_prompts(random.Random(site), fast)
    layer = fast.layers(site)[-1] // 2
    edits = [
        Edit(site, layer, at="prompt", value=twins),
        Edit(
            site, layer, at="generated", value=lambda x, context: x * torch.rand(x.shape, generator=context.generator)
        ),
        Edit("mlp_out", 0, at="all", value=Activations(torch.full((1, 1, 1, 32), 0.2), "mlp_out", [0]), add=True),
    ]
    ours, theirs = ([one.tokens for one in model.generate(prompts, 5, edits)] for model in (fast, plain))
    assert ours == theirs != [one.tokens for one in fast.generate(prompts, 5)]


def test_generation_computes_each_token_once_however_long_the_prompts():
    model, rng = patchlens.load(family_model("llama3")), random.Random(0)
    model.adapter.end_tokens = []
    prompts = [[10 + i, *(rng.randrange(200) for _ in range(639))] for i in range(8)]
    seen, hook = tokens_through(model)
    with hook:
        model.generate(prompts, 4)
    assert sum(seen) == 8 * (640 + 3)


def test_attention_is_skipped_where_all_of_its_output_is_overwritten():
    model = patchlens.load(family_model("llama3"))
    prompts, twins = random_prompts(random.Random(0), model)
    variants, held, seen = model.each(Edit("z", value=twins)), [Edit("z", value=prompts)], []
    with spying(model.adapter.layers[2].self_attn.q_proj, lambda x: seen.append(x.shape[1])):
        ours = model.sweep(prompts, variants, "kl", held).values
    assert max(seen) <= sum(len(prompt.tokens) for prompt in prompts) < len(prompts) * len(variants)
    close(ours, patchlens.load(family_model("llama3"), replay=False).sweep(prompts, variants, "kl", held).values, 1e-3)


def test_running_out_of_memory_shrinks_one_call_only():
    model = patchlens.load(family_model("llama3"))
    prompts, _ = answered(random.Random(0), model)
    reads = [Read("z", "all")]
    wanted = gathered(model, prompts, reads)

    def squeeze(x):
        if x.shape[1] > 12:
            raise RuntimeError("MPS backend out of memory")

    with spying(model.adapter.layers[2], squeeze):
        for (_, [(_, ours)]), (_, [(_, theirs)]) in zip(gathered(model, prompts, reads), wanted, strict=True):
            close(ours, theirs)
    sizes, hook = tokens_through(model)
    with hook:
        gathered(model, prompts, reads)
    assert sizes == [sum(len(prompt.tokens) for prompt in prompts)]


def test_a_metric_that_runs_the_model_does_not_undo_the_shrinking():
    model = patchlens.load(family_model("llama3"))

    def greedy(output):
        output.model.logits([[3]])
        raise MemoryError

    with pytest.raises(patchlens.PatchlensError, match="Out of memory"):
        list(model.gradients([[3, 4]], [Read("z")], patchlens.Metric("greedy", greedy)))
