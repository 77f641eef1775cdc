"""The architectures whose layout is known, and which the tests hold to every check."""

from dataclasses import replace

from patchlens import Family

_NORMED_QK = ("self_attn.q_norm", "self_attn.k_norm", "self_attn.v_proj")
_GEMMA2 = Family("gemma2", attention_norm="post_attention_layernorm", mlp_norm="post_feedforward_layernorm")

FAMILIES = [
    Family("llama"),
    Family("mistral"),
    Family("qwen2"),
    Family("qwen3", qkv=_NORMED_QK),
    _GEMMA2,
    replace(_GEMMA2, name="gemma3_text", qkv=_NORMED_QK, qk_heads_first=True),
    replace(_GEMMA2, name="olmo2", qkv=_NORMED_QK),
    replace(_GEMMA2, name="olmo3", qkv=_NORMED_QK),
    Family("glm4", attention_norm="post_self_attn_layernorm", mlp_norm="post_mlp_layernorm"),
    Family("phi3", qkv=("self_attn.qkv_proj",)),
    Family("granite", branch_scale="residual_multiplier", logit_divisor="logits_scaling"),
    Family(
        "gpt_neox",
        final_norm="final_layer_norm",
        attention="attention",
        qkv=("attention.query_key_value",),
        qkv_by_head=True,
        out="attention.dense",
        mlp_down="mlp.dense_4h_to_h",
        parallel="use_parallel_residual",
    ),
    Family(
        "gpt2",
        layers="h",
        final_norm="ln_f",
        attention="attn",
        qkv=("attn.c_attn",),
        out="attn.c_proj",
        mlp_down="mlp.c_proj",
    ),
]
