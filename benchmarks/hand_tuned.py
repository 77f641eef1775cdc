"""A sweep over heads on transformers alone: the prefix is cached once, and each layer's heads are one batch."""

import copy

import torch

import scripts
from common import fastest


@torch.no_grad()
def patching(adapter, prompts, layer, at):
    """One layer is timed and scaled up. Returns the seconds per example, and that layer's [example, head] numbers."""
    clean, corrupt = scripts.tokens_of(prompts), scripts.tokens_of(prompt.corrupt for prompt in prompts)
    start, (heads, size) = int((clean != corrupt).any(0).nonzero()[0]), adapter.sites["z"].shape
    projection, kept = adapter.parts[layer][adapter.family.out], []
    with projection.register_forward_pre_hook(lambda _, args: kept.append(args[0][:, start:])):
        adapter.module(clean, logits_to_keep=1)
    once, prefix = fastest(lambda: adapter.module(corrupt[:, :start], logits_to_keep=1).past_key_values)

    def patch(_, args):
        for head, rows in enumerate(args[0].split(len(prompts))):
            rows[:, at, head * size : (head + 1) * size] = kept[0][:, at, head * size : (head + 1) * size]

    def batch():
        cache = copy.deepcopy(prefix)
        cache.batch_select_indices(torch.arange(len(prompts)).repeat(heads))
        with projection.register_forward_pre_hook(patch):
            output = adapter.module(corrupt[:, start:].repeat(heads, 1), past_key_values=cache, logits_to_keep=1)
        return scripts.logit_diff(output.logits[:, -1].unflatten(0, (heads, -1)), prompts).T

    batch()  # The first call has to get its memory from the system.
    seconds, values = fastest(batch)
    return (once + seconds * adapter.n_layers) / len(prompts), values
