"""Edited forward passes of Llama and GPT-2, one prompt at a time, written without any of patchlens.

`change(site, layer, x)` gets each activation as [position, ...], and returns what goes on.
"""

import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb


def forward(model, tokens, change=lambda site, layer, x: x):
    """The logits at every position."""
    base, is_gpt2 = model.base_model, model.config.model_type == "gpt2"
    ids, positions, heads = torch.tensor(tokens), torch.arange(len(tokens)), model.config.num_attention_heads
    size = model.config.hidden_size // heads
    x = change("embed", 0, model.get_input_embeddings()(ids))
    x = x + base.wpe(positions) if is_gpt2 else x
    for i, block in enumerate(base.h if is_gpt2 else base.layers):
        x = change("resid_pre", i, x)
        if is_gpt2:
            attention, out_weight, bias = block.attn, block.attn.c_proj.weight, block.attn.c_proj.bias
            qkv = attention.c_attn(block.ln_1(x)).chunk(3, -1)
        else:
            attention, out_weight, bias = block.self_attn, block.self_attn.o_proj.weight.T, 0
            qkv = [part(block.input_layernorm(x)) for part in (attention.q_proj, attention.k_proj, attention.v_proj)]
        q, k, v = (change(name, i, y.reshape(len(x), -1, size)) for name, y in zip("qkv", qkv, strict=True))
        if not is_gpt2:
            cos, sin = base.rotary_emb(x, positions[None])
            q, k = apply_rotary_pos_emb(q, k, cos[0], sin[0])
        k, v = (y.repeat_interleave(heads // y.shape[1], 1) for y in (k, v))
        ahead = (positions > positions[:, None])[:, None]
        scores = torch.einsum("qhd,khd->qhk", q, k) * attention.scaling
        pattern = change("pattern", i, scores.masked_fill(ahead, -torch.inf).softmax(-1)).masked_fill(ahead, 0)
        z = change("z", i, torch.einsum("qhk,khd->qhd", pattern, v))
        result = change("result", i, torch.einsum("qhd,hdm->qhm", z, out_weight.reshape(heads, size, -1)))
        x = change("resid_mid", i, x + change("attn_out", i, result.sum(1) + bias))
        if is_gpt2:
            out = block.mlp.c_proj(change("mlp_post", i, block.mlp.act(block.mlp.c_fc(block.ln_2(x)))))
        else:
            y, mlp = block.post_attention_layernorm(x), block.mlp
            out = mlp.down_proj(change("mlp_post", i, mlp.act_fn(mlp.gate_proj(y)) * mlp.up_proj(y)))
        x = change("resid_post", i, x + change("mlp_out", i, out))
    return unembed(model, x)


def unembed(model, x):
    return model.lm_head((model.base_model.ln_f if model.config.model_type == "gpt2" else model.base_model.norm)(x))


@torch.no_grad()
def run(model, tokens, writes=()):
    """The logits and every activation. `writes` are (site, layer, positions, unit or None, value [position, ...])."""
    cache = {}

    def change(site, layer, x):
        x = x.clone()
        for where, at, positions, unit, value in writes:
            if (where, at) == (site, layer):
                index = (list(positions),) if unit is None else (list(positions), unit)
                x[index] = value(x[index]) if callable(value) else value
        if site == "pattern":
            x = x.transpose(0, 1).tril().transpose(0, 1)
        cache[site, layer] = x
        return x

    return forward(model, tokens, change), cache
