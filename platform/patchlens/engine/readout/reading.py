"""Joins the blocks of a plan into labelled activations."""

from torch import Tensor

from patchlens.engine.edits import Activations
from patchlens.engine.plan.plan import Plan
from patchlens.engine.scheduling.executor import Executor


def gather(executor: Executor, plan: Plan) -> list[list[Activations]]:
    """Each read under the base edits alone, and then under each variant."""
    whole: list[Tensor] = []
    for examples, variants, outputs in executor.blocks(plan):
        if (len(examples), len(variants)) == (len(plan.prompts), plan.n_variants):
            whole = outputs
            continue
        whole = whole or plan.outputs(executor.adapter)
        for kept, output in zip(whole, outputs, strict=True):
            place = kept[examples.start : examples.stop, :, :, kept.shape[3] - output.shape[3] :]
            place[..., : output.shape[-1]][:, [0, *(v + 1 for v in variants)]] = output

    lengths = [len(tokens) for tokens in plan.tokens]
    for read, values in zip(plan.reads, whole, strict=True):
        if read.site == "pattern":
            _pad_keys_at_the_front(values, lengths)
    return [
        [
            Activations(
                values[:, v], read.site, read.layers, read.positions, plan.prompts, lengths * (read.site == "pattern")
            )
            for read, values in zip(plan.reads, whole, strict=True)
        ]
        for v in range(1 + plan.n_variants)
    ]


def _pad_keys_at_the_front(patterns: Tensor, lengths: list[int]) -> None:
    """The executors count keys from 0, which leaves a short prompt's zeros at the back."""
    for e, length in enumerate(lengths):
        if length < patterns.shape[-1]:
            patterns[e] = patterns[e].roll(patterns.shape[-1] - length, -1)
