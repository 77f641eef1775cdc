"""Checks edits and reads, and compiles them to a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from patchlens.contracts.adapter import Adapter, Site
from patchlens.engine.edits import Activations, Edit, Read, Variant, edits_of
from patchlens.engine.plan.plan import NEVER, WHOLE, Lookup, Patch, Plan, Source
from patchlens.engine.plan.values import positions_of, value_of
from patchlens.engine.text.prompts import Prompt, Tokens, check_length
from patchlens.errors import PatchlensError, unknown

# Gives the edits that stand on any prompts, whatever else is done with them.
Standing = Callable[[Sequence[Prompt]], Sequence[Edit]]


class _Group(NamedTuple):
    """What the edits of one patch have in common. Objects count by identity, since tensors have no cheap equality."""

    rank: int  # The edit's place in its variant, which is the order of writing.
    value: int
    site: str
    at: object
    add: bool
    only: int
    is_whole: bool
    draw: int


def compile_plan(
    adapter: Adapter,
    prompts: Sequence[Prompt],
    base: Variant,
    variants: Sequence[Variant],
    reads: Sequence[Read],
    more: Sequence[Tokens] | None = None,
    seed: int = 0,
    standing: Standing | None = None,
) -> Plan:
    """`more` are tokens that follow each prompt. They move no position: `last` stays the prompt's own last token.

    An edit at `all` covers them too, as it would if the model had written them, unless its value is by position.
    Standing edits come before all others. They hold in the prompts that values are taken from too.
    """
    if not prompts:
        raise PatchlensError("There are no prompts to run.")
    tokens = [prompt.tokens + (tuple(more[i]) if more else ()) for i, prompt in enumerate(prompts)]
    for prompt, row in zip(prompts, tokens, strict=True):
        check_length(adapter, prompt.id, len(row))
    lookups = [
        Lookup(read.site, layers_of(adapter, read.site, read.layers), positions_of(prompts, tokens, read.at))
        for read in reads
    ]
    draws: Counter[object] = Counter()
    sources: dict[int, Plan] = {}

    def compiled(edits: Sequence[Variant]) -> list[Patch]:
        return [_patch(adapter, prompts, tokens, group, *parts) for group, parts in _grouped(adapter, edits, draws)]

    def under_standing(patch: Patch) -> Patch:
        source = patch.value
        if not standing or not isinstance(source, Source):
            return patch
        if source.key not in sources:
            sources[source.key] = compile_plan(adapter, source.run.prompts, (), (), (), more, seed, standing)
        return replace(patch, value=replace(source, run=sources[source.key]))

    first = compiled([standing(prompts)]) if standing else []
    base_patches, patches = ([under_standing(patch) for patch in compiled(edits)] for edits in ([base], variants))
    return Plan(prompts, tokens, [*first, *base_patches], patches, len(variants), lookups, seed_names(prompts, seed))


def is_by_position(edit: Edit) -> bool:
    return isinstance(edit.value, Activations) and edit.value.values.shape[2] > 1


def seed_names(prompts: Sequence[Prompt], seed: int) -> list[str]:
    """What seeds each example's randomness. A prompt that is given twice gets two samples."""
    seen: Counter[str] = Counter()
    names = []
    for prompt in prompts:
        names.append(f"{seed} {prompt.id}" + (f"\n{seen[prompt.id]}" if seen[prompt.id] else ""))
        seen[prompt.id] += 1
    return names


def site_of(adapter: Adapter, name: str) -> Site:
    if name in adapter.withdrawn:
        raise PatchlensError(f"This model does not offer {name}, since {adapter.withdrawn[name]}.")
    if name not in adapter.sites:
        raise unknown("site", name, adapter.sites)
    return adapter.sites[name]


def layers_of(adapter: Adapter, site: str, layers: int | Sequence[int] | None = None) -> list[int]:
    """The layers at which a site exists, or the chosen ones, each once."""
    site_of(adapter, site)
    count = 1 if site == "embed" else adapter.n_layers
    if layers is None:
        return list(range(count))
    chosen: Any = layers.tolist() if hasattr(layers, "tolist") else layers
    chosen = chosen if isinstance(chosen, list | tuple | range | set) else [chosen]
    for layer in chosen:
        if not isinstance(layer, Integral) or not 0 <= int(layer) < count:
            raise PatchlensError(f"There is no layer {layer!r} at {site}: layers run from 0 to {count - 1}.")
    return list(dict.fromkeys(map(int, chosen)))


def _grouped(
    adapter: Adapter, variants: Sequence[Variant], draws: Counter[object]
) -> list[tuple[_Group, tuple[Edit, list[tuple[int, int, int]]]]]:
    """The edits that differ only in their targets: one of them, and every (variant, layer, unit)."""
    groups: dict[_Group, tuple[Edit, list[tuple[int, int, int]]]] = {}
    value_keys: dict[int, int] = {}
    lists: dict[tuple[int, ...], int] = {}
    for number, variant in enumerate(variants):
        for rank, edit in enumerate(edits_of(variant)):
            if (key := value_keys.get(id(edit.value))) is None:
                key = id(edit.value)
                if isinstance(edit.value, list | tuple):  # Equal lists are one source, however often they were built.
                    key = lists.setdefault(tuple(map(id, edit.value)), key)
                value_keys[id(edit.value)] = key
            at = edit.at if isinstance(edit.at, str | int) else (id(edit.at),)
            is_function, draw = callable(edit.value), 0
            for layer, unit in _targets(adapter, edit):
                if is_function:  # Each function at one place gets random numbers of its own.
                    draw = draws[edit.site, layer, unit]
                    draws[edit.site, layer, unit] += 1
                group = _Group(rank, key, edit.site, at, edit.add, id(edit.only), unit == WHOLE, draw)
                groups.setdefault(group, (edit, []))[1].append((number, layer, unit))
    return sorted(groups.items(), key=lambda item: item[0].rank)


def _patch(
    adapter: Adapter,
    prompts: Sequence[Prompt],
    tokens: Sequence[Tokens],
    group: _Group,
    edit: Edit,
    rows: list[tuple[int, int, int]],
) -> Patch:
    targets, site = np.array(rows), adapter.sites[edit.site]
    _, target_layers, units = targets.T
    layers = layers_of(adapter, edit.site, np.unique(target_layers).tolist())
    if not group.is_whole and not (site.unit and units.max() < site.shape[0]):
        has = f"{site.unit}s 0 to {site.shape[0] - 1}" if site.unit else "no heads or neurons"
        raise PatchlensError(f"An edit names index {units.max()} at {edit.site}, which has {has}.")
    positions = positions_of(prompts, tokens, edit.at)
    was_read = isinstance(edit.value, Activations) and bool(edit.value.positions)
    if group.at == "all" and not was_read and not is_by_position(edit):
        positions = [range(len(row)) for row in tokens]
    if edit.only is not None:
        only = _only(edit, len(prompts))
        positions = [indices if e in only else () for e, indices in enumerate(positions)]
    value = value_of(edit, site, prompts, tokens, positions, layers, group.value)
    if edit.add and isinstance(edit.value, int | float) and edit.value == 0:
        positions = [()] * len(prompts)  # Adding nothing is no edit, so it cannot even change the rounding.
    first = np.array([min(indices, default=NEVER) for indices in positions])
    return Patch(
        edit.site, positions, value, edit.add, targets[np.argsort(target_layers, kind="stable")], first, group.draw
    )


def _only(edit: Edit, count: int) -> set[int]:
    given: Any = edit.only
    given = given.tolist() if hasattr(given, "tolist") else given
    for index in given if hasattr(given, "__iter__") else [None]:
        if isinstance(index, bool) or not isinstance(index, Integral) or not 0 <= int(index) < count:
            raise PatchlensError(f"`only` lists indices of examples, here 0 to {count - 1}, but it is {given!r:.60}.")
    return set(given)


def _targets(adapter: Adapter, edit: Edit) -> Sequence[tuple[int, int]]:
    unit = site_of(adapter, edit.site).unit
    for kind, index in (("head", edit.head), ("neuron", edit.neuron)):
        if index is not None and (kind != unit or index < 0):
            raise PatchlensError(f"The site {edit.site} has no {kind} {index}.")
    if edit.units is not None:
        if any(index is not None and index < 0 for _, index in edit.units):
            raise PatchlensError(f"An edit at {edit.site} names a negative index.")
        whole = {layer for layer, index in edit.units if index is None}  # With `add`, no unit may be written twice.
        return list(dict.fromkeys((layer, WHOLE if layer in whole else index or 0) for layer, index in edit.units))
    index = edit.head if edit.head is not None else edit.neuron
    layers = layers_of(adapter, edit.site) if edit.layer is None else [edit.layer]
    return [(layer, WHOLE if index is None else index) for layer in layers]
