"""Checks edits and reads, and compiles them to a plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from patchlens.contracts.adapter import Adapter, Site
from patchlens.engine.edits import Activations, At, Edit, Read, Variant
from patchlens.engine.plan import NEVER, WHOLE, Lookup, Patch, Plan, Positions, Source
from patchlens.engine.prompts import Prompt, Tokens, check_length
from patchlens.errors import PatchlensError, unknown


def compile_plan(
    adapter: Adapter,
    prompts: Sequence[Prompt],
    base: Sequence[Edit],
    variants: Sequence[Variant],
    reads: Sequence[Read],
    *,
    more: Sequence[Tokens] | None = None,
    seed: int = 0,
) -> Plan:
    """`more` are tokens that follow each prompt. They move no position: `last` stays the prompt's own last token."""
    if not prompts:
        raise PatchlensError("There are no prompts to run.")
    tokens = [prompt.tokens + (more[i] if more else ()) for i, prompt in enumerate(prompts)]
    for prompt, row in zip(prompts, tokens, strict=True):
        check_length(adapter, prompt.id, len(row))
    lookups = [
        Lookup(read.site, layers_of(adapter, read.site, read.layers), _positions(prompts, tokens, read.at))
        for read in reads
    ]
    compiled = [_patches(adapter, prompts, tokens, group) for group in ([base], variants)]
    return Plan(prompts, tokens, compiled[0], compiled[1], len(variants), lookups, seed)


def site_of(adapter: Adapter, name: str) -> Site:
    if name not in adapter.sites:
        raise unknown("site", name, adapter.sites)
    return adapter.sites[name]


def layers_of(adapter: Adapter, site: str, layers: Sequence[int] | None = None) -> list[int]:
    site_of(adapter, site)
    count = 1 if site == "embed" else adapter.n_layers
    for layer in layers or ():
        if not 0 <= layer < count:
            raise PatchlensError(f"There is no layer {layer} at {site}: layers run from 0 to {count - 1}.")
    return list(range(count) if layers is None else layers)


def _positions(prompts: Sequence[Prompt], tokens: Sequence[Tokens], at: At) -> Positions:
    if isinstance(at, str | int):
        return [prompt.positions(at) for prompt in prompts]
    if len(at) != len(prompts) or any(isinstance(indices, int) for indices in at):
        raise PatchlensError(f"`at` must be a position's name, an index, or {len(prompts)} lists of token indices.")
    for prompt, row, indices in zip(prompts, tokens, at, strict=True):
        if len(indices) and (not 0 <= min(indices) <= max(indices) < len(row) or len(set(indices)) < len(indices)):
            raise PatchlensError(f"Example {prompt.id!r}: token indices must differ, and lie in 0 to {len(row) - 1}.")
    return at


def _patches(
    adapter: Adapter, prompts: Sequence[Prompt], tokens: Sequence[Tokens], variants: Sequence[Variant]
) -> list[Patch]:
    groups: dict[tuple[Any, ...], tuple[Edit, list[tuple[int, int, int]]]] = {}
    keys: dict[int, int] = {}
    lists: dict[tuple[Prompt, ...], int] = {}
    for number, variant in enumerate(variants):
        for rank, edit in enumerate([variant] if isinstance(variant, Edit) else variant):
            if id(edit.value) not in keys:  # Equal lists of prompts are one source, however often they were built.
                is_list = isinstance(edit.value, list | tuple)
                keys[id(edit.value)] = id(edit.value)
                if is_list:
                    keys[id(edit.value)] = lists.setdefault(tuple(edit.value), id(edit.value))  # type: ignore[arg-type]
            at = edit.at if isinstance(edit.at, str | int) else (id(edit.at),)
            for layer, unit in _targets(adapter, edit):
                key = rank, keys[id(edit.value)], edit.site, at, edit.add, id(edit.only), unit == WHOLE
                groups.setdefault(key, (edit, []))[1].append((number, layer, unit))
    patches = []
    for key, (edit, rows) in sorted(groups.items(), key=lambda item: item[0][0]):
        targets = np.array(rows)
        layers = layers_of(adapter, edit.site, np.unique(targets[:, 1]).tolist())
        site = adapter.sites[edit.site]
        if not key[-1] and not (site.unit and 0 <= targets[:, 2].min() <= targets[:, 2].max() < site.shape[0]):
            has = f"{site.unit}s 0 to {site.shape[0] - 1}" if site.unit else "no heads or neurons"
            raise PatchlensError(f"An edit names index {targets[:, 2].max()} at {edit.site}, which has {has}.")
        positions = _positions(prompts, tokens, edit.at)
        if edit.only is not None:
            only = set(edit.only)
            positions = [indices if e in only else () for e, indices in enumerate(positions)]
        value = _value(adapter, edit, prompts, positions, layers, key[1])
        first = np.array([min(indices, default=NEVER) for indices in positions])
        targets = targets[np.argsort(targets[:, 1], kind="stable")]
        patches.append(Patch(edit.site, positions, value, edit.add, targets, first))
    return patches


def _targets(adapter: Adapter, edit: Edit) -> Sequence[tuple[int, int]]:
    unit = site_of(adapter, edit.site).unit
    for kind, index in (("head", edit.head), ("neuron", edit.neuron)):
        if index is not None and (kind != unit or index < 0):
            raise PatchlensError(f"The site {edit.site} has no {kind} {index}.")
    if edit.units is not None:
        if any(index is not None and index < 0 for _, index in edit.units):
            raise PatchlensError(f"An edit at {edit.site} names a negative index.")
        return list(dict.fromkeys((layer, WHOLE if index is None else index) for layer, index in edit.units))
    index = edit.head if edit.head is not None else edit.neuron
    layers = layers_of(adapter, edit.site) if edit.layer is None else [edit.layer]
    return [(layer, WHOLE if index is None else index) for layer in layers]


def _value(
    adapter: Adapter, edit: Edit, prompts: Sequence[Prompt], positions: Positions, layers: list[int], key: int
) -> Any:
    value, shape = edit.value, adapter.sites[edit.site].shape
    if callable(value):
        return value
    if isinstance(value, list | tuple):
        return _source(edit, prompts, positions, value, key)
    if not isinstance(value, Activations):
        tensor = torch.as_tensor(value, dtype=torch.float32)
        tensor = tensor.reshape(1, 1, 1, *[1] * (len(shape) - tensor.ndim), *tensor.shape)
        value = Activations(tensor.expand(1, len(layers), *tensor.shape[2:]), edit.site, layers)
    examples, _, width, *rest = value.values.shape
    fits = [size in (1, wanted) for size, wanted in zip(rest, shape, strict=False)]
    if len(rest) != len(shape) or not all(fits[:1] if edit.site == "pattern" else fits):
        raise PatchlensError(f"A value of shape {rest} does not fit {edit.site}, which is {list(shape)} per token.")
    if examples not in (1, len(prompts)) or not set(layers) <= set(value.layers):
        raise PatchlensError(f"The value for {edit.site} needs 1 or {len(prompts)} examples, and layers {layers}.")
    for e, (prompt, indices) in enumerate(zip(prompts, positions, strict=True)):
        held = len(value.positions[e % examples]) if value.positions else width
        if width > 1 and held < len(indices):
            raise PatchlensError(f"Example {prompt.id!r}: the edit has {len(indices)} positions and its value {held}.")
    return value


def _source(edit: Edit, prompts: Sequence[Prompt], positions: Positions, others: Sequence[Any], key: int) -> Source:
    if len(others) != len(prompts) or not all(isinstance(other, Prompt) for other in others):
        raise PatchlensError(f"A list as an edit's value must hold one Prompt for each of the {len(prompts)} examples.")
    at = edit.at if isinstance(edit.at, str | int) else positions
    theirs = list(_positions(others, [other.tokens for other in others], at))
    for e, (prompt, other) in enumerate(zip(prompts, others, strict=True)):
        if not positions[e]:
            theirs[e] = ()
        elif edit.at == "all" or edit.site == "pattern":
            check_same_length(prompt, other)
        elif len(theirs[e]) != len(positions[e]):
            raise PatchlensError(
                f"Example {prompt.id!r}: {edit.at} has {len(positions[e])} tokens in one prompt and {len(theirs[e])} "
                f"in the other. Use one token of it, such as {edit.at}[-1]."
            )
    return Source(others, theirs, key)


def check_same_length(prompt: Prompt, other: Prompt) -> None:
    """Refuse a pair whose tokens cannot be matched one to one."""
    if len(prompt.tokens) != len(other.tokens):
        clean, corrupt = (other, prompt) if prompt.clean is other else (prompt, other)
        raise PatchlensError(
            f"Example {prompt.id!r}: the clean prompt has {len(clean.tokens)} tokens and the corrupt one "
            f"{len(corrupt.tokens)}. Make them equal, or use `last` or a named position (at a site other than pattern)."
        )
