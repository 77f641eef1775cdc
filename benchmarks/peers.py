"""A sweep over heads, as TransformerLens, nnsight and a hand-tuned loop do it.

Each takes [example, position] tokens and patches one layer's heads at the slice `at`. Their cost does not depend on the
layer, so one layer is timed and scaled up. Each returns the seconds, and [example, head] logit differences.
"""

import copy

import torch

from common import timed


def _difference(logits, answers):
    return logits.gather(-1, answers.repeat(len(logits) // len(answers), 1)) @ torch.tensor([1.0, -1.0])


@torch.no_grad()
def transformer_lens(bridge, clean, corrupt, answers, layer, heads, at):
    import pandas
    from transformer_lens import patching

    cache, found = bridge.run_with_cache(clean, names_filter=lambda name: name.endswith("hook_z"))[1], []

    def metric(logits):
        found.append(_difference(logits[:, -1], answers))
        return found[-1].mean()

    def setter(activation, index, source):
        activation[:, at, index[1]] = source[:, at, index[1]]
        return activation

    cells = pandas.DataFrame({"layer": layer, "head": list(heads)})
    seconds, _ = timed(patching.generic_activation_patch, bridge, corrupt, cache, metric, setter, "z", index_df=cells)
    return seconds, torch.stack(found, 1)


def _projection(adapter, layer):
    return adapter.parts[layer][adapter.family.out]


def _clean_z(adapter, clean, layer):
    kept = []
    with _projection(adapter, layer).register_forward_pre_hook(lambda _, args: kept.append(args[0])):
        adapter.module(clean, logits_to_keep=1)
    return kept[0]


def _patched(adapter, z, source, heads, at):
    """One copy of the batch per head."""
    size, z = adapter.sites["z"].shape[1], z.clone()
    for rows, head in zip(z.split(len(source)), heads, strict=True):
        rows[:, at, head * size : (head + 1) * size] = source[:, at, head * size : (head + 1) * size]
    return z


@torch.no_grad()
def nnsight(adapter, clean, corrupt, answers, layer, heads, at):
    """Heads and examples share a batch, and only the last token is unembedded."""
    from nnsight import NNsight

    source, model = _clean_z(adapter, clean, layer), NNsight(copy.deepcopy(adapter.module))
    projection = model.get(next(name for name, m in adapter.module.named_modules() if m is _projection(adapter, layer)))

    def trace(heads):
        with model.trace(corrupt.repeat(len(heads), 1), logits_to_keep=1, use_cache=False):
            projection.input = _patched(adapter, projection.input, source, heads, at)
            logits = model.output.logits.save()
        return _difference(logits[:, -1], answers).view(len(heads), -1).T

    trace(heads[:1])
    return timed(trace, heads)


@torch.no_grad()
def hand_tuned(adapter, clean, corrupt, answers, layer, heads, at):
    """The prefix is cached once, and each layer's heads are one batch."""
    start = int((clean != corrupt).any(0).nonzero()[0])
    source = _clean_z(adapter, clean, layer)[:, start:]
    once, prefix = timed(lambda: adapter.module(corrupt[:, :start], logits_to_keep=1).past_key_values)

    def batch():
        cache = copy.deepcopy(prefix)
        cache.batch_select_indices(torch.arange(len(corrupt)).repeat(len(heads)))
        with _projection(adapter, layer).register_forward_pre_hook(
            lambda _, args: _patched(adapter, args[0], source, heads, at)
        ):
            logits = adapter.module(
                corrupt[:, start:].repeat(len(heads), 1), past_key_values=cache, logits_to_keep=1
            ).logits
        return _difference(logits[:, -1], answers).view(len(heads), -1).T

    batch()
    seconds, values = timed(batch)
    return seconds + once * len(heads) / (adapter.n_layers * adapter.sites["z"].shape[0]), values
