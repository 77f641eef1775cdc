"""A site is right, or it is not offered."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from transformers import AttentionInterface

import patchlens
from patchlens import Edit, Family, PatchlensError, Read, Site, verify
from patchlens.engine.checks.checks import check_adapter
from patchlens.testing import save_tiny_model, tiny_model
from patchlens_models.families import FAMILIES as KNOWN
from patchlens_models.hf_adapter import HuggingFaceAdapter
from support import FAMILIES, caught, close, family_model

TOKENS = [3, 17, 9, 44, 5, 81, 23, 7, 61]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def read(model, site):
    return model.read([TOKENS], site, "all").values[0]


def own_logits(raw):
    return raw(torch.tensor([TOKENS]), use_cache=False).logits[0, -1].detach()


def test_glm4s_resid_mid_is_what_its_mlp_reads():
    raw = family_model("glm4")
    close(read(patchlens.load(raw), "resid_mid"), caught(raw, TOKENS, "post_attention_layernorm"))


@pytest.mark.parametrize("site", ["q", "k"])
def test_olmo3s_queries_and_keys_come_after_their_norm(site):
    raw = family_model("olmo3")
    close(read(patchlens.load(raw), site).flatten(2), caught(raw, TOKENS, f"self_attn.{site}_norm", output=True))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    "name, family, wrong",
    [
        ("glm4", Family("glm4", attention_norm="post_attention_layernorm"), {"resid_mid", "attn_out", "result"}),
        ("qwen3", Family("qwen3"), {"q", "k"}),
        ("llama2", Family("llama", mlp_down="mlp.up_proj", out="self_attn.q_proj"), {"result"}),
    ],
)
def test_a_wrong_layout_loses_its_wrong_sites(name, family, wrong, dtype):
    adapter = verify(HuggingFaceAdapter(copy.deepcopy(family_model(name)).to(dtype), family))
    assert wrong <= adapter.withdrawn.keys()
    assert not wrong & adapter.sites.keys()
    assert "resid_post" in adapter.sites


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("site", ["q", "k", "v", "z", "pattern", "result", "attn_out", "resid_mid", "mlp_out"])
def test_a_site_that_is_off_by_one_percent_fails_in_every_dtype(site, dtype, monkeypatch):
    adapter = HuggingFaceAdapter(copy.deepcopy(family_model("llama3")).to(dtype), KNOWN[0])
    right = patchlens.Tap.__call__

    def shown_too_large(tap, name, layer, x):
        return right(tap, name, layer, x * 1.01) / 1.01 if name == site else right(tap, name, layer, x)

    monkeypatch.setattr(patchlens.Tap, "__call__", shown_too_large)
    assert any(check.problem and site in check.sites for check in check_adapter(adapter))


def test_a_wrong_neuron_count_and_a_wrong_bias_are_found():
    adapter = patchlens.load(family_model("gpt2")).adapter
    adapter.sites["mlp_post"] = Site((2,), "neuron")
    adapter.attention_bias = lambda layer, z: z.new_zeros(*z.shape[:-2], 32)
    assert verify(adapter, quick=True).withdrawn.keys() == {"mlp_post", "result"}


def test_an_unknown_architecture_gets_the_layout_that_is_right():
    from patchlens_models.hf_layouts import adapt

    others = {family.name: family for family in KNOWN if family.name != "olmo3"}
    adapter = adapt(family_model("olmo3"), others)
    assert replace(adapter.family, name="olmo3") in KNOWN
    assert (len(adapter.sites), adapter.replay_limit) == (13, 5)  # Replay stops at the window.


def test_transformer_lens_offers_no_queries_from_before_their_norm():
    model = patchlens.load("tl:" + save_tiny_model("qwen", "qwen3"))
    assert model.adapter.withdrawn.keys() == {"q", "k"}


def test_a_known_family_that_attends_ahead_runs_plain_passes():
    raw = tiny_model(is_causal=False)
    raw.save_pretrained("ahead")
    model = patchlens.load("ahead")
    assert not model.adapter.replay_limit and "pattern" not in model.sites
    close(model.logits([TOKENS, TOKENS[:4]])[0], own_logits(raw))


def test_a_setting_that_the_model_ignores_does_not_reach_the_lens():
    with pytest.raises(PatchlensError, match="lens equals the output failed"):
        patchlens.load(save_tiny_model("capped", final_logit_softcapping=2.0))


def hook_on_the_output_projection(raw):
    raw.model.layers[1].self_attn.o_proj.register_forward_hook(lambda _, __, out: out * 2)


def hook_on_a_layer(raw):
    raw.model.layers[1].register_forward_hook(lambda _, __, out: out + 1)


def a_projection_that_is_not_linear(raw):
    attention = raw.model.layers[1].self_attn
    attention.o_proj = nn.Sequential(attention.o_proj, nn.Tanh())


def another_mlp(raw):
    raw.model.layers[1].mlp = nn.Sequential(nn.Linear(32, 32), nn.ReLU())


def one_layer_less(raw):
    del raw.model.layers[1]


def attention_of_its_own(raw):
    def halved(*args, **kwargs):
        return AttentionInterface()["sdpa"](*args, **kwargs)[0] / 2, None

    AttentionInterface.register("halved", halved)
    raw.set_attn_implementation("halved")


@pytest.mark.parametrize(
    "change, lost, kept",
    [
        (hook_on_the_output_projection, "result", "attn_out"),
        (hook_on_a_layer, "mlp_out", "result"),
        (a_projection_that_is_not_linear, "result", "z"),
        (another_mlp, "mlp_post", "resid_post"),
        (one_layer_less, "pattern", "z"),
        (attention_of_its_own, "pattern", "resid_post"),
    ],
)
def test_a_users_changes_are_honoured_and_cost_the_sites_that_they_break(change, lost, kept):
    raw = tiny_model()
    change(raw)
    model = patchlens.load(raw)
    assert lost not in model.sites and kept in model.sites
    close(model.logits([TOKENS, TOKENS[:4]])[0], own_logits(raw))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FAMILIES)
def test_writing_back_what_is_there_changes_no_bit(name, dtype):
    kind, settings = FAMILIES[name]
    odd_scale = {"residual_multiplier": 0.22} if kind == "granite" else {}
    model = patchlens.load(tiny_model(kind, **settings | odd_scale).to(dtype), replay=False)
    assert_written_back(model)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_writing_back_changes_no_bit_in_transformer_lens(tiny, dtype):
    model = patchlens.load(f"tl:{tiny}", dtype=dtype)
    assert len(model.sites) == 13
    assert_written_back(model)


def assert_written_back(model):
    def final(edits):
        return model.read([TOKENS], "resid_post", "all", edits=edits).values

    intact = final([])
    for site in model.sites:
        for at in ["all"] if site == "pattern" else ["all", "last"]:  # One row of a pattern is another product.
            assert final([Edit(site, at=at, value=model.read([TOKENS], site, at))]).equal(intact), (site, at)
        assert final([Edit(site, at="all", add=True, value=0.0)]).equal(intact), site


def test_results_past_float16s_range_stay_finite():
    """Two heads write the same large vector with opposite signs, so the model itself stays in range."""
    raw = tiny_model(num_key_value_heads=1)
    attention = raw.model.layers[0].self_attn
    with torch.no_grad():
        attention.q_proj.weight.zero_()
        attention.v_proj.weight.mul_(500)
        out = attention.o_proj.weight.view(32, 4, 8)
        out[:, 0] *= 1000
        out[:, 1] = -out[:, 0]
    model = patchlens.load(raw.half(), replay=False)
    z, result = (x.values[0, 0] for x in model.read_many([TOKENS], [Read("z", "all"), Read("result", "all")]))
    assert result.abs().max() > torch.finfo(torch.float16).max
    close(result, torch.einsum("phd,mhd->phm", z, attention.o_proj.weight.detach().float().view(32, 4, 8)))
