"""Replay against forward passes that were written independently."""

import random

import pytest
import torch

import by_hand
import patchlens
from patchlens import Edit, PatchlensError, Read
from patchlens.engine.passes import kernels
from patchlens.engine.replay import attention
from patchlens.engine.scheduling import executor
from support import FAMILIES, close, family_model, spying

SITES = [
    "embed",
    "resid_pre",
    "resid_mid",
    "resid_post",
    "attn_out",
    "mlp_out",
    "mlp_post",
    "q",
    "k",
    "v",
    "z",
    "pattern",
    "result",
]


def random_prompts(rng, model, count=4, longest=9):
    """Prompts that share random prefixes, each with a twin that differs in one token."""
    stem, prompts, twins = [rng.randrange(2, 200) for _ in range(longest)], [], []
    for _ in range(count):
        tokens = stem[: rng.randrange(longest)] + [rng.randrange(2, 200) for _ in range(rng.randrange(4))]
        tokens += stem[len(tokens) : 3]
        prompts.append(tokens)
        twins.append([*tokens[: (i := rng.randrange(len(tokens)))], 201, *tokens[i + 1 :]])
    return model.tokenize(prompts), model.tokenize(twins)


def random_edit(rng, model, site, prompts, twins, caches):
    """An edit, and for each example the same thing as writes by hand."""
    layers = model.layers(site)
    layers = layers if rng.random() < 0.2 else [rng.choice(layers)]
    shape, kind = model.site(site), rng.choice(["twin", "twin", "constant", "add", "function"])
    unit = rng.randrange(shape.shape[0]) if shape.unit and rng.random() < 0.8 else None
    at = rng.choice(["last", "all", -2, 1, [rng.sample(range(len(p.tokens)), rng.randrange(3)) for p in prompts]])
    constant = torch.randn(shape.shape, generator=torch.Generator().manual_seed(rng.randrange(999))) * 0.5
    value = {"twin": twins, "function": lambda x, _: 0.3 - x}.get(kind, constant)
    only = rng.choice([None, None, [0, 2]])
    named = {shape.unit: unit} if shape.unit else {}
    edit = Edit(
        site, layers[0] if len(layers) == 1 else None, **named, at=at, value=value, add=kind == "add", only=only
    )
    writes = []
    for e, prompt in enumerate(prompts):
        positions = list(at[e] if isinstance(at, list) else prompt.positions(at)) if only is None or e in only else []
        mine, part = [], constant if unit is None else constant[unit]
        for layer in layers:
            theirs = caches[e][site, layer][positions]
            new = {"twin": theirs if unit is None else theirs[:, unit], "add": lambda x, p=part: x + p}
            mine.append((site, layer, positions, unit, (new | {"function": lambda x: 0.3 - x}).get(kind, part)))
        writes.append(mine)
    return edit, writes


def compare_by_hand(raw, model, seed, sites=SITES, longest=9):
    rng = random.Random(seed)
    prompts, twins = random_prompts(rng, model, longest=longest)
    caches = [by_hand.run(raw, twin.tokens)[1] for twin in twins]

    def some(names):
        return [random_edit(rng, model, site, prompts, twins, caches) for site in names]

    base = some(rng.sample(SITES, rng.randrange(3)))
    variants = [some([site, *rng.sample(SITES, rng.choice([0, 0, 2]))]) for site in sites]
    site = rng.choice(SITES)
    reads = [Read("resid_post", "last", [model.n_layers - 1]), Read(site, rng.choice(["all", 1, "last"]))]
    found = model.read_variants(prompts, [[e for e, _ in v] for v in variants], reads, [e for e, _ in base])
    for variant, (final, other) in zip([[], *variants], found, strict=True):
        for e, prompt in enumerate(prompts):
            logits, cache = by_hand.run(raw, prompt.tokens, [w for _, writes in base + variant for w in writes[e]])
            close(model.unembed(final.values[e, 0, 0]), logits[-1])
            wanted = torch.stack([cache[site, layer][list(other.positions[e])] for layer in other.layers])
            close(other.of(e)[..., : wanted.shape[-1]], wanted, 1e-3)


@pytest.mark.parametrize("name", ["llama3", "gpt2"])
def test_the_passes_by_hand_equal_hugging_faces_own(name):
    raw, tokens = family_model(name), [5, 9, 33, 2, 71]
    close(by_hand.run(raw, tokens)[0], raw(torch.tensor([tokens])).logits[0].detach(), 1e-5)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", ["llama3", "gpt2"])
def test_random_edits_at_every_site(name, seed):
    model = patchlens.load(family_model(name), replay=seed > 1)
    model.budget.most_tokens = [None, 7, 40][seed % 3]
    with model.sharing():
        compare_by_hand(family_model(name), model, seed)


def test_long_prompts_small_tiles_and_a_crowded_pool(monkeypatch):
    monkeypatch.setattr(executor, "_POOL_TOKENS", 150)
    monkeypatch.setattr("patchlens.engine.budget._CPU_BYTES", 2**18)
    monkeypatch.setattr(attention, "_TILE_QUERIES", {"cpu": 50})
    monkeypatch.setattr(kernels, "_SMALLEST", 1)
    model = patchlens.load(family_model("llama3"))
    with model.sharing():
        for seed in range(3):
            compare_by_hand(family_model("llama3"), model, seed, ["z", "k", "embed"], longest=200)


@pytest.mark.parametrize("name", FAMILIES)
def test_replay_equals_plain_passes_in_every_family(name):
    """Plain passes use Hugging Face's own masks, and the prompts are longer than any window."""
    fast, plain = (patchlens.load(family_model(name), replay=replay) for replay in (True, False))
    rng = random.Random(name)
    prompts, twins = random_prompts(rng, fast, longest=14)
    variants = [
        Edit(site, fast.layers(site)[-1] // 2, at=at, value=twins) for site in fast.sites for at in ("all", -2, "last")
    ]
    reads = [Read("resid_post", "all"), Read("pattern")]
    for ours, theirs in zip(
        *(m.read_variants(prompts, variants, reads, [Edit("z", 0, 1, at=2)]) for m in (fast, plain)), strict=True
    ):
        close(ours[0].values, theirs[0].values)
        close(ours[1].values, theirs[1].values)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_every_site_on_real_models(name):
    model = patchlens.load(name, device="cpu")
    shared = "When Mary and John went to the store, "
    prompts = model.tokenize([shared + "John gave a drink to", shared + "it began"])
    twins = model.tokenize([shared + "Mary gave a drink to", shared + "we began"])
    raw, layer = model.adapter.module, {site: 0 if site == "embed" else 5 for site in SITES}
    unit = {site: 2 if model.site(site).unit else None for site in SITES}
    variants = [Edit(site, units=[(layer[site], unit[site])], at="all", value=twins) for site in SITES]
    found = model.read_variants(prompts, variants, [Read("resid_post", "last", [model.n_layers - 1])])[1:]
    cache = by_hand.run(raw, twins[0].tokens)[1]
    for site, (final,) in zip(SITES, found, strict=True):
        theirs = cache[site, layer[site]]
        write = site, layer[site], range(len(theirs)), unit[site], theirs if unit[site] is None else theirs[:, 2]
        close(model.unembed(final.values[0, 0, 0]), by_hand.run(raw, prompts[0].tokens, [write])[0][-1])


def tokens_through(model, layer):
    seen = []
    return seen, spying(model.adapter.layers[layer], lambda x: seen.append(x.shape[1]))


def test_only_what_an_edit_can_change_is_computed():
    model = patchlens.load(family_model("llama3"))
    clean, corrupt = model.tokenize([[*range(2, 32), 40, 41, 42]]), model.tokenize([[*range(2, 32), 50, 41, 42]])
    model.logits(clean)
    (low, hook), (top, other) = tokens_through(model, 1), tokens_through(model, 2)
    with hook, other:
        model.sweep(corrupt, model.each(Edit("z", at="all", value=clean)), "kl")
        # One whole prompt, the 3 tokens in which each differs, 3 for each variant that has joined, and 1 for kl.
        assert low == [33, 3, 3, 3 * 8, 1]
        assert top == [33, 3, 3, 3 * 12, 1]
        top.clear()
        model.read(clean, "z", layers=[1])
        assert not top


def test_batches_shrink_after_running_out_of_memory():
    model = patchlens.load(family_model("llama3"))
    prompts, edits = model.tokenize([[3, 4, 5, 6], [3, 4, 9]]), model.each(Edit("z", at="all"))
    wanted, room = model.sweep(prompts, edits, "kl").values, [12]

    def squeeze(x):
        if x.shape[1] > room[0]:
            raise torch.OutOfMemoryError

    with spying(model.adapter.layers[2], squeeze):
        close(model.sweep(prompts, edits, "kl").values, wanted)
        room[0] = 0
        with pytest.raises(PatchlensError, match="Out of memory"):
            model.sweep(prompts, edits, "kl")


def test_the_audit_catches_a_wrong_replay(lab, monkeypatch):
    assert 0 <= lab.run("patching", task=patchlens.testing.ROWS).info["audit_error"] < 1e-3
    right = attention.VariantAttention.__call__
    monkeypatch.setattr(attention.VariantAttention, "__call__", lambda *args: right(*args) * 1.05)
    with pytest.raises(PatchlensError, match="audit failed"):
        lab.run("patching", task=patchlens.testing.ROWS, force=True)


def test_one_pass_over_one_prompt_is_a_plain_pass(lab, monkeypatch):
    rows = [row | {"answer": " " + row["answer"], "wrong_answer": None} for row in patchlens.testing.ROWS]
    several = lab.run("evaluate", task=rows)
    monkeypatch.setattr(attention.TrieAttention, "__call__", None)
    one = lab.run("evaluate", task=rows[:1])
    assert one.info["audit_error"] is None and several.info["audit_error"] is not None
    close(one.frame()["value"], several.frame()["value"][:1])


def test_an_edit_functions_randomness_does_not_depend_on_batching():
    raw = family_model("llama3")
    noise = Edit("resid_mid", at="all", value=lambda x, context: x + torch.randn(x.shape, generator=context.generator))
    model, plain = patchlens.load(raw), patchlens.load(raw, replay=False)
    prompts = model.tokenize([[3, 4, 5, 6], [3, 4, 5, 6], [3, 4, 9]])
    together = model.logits(prompts, [noise])
    close(together, torch.cat([plain.logits(prompt, [noise]) for prompt in prompts]))
    assert not torch.allclose(together[0], together[1])


def test_the_cpu_kernel_and_its_gradients_equal_torchs():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 100, 96), (128, 96), (128,))]
    ours, theirs = (f(*inputs) for f in (patchlens.linear, torch.nn.functional.linear))
    close(ours.detach(), theirs.detach(), 1e-5)
    for a, b in zip(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (ours, theirs)), strict=True):
        close(a, b)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype, share", [("float32", 1e-3), ("bfloat16", 0.15)])
def test_cuda_equals_the_cpu(tiny, model, dtype, share):
    prompts, twins = random_prompts(random.Random(0), model, longest=200)
    edits = [edit for site in ("z", "pattern", "result", "k") for edit in model.each(Edit(site, at="all", value=twins))]
    reads = [Read("resid_post", "last", [2])]
    on_gpu = patchlens.load(tiny, device="cuda", dtype=dtype)
    for (ours,), (theirs,) in zip(*(m.read_variants(prompts, edits, reads) for m in (on_gpu, model)), strict=True):
        close(on_gpu.unembed(ours.values), model.unembed(theirs.values), share)
