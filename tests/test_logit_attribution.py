"""The shares of `logit-attribution` are each computed, and add up."""

import pytest
import torch

import patchlens
from patchlens import Example, PatchlensError
from patchlens.testing import ROWS, tiny_model, tiny_tokenizer
from support import caught, close

TOKENS = [3, 17, 9, 44, 5, 81, 23, 7, 61]


@pytest.mark.parametrize("kind, scale", [("llama", 1), ("granite", 0.5), ("olmo2", None)])
def test_attn_bias_is_the_share_of_the_bias(kind, scale):
    raw = tiny_model(kind, attention_bias=True, **({"residual_multiplier": scale} if kind == "granite" else {}))
    bias = torch.stack([layer.self_attn.o_proj.bias for layer in raw.model.layers]).detach()
    if scale is None:  # The norm after attention.
        gains = torch.stack([layer.post_attention_layernorm.weight for layer in raw.model.layers]).detach()
        scale = gains / caught(raw, TOKENS, "post_attention_layernorm")[:, -1].square().mean(-1, keepdim=True).sqrt()
    final = caught(raw, TOKENS, "", output=True)[-1, -1]
    direction = (raw.lm_head.weight[5] * raw.model.norm.weight).detach() / final.square().mean().sqrt()
    shares = patchlens.run("logit-attribution", raw, [Example("a", TOKENS, 5)]).frame()
    close(shares.filter(site="attn_bias").sort("layer")["share"], (bias * scale) @ direction)
    assert shares["share"].sum() == pytest.approx(
        float(raw(torch.tensor([TOKENS])).logits[0, -1, 5].detach()), rel=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_shares_that_do_not_add_up_are_refused(dtype, monkeypatch):
    raw = tiny_model().to(dtype)
    model = patchlens.load(raw, tokenizer=tiny_tokenizer())
    assert not patchlens.run("logit-attribution", model, ROWS).frame().filter(site="attn_bias")["share"].abs().max()
    monkeypatch.setattr(model.adapter, "refresh", lambda: None)  # The adapter's own checks would refuse it first.
    raw.model.layers[1].self_attn.o_proj.register_forward_hook(lambda _, __, out: out * 1.2)
    with pytest.raises(PatchlensError, match="The shares of example .* add up to"):
        patchlens.run("logit-attribution", model, ROWS)


def test_a_difference_is_split_where_the_answers_part(tiny):
    rows = [{"prompt": "The capital is", "answer": "of Paris", "wrong_answer": "of Rome"}]
    shares = patchlens.run("logit-attribution", tiny, rows, params={"difference": True}).frame()["share"]
    model = patchlens.load(tiny)
    paris, rome = (model.adapter.tokenizer.encode(word)[-1] for word in (" Paris", " Rome"))
    logits = model.logits("The capital is of")[0]
    assert shares.sum() == pytest.approx(float(logits[paris] - logits[rome]), abs=1e-4)


def test_repeated_rows_do_not_shrink_the_error(tiny):
    once, thrice = (
        patchlens.run("logit-attribution", tiny, rows).frame("logit_attribution_summary").sort("site", "layer", "head")
        for rows in (ROWS, ROWS * 3)
    )
    close(thrice["stderr"], once["stderr"])


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("count", [3, 300])
def test_few_parts_and_many_add_up_to_the_norm_of_their_sum(kind, count):
    model = patchlens.load(tiny_model(kind))
    parts = torch.randn(2, count, 32, generator=torch.Generator().manual_seed(0))
    whole, norm = parts.sum(1, keepdim=True), model.adapter.final_norm
    close(model.normalize(parts, whole).sum(1, keepdim=True), (norm(whole) - norm(torch.zeros(32))).detach())
