"""Activations: all at once, or a block at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from patchlens.engine.budget import explaining_memory
from patchlens.engine.edits import Activations
from patchlens.engine.plan.plan import Lookup, Plan
from patchlens.engine.scheduling.executor import Executor


class Block(NamedTuple):
    """Some examples, equally many positions of each, and per site their [example, layer, position, ...] values."""

    examples: list[int]
    positions: list[Sequence[int]]
    values: list[Tensor]


def gather(executor: Executor, plan: Plan) -> list[list[Activations]]:
    """Each read under the base edits alone, and then under each variant."""
    whole: list[Tensor] = []
    with executor.in_use():
        for examples, variants, outputs in executor.blocks(plan):
            if (len(examples), len(variants)) == (len(plan.prompts), plan.n_variants):
                whole = outputs
                continue
            with explaining_memory("holding the activations of all examples", "Use fewer examples or positions."):
                whole = whole or plan.outputs(executor.adapter)
            for kept, output in zip(whole, outputs, strict=True):
                place = kept[examples.start : examples.stop, :, :, kept.shape[3] - output.shape[3] :]
                place[..., : output.shape[-1]][:, [0, *(v + 1 for v in variants)]] = output
    by_read = [labelled(plan, read, values) for read, values in zip(plan.reads, whole, strict=True)]
    return [[own[v] for own in by_read] for v in range(1 + plan.n_variants)]


def labelled(plan: Plan, read: Lookup, values: Tensor) -> list[Activations]:
    """An executor's [example, variant, layer, position, ...], for each variant."""
    lengths = [len(tokens) for tokens in plan.tokens] if read.site == "pattern" else []
    for e, length in enumerate(lengths):  # The executors count keys from 0, which leaves the padding at the back.
        if length < values.shape[-1]:
            values[e] = values[e].roll(values.shape[-1] - length, -1)
    return [Activations(x, read.site, read.layers, read.positions, plan.prompts, lengths) for x in values.unbind(1)]


def by_examples(executor: Executor, plan: Plan) -> Iterator[tuple[list[int], list[list[Activations]]]]:
    """What `gather` gives, for as many examples at a time as fit."""

    def needs(examples: Sequence[int]) -> int:
        _, floats = replace(plan, patches=()).select(examples).floats(executor.adapter)
        return 8 * floats * len(examples) * (1 + plan.n_variants)  # The caller is likely to need as much again.

    return executor.batches(range(len(plan.prompts)), needs, lambda examples: gather(executor, plan.select(examples)))


def stream(executor: Executor, plan: Plan) -> Iterator[Block]:
    """For a plan whose reads share their positions. An example with very many is cut into several pieces."""
    keys, budget = max(map(len, plan.tokens)), executor.budget
    floats = sum(len(read.layers) * budget.floats_of(read.site, keys) for read in plan.reads)
    most = max(1, budget.floats // 2 // floats)
    pieces = [
        (e, positions[start : start + most])
        for e, positions in enumerate(plan.reads[0].positions)
        for start in range(0, len(positions), most)
    ]
    pieces.sort(key=lambda piece: -len(piece[1]))
    with executor.sharing():
        while pieces:
            count = max(1, most // len(pieces[0][1]))
            batch, pieces = pieces[:count], pieces[count:]
            examples, at = [e for e, _ in batch], [positions for _, positions in batch]
            reads = [replace(read, positions=at) for read in plan.reads]
            (found,) = gather(executor, replace(plan.select(examples), reads=reads))
            start = 0
            for width, alike in groupby(map(len, at)):
                part = slice(start, start := start + len(list(alike)))
                yield Block(examples[part], at[part], [one.values[part, :, -width:] for one in found])


def token_keys(plan: Plan) -> list[list[int]]:
    """For each token, a number that it shares with the tokens of other examples that have the same activations."""
    numbers: dict[tuple[int, int, int], int] = {}
    keys = []
    for e, (tokens, first_edit) in enumerate(zip(plan.tokens, plan.first_base_edit(), strict=True)):
        path = [-1]
        for position, token in enumerate(tokens):
            path.append(numbers.setdefault((path[-1], token, e if position == first_edit else -1), len(numbers)))
        keys.append(path[1:])
    return keys
