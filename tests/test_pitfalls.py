"""Ways to be silently wrong. See also test_runs (stale results), test_tasks (generators) and test_probing (leaks)."""

import copy

import pytest
import torch

import patchlens
from patchlens import Edit, Example, PatchlensError, Read
from patchlens.testing import ROWS, check_adapter, save_tiny_model, tiny_model, tiny_tokenizer
from support import FAMILIES, close, family_model

TOKENS = [5, 9, 33, 2, 71, 8, 40, 41, 17, 3, 99, 12]
each_family = pytest.mark.parametrize("name", FAMILIES)


def own_logits(raw, tokens):
    with torch.no_grad():
        return raw(torch.tensor([tokens])).logits[0]


@each_family
def test_padding_and_sliding_windows(name):
    """The prompts are shorter and longer than the window of five, and come in two orders."""
    raw, prompts = family_model(name), [TOKENS[:3], TOKENS, TOKENS[4:], [7]]
    alone = torch.stack([own_logits(raw, tokens)[-1] for tokens in prompts])
    close(patchlens.load(raw).logits(prompts), alone)
    close(patchlens.load(raw).logits(prompts[::-1]), alone.flip(0))


def test_a_window_hides_what_lies_before_it():
    pattern = patchlens.load(family_model("gemma3")).read([TOKENS], "pattern").values[0, :, 0]
    assert (pattern[[0, 2], :, :-5] == 0).all()
    assert (pattern[1, :, :-5] > 0).all()


@pytest.mark.parametrize("start_token", [True, False])
def test_start_token(start_token):
    tokenizer = tiny_tokenizer(start_token=start_token)
    model = patchlens.load(family_model("llama2"), tokenizer=tokenizer)
    plain, marked = model.tokenize(
        [
            Example("a", "The capital of", spans={"noun": (4, 11)}),
            Example("b", "<s>The capital of", spans={"noun": (7, 14)}),
        ]
    )
    assert list(plain.tokens) == tokenizer("The capital of")["input_ids"]
    assert (plain.tokens.count(0), marked.tokens.count(0)) == (start_token, 1)
    for prompt in (plain, marked):
        assert model.token_texts(prompt.tokens[i] for i in prompt.positions("noun")) == [" capital"]


def test_a_chat_template_moves_spans_and_does_not_double_the_start_token():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "<s>User: {{ messages[0].content }}\nModel:\n\n"
    model = patchlens.load(family_model("llama2"), tokenizer=tokenizer, chat=True)
    (prompt,) = model.tokenize(Example("a", "The capital of", "The", spans={"noun": (4, 11)}))
    assert model.decode(prompt.tokens) == "<s>User: The capital of\nModel:\n"
    assert model.decode(prompt.tokens[i] for i in prompt.spans["noun"]) == " capital"
    assert model.decode(prompt.answer_tokens) == "The"


def test_unequal_pairs(lab, model):
    rows = [
        {
            **ROWS[0],
            "id": "odd",
            "corrupt_prompt": "We know that the capital of Italy is",
            "corrupt_span_subject": "Italy",
        }
    ]
    run = lab.run("patching", task=rows, params={"site": "resid_post", "positions": "last,subject"})
    assert run.frame().filter(position="subject")["token_index"].unique().to_list() == [7]
    assert run.frame("patching_summary").filter(position="last", layer=2)["effect"].item() == pytest.approx(1, abs=1e-4)
    for position in ("all", "each"):
        with pytest.raises(PatchlensError, match="'odd': the clean prompt has 6 tokens and the corrupt one 9"):
            lab.run("patching", task=rows, params={"positions": position})


@each_family
def test_grouped_queries(name):
    model = patchlens.load(family_model(name))
    groups = getattr(model.adapter.module.config, "num_key_value_heads", 4)
    assert [len(model.each(Edit(site, 0))) for site in ("q", "k", "v", "z", "pattern", "result")] == [
        4,
        groups,
        groups,
        4,
        4,
        4,
    ]
    silent = model.read([TOKENS], "z", edits=[Edit("v", 0, 1, at="all")]).values[0, 0, 0].abs().sum(-1) == 0
    assert silent.tolist() == [head // (4 // groups) == 1 for head in range(4)]


@each_family
def test_residual_identity(name):
    model = patchlens.load(family_model(name))
    names = ("resid_pre", "attn_out", "mlp_out", "resid_post", "result")
    pre, attention, mlp, post, result = (
        x.values[0] for x in model.read_many([TOKENS], [Read(s, "all") for s in names])
    )
    close(pre + attention + mlp, post)
    for layer, parts in enumerate(model.adapter.parts):
        bias = parts[model.adapter.family.out].bias
        close(result[layer].sum(1) + (0 if bias is None else bias.detach()), attention[layer])


@each_family
def test_lens(name):
    raw = family_model(name)
    model, shorter = patchlens.load(raw), copy.deepcopy(raw)
    residuals = model.read([TOKENS], "resid_post", "all").values[0]
    close(model.unembed(residuals[-1]), own_logits(raw, TOKENS))
    del patchlens.load(shorter).adapter.layers[1:]
    close(model.unembed(residuals[0]), own_logits(shorter, TOKENS))


@each_family
def test_dead_edits(name):
    model = patchlens.load(family_model(name))
    prompts = model.tokenize([TOKENS])
    for site in model.sites:
        layer, index = model.layers(site)[-1] // 2, 1 if model.site(site).unit else None
        own = model.read(prompts, site, "all")
        zeroed, kept = model.sweep(
            prompts, [Edit(site, units=[(layer, index)], at="all", value=v) for v in (0.0, own)], "kl"
        ).values[0]
        assert zeroed > 1e-6 > abs(kept), site


def test_half_precision(lab):
    half, full = (
        lab.run("patching", task=ROWS, params={"against": "knockout"}, model_options={"dtype": d})
        for d in ("bfloat16", "float32")
    )
    assert half.info["dtype"] == "bfloat16"
    assert half.info["audit_error"] > 100 * full.info["audit_error"]
    values = torch.tensor(half.frame()["value"].to_list())
    assert (values.bfloat16().float() != values).float().mean() > 0.9
    close(values, full.frame()["value"], 0.1)


def test_zero_gaps(lab, capsys):
    run = lab.run("patching", task=[{**row, "corrupt_prompt": row["prompt"]} for row in ROWS])
    assert run.frame("patching_summary")["effect"].null_count() == 12
    assert "give the same logit_diff at all" in capsys.readouterr().err


@each_family
def test_gradients(name):
    model = patchlens.load(family_model(name))
    prompts, generator = model.tokenize(Example("a", TOKENS[:7], 3, 4)), torch.Generator().manual_seed(0)
    (trace,) = model.trace(prompts, list(model.sites), "logit_diff")
    for site in model.sites:
        layer = model.layers(site)[-1] // 2
        gradient = trace.gradients[site, layer]
        step = (
            gradient / gradient.norm() + torch.randn(gradient.shape, generator=generator) / gradient.numel() ** 0.5
        ) * 0.01
        edits = [
            Edit(site, layer, at="all", value=patchlens.Activations(s[:, None], site, [layer]), add=True)
            for s in (step, -step)
        ]
        up, down = model.sweep(prompts, edits, "logit_diff").values[0]
        assert float(up - down) / 2 == pytest.approx(float((gradient * step).sum()), rel=0.02), site


@each_family
def test_leftovers(name):
    raw = copy.deepcopy(family_model(name)).train()

    def state():
        modules = [
            (m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in raw.modules()
        ]
        return (
            modules,
            raw.config._attn_implementation,
            [(p.requires_grad, p.grad, p._version) for p in raw.parameters()],
        )

    raw(torch.tensor([TOKENS]))
    before, model = state(), patchlens.load(raw)
    model.sweep([TOKENS], model.each(Edit("result")), "kl")
    list(model.trace(Example("a", TOKENS, 3), ["z"], "logprob"))
    with pytest.raises(ZeroDivisionError):
        model.logits([TOKENS], [Edit("z", 1, value=lambda x, _: 1 / 0)])
    assert state() == before


def test_a_live_models_changed_weights_are_seen():
    raw = copy.deepcopy(family_model("llama2"))
    model = patchlens.load(raw)
    model.logits([TOKENS])
    raw.model.layers[0].self_attn.v_proj.weight.data *= 2
    close(model.logits([TOKENS])[0], own_logits(raw, TOKENS)[-1])


def test_a_weight_or_hook_that_changes_within_a_run_is_seen():
    raw = copy.deepcopy(family_model("llama2"))
    model, projection = patchlens.load(raw), raw.model.layers[0].self_attn.v_proj
    with model.sharing(), torch.no_grad():
        for change in (
            lambda: None,
            lambda: projection.weight.mul_(2),
            lambda: projection.register_forward_hook(lambda *a: -a[2]),
        ):
            change()
            close(model.logits([TOKENS])[0], own_logits(raw, TOKENS)[-1])


def test_too_long(lab):
    short = save_tiny_model("short", max_position_embeddings=8)
    with pytest.raises(PatchlensError, match="Example '4' needs 9 tokens, and the model's context holds 8"):
        lab.run("evaluate", short, ROWS)


def test_rotations_that_depend_on_the_length_go_to_plain_passes():
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
        "factor": 4.0,
    }
    raw = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=8, max_position_embeddings=32)
    prompts = [TOKENS[:6], TOKENS]
    close(patchlens.load(raw).logits(prompts), torch.stack([own_logits(raw, tokens)[-1] for tokens in prompts]))
    close(patchlens.load(raw).logits(prompts[:1])[0], own_logits(raw, prompts[0])[-1])


@pytest.mark.parametrize(
    "kind, settings, replay, sites",
    [
        ("gemma", {}, True, {"z", "result"}),
        ("mixtral", {"num_local_experts": 2}, False, {"resid_post"}),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}, False, {"resid_post"}),
        ("gptj", {"rotary_dim": 4}, False, {"resid_post"}),
        ("cohere", {}, False, {"resid_post"}),
    ],
)
def test_other_architectures_are_verified_at_load(kind, settings, replay, sites):
    raw = tiny_model(kind, **settings)
    model = patchlens.load(raw)
    assert bool(model.adapter.replay_limit) == replay
    assert sites <= model.sites.keys()
    close(model.logits([TOKENS])[0], own_logits(raw, TOKENS)[-1])


@pytest.mark.parametrize("kind, settings", [("gptj", {"rotary_dim": 4}), ("llama", {})])
def test_a_model_that_fails_its_checks_is_refused(kind, settings):
    raw = tiny_model(kind, **settings)
    raw.lm_head.register_forward_hook(lambda _, __, logits: logits.flip(-1))
    with pytest.raises(PatchlensError, match="lens equals the output failed"):
        patchlens.load(raw)


def test_a_plugin_can_add_a_family():
    family = patchlens.Family("starcoder2", mlp_down="mlp.c_proj")
    model = check_adapter(tiny_model("starcoder2"), plugins=[family])
    assert model.adapter.family is family
    assert (len(model.sites), bool(model.adapter.replay_limit)) == (13, True)
