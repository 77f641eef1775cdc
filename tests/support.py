"""What several test files need."""

import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest import mock

import torch

import patchlens
from patchlens.testing import tiny_model

ROOT = Path(__file__).parents[1]
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 8}}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "layer_types": MIXED}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "gemma2": ("gemma2", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 4}),
    "gemma3": ("gemma3_text", {"layer_types": MIXED, "query_pre_attn_scalar": 8}),
    "phi3": ("phi3", {}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {"layer_types": MIXED}),
    "glm4": ("glm4", {}),
    "granite": ("granite", {"residual_multiplier": 0.5, "logits_scaling": 3.0, "embedding_multiplier": 2.0}),
    "neox": ("gpt_neox", {}),
    "neox-serial": ("gpt_neox", {"use_parallel_residual": False}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}


@cache
def family_model(name):
    kind, settings = FAMILIES[name]
    model = tiny_model(kind, **settings)
    model.set_attn_implementation("eager")
    return model


def close(ours, theirs, share=1e-4):
    """Equal to within a share of the size of the right values."""
    ours, theirs = (torch.as_tensor(x.to_list() if hasattr(x, "to_list") else x).double().cpu() for x in (ours, theirs))
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().max() <= share * theirs.abs().max()


def caught(raw, tokens, path, *, output=False):
    """[layer, position, ...]: what a module of each layer gets or gives in the model's own pass."""
    seen = []
    hooks = [
        layer.get_submodule(path).register_forward_hook(lambda _, args, out: seen.append(out if output else args[0]))
        for layer in raw.model.layers
    ]
    with torch.no_grad():
        raw(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    return torch.cat(seen)


def spying(module, look):
    """Within the block, `look` sees each input of a module, and replay stays on in spite of the hook."""
    stack = ExitStack()
    stack.enter_context(mock.patch("patchlens_models.alterations.Alterations.refresh", lambda *_: None))
    stack.enter_context(module.register_forward_pre_hook(lambda _, args: look(args[0])))
    return stack


def prontoqa_text():
    registry = patchlens.Registry()
    tasks = [registry.task("prontoqa", {"n": 30, "shots": 1, "ontology": kind}) for kind in ("fictional", "false")]
    return " ".join(f"{e.prompt} {e.answer}" for task in (*tasks, registry.task("ioi")) for e in task.examples())


def cli(*arguments, ok=True):
    done = subprocess.run([sys.executable, "-m", "patchlens", *map(str, arguments)], capture_output=True, text=True)
    assert (done.returncode == 0) == ok, done.stderr
    return done
