"""Edits and reads as index arrays, which either executor can run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchlens.contracts.adapter import Adapter
from patchlens.engine.edits import Activations
from patchlens.engine.text.prompts import Prompt, Tokens, common_prefix

Ints = np.ndarray[Any, np.dtype[np.int64]]
Positions = Sequence[Sequence[int]]
NEVER = 2**30
WHOLE = -1  # As a unit: the whole site.


@dataclass(frozen=True)
class Lookup:
    """A read with its layers and each example's positions spelled out."""

    site: str
    layers: Sequence[int]
    positions: Positions

    @property
    def width(self) -> int:
        return max(map(len, self.positions), default=0)


@dataclass(frozen=True)
class Source:
    """A value still to be read from other prompts."""

    run: Plan  # Those prompts, with any standing edits.
    positions: Positions
    key: int  # Equal for equal lists of prompts.


@dataclass(frozen=True)
class Patch:
    """Edits that differ only in their targets: rows of (variant, layer, unit), sorted by layer."""

    site: str
    positions: Positions
    value: Any  # Activations, Source, Pointwise or a function.
    add: bool
    targets: Ints
    first: Ints  # For each example, the first position at which it can change anything.
    draw: int = 0  # For a function: how many others were given before it at the same place.

    @property
    def variants(self) -> Ints:
        return self.targets[:, 0]

    @property
    def layers(self) -> Ints:
        return self.targets[:, 1]


@dataclass(frozen=True)
class Plan:
    prompts: Sequence[Prompt]
    tokens: Sequence[Tokens]
    base: Sequence[Patch] = ()
    patches: Sequence[Patch] = ()
    n_variants: int = 0
    reads: Sequence[Lookup] = ()
    seeds: Sequence[str] = ()  # One per example, for the generators that functions get.
    token_by_token: bool = False  # While generating, earlier tokens are not seen again, so functions get one at a time.

    def sites(self) -> set[str]:
        return {patch.site for patch in (*self.base, *self.patches)} | {read.site for read in self.reads}

    def reading_logits(self, adapter: Adapter, positions: Positions) -> Plan:
        return replace(self, reads=[Lookup("resid_post", [adapter.n_layers - 1], positions)])

    def select(self, examples: Sequence[int], variants: range | None = None) -> Plan:
        """The same plan for some of its examples and variants."""

        runs: dict[int, Plan] = {}

        def pick(items: Sequence[Any]) -> list[Any]:
            return [items[e] for e in examples]

        def narrow(patch: Patch) -> Patch:
            value = patch.value
            if isinstance(value, Source):
                if id(value.run) not in runs:
                    runs[id(value.run)] = value.run.select(examples)
                value = Source(runs[id(value.run)], pick(value.positions), value.key)
            elif isinstance(value, Activations) and len(value.values) > 1:
                value = replace(value, values=value.values[list(examples)])
            return replace(patch, positions=pick(patch.positions), value=value, first=patch.first[list(examples)])

        variants = range(self.n_variants) if variants is None else variants
        patches = []
        for patch in self.patches:
            kept = patch.targets[(patch.variants >= variants.start) & (patch.variants < variants.stop)]
            if len(kept):
                patches.append(replace(narrow(patch), targets=kept - np.array([variants.start, 0, 0])))
        reads = [replace(read, positions=pick(read.positions)) for read in self.reads]
        base = [narrow(patch) for patch in self.base]
        seeds = self.seeds and pick(self.seeds)
        return Plan(
            pick(self.prompts), pick(self.tokens), base, patches, len(variants), reads, seeds, self.token_by_token
        )

    def first_base_edit(self) -> Ints:
        return _earliest(self.base, len(self.prompts))

    def trimmed(self) -> Plan:
        """Leave out writes of the value that is already there: another prompt's, before the two first differ."""
        shared: dict[int, list[int]] = {}

        def postpone(patch: Patch, changed: Ints) -> Patch:
            source = patch.value
            if not isinstance(source, Source) or patch.add:
                return patch
            if source.key not in shared:
                shared[source.key] = list(map(common_prefix, self.tokens, source.run.tokens))
            limits = np.minimum(shared[source.key], np.minimum(changed, source.run.first_base_edit())).tolist()
            first = [
                min((p for p, q in zip(ours, theirs, strict=True) if p != q or p >= limit), default=NEVER)
                for ours, theirs, limit in zip(patch.positions, source.positions, limits, strict=True)
            ]
            return replace(patch, first=np.array(first))

        def shorten(patch: Patch) -> Patch:
            if not isinstance(patch.value, Source):
                return patch
            keep = [[i for i, p in enumerate(ps) if p >= at] for ps, at in zip(patch.positions, start, strict=True)]
            ours, theirs = (
                [[ps[i] for i in kept] for ps, kept in zip(side, keep, strict=True)]
                for side in (patch.positions, patch.value.positions)
            )
            return replace(patch, positions=ours, value=replace(patch.value, positions=theirs))

        count = len(self.prompts)
        base = [postpone(patch, _earliest([], count)) for patch in self.base]
        changed = _earliest(base, count)
        patches = [postpone(patch, changed) for patch in self.patches]
        start = _earliest([*base, *patches], count).tolist()
        return replace(self, base=[shorten(p) for p in base], patches=[shorten(p) for p in patches])

    def shape(self, adapter: Adapter, site: str) -> tuple[int, ...]:
        shape = adapter.sites[site].shape
        return (shape[0], max(map(len, self.tokens))) if site == "pattern" else shape

    def outputs(self, adapter: Adapter) -> list[Tensor]:
        """For each read, zeros of [example, 1 + variant, layer, position, ...]. Variant 0 is the base."""
        lead = len(self.prompts), 1 + self.n_variants
        return [
            torch.zeros(*lead, len(read.layers), read.width, *self.shape(adapter, read.site), device=adapter.device)
            for read in self.reads
        ]

    def floats(self, adapter: Adapter) -> tuple[int, int]:
        """How many numbers one example needs: for the values from other prompts, and for each variant's reads."""
        sources = {id(p.value): p for p in (*self.base, *self.patches) if isinstance(p.value, Source)}.values()
        lookups = [Lookup(p.site, np.unique(p.layers).tolist(), p.positions) for p in sources]
        values, reads = (
            sum(len(one.layers) * one.width * prod(self.shape(adapter, one.site)) for one in group)
            for group in (lookups, self.reads)
        )
        return values, reads


def _earliest(patches: Sequence[Patch], count: int) -> Ints:
    return np.min([np.full(count, NEVER), *(patch.first for patch in patches)], axis=0)  # type: ignore[no-any-return]
