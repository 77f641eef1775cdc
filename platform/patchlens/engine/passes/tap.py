"""Applies a plan's edits, and takes its reads, as activations pass by.

A pass lays its tokens out flat, variant after variant. A table says where each (example, position) lies within one
variant's rows, with -1 where the pass does not compute it. Both executors use this layout.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchlens.contracts.adapter import Adapter
from patchlens.engine.edits import Activations
from patchlens.engine.passes.writes import Place, call, compare, write
from patchlens.engine.plan.plan import WHOLE, Ints, Patch, Plan, Positions

Key = tuple[str, int]


class Finished(BaseException):
    """Ends a forward pass once everything has been read."""


class Tap:
    """An adapter calls it with each activation that it `wants`, and goes on with what it returns."""

    def __init__(self, adapter: Adapter, stride: int = 1) -> None:
        self._adapter, self._stride = adapter, stride
        self._edits: dict[Key, list[Callable[[Tensor], None]]] = defaultdict(list)
        self._reads: dict[Key, list[tuple[Tensor, Tensor, Tensor]]] = defaultdict(list)
        self._overwritten: set[Key] = set()
        self.keeps_keys = True  # Whether later passes will attend to this one's tokens.
        self.stop_early = False  # End the pass once everything has been read.
        self.stop_after: Key | None = None
        self.watched: dict[Key, Tensor | None] = {}  # Activations to keep as they are, with their gradients.

    def wants(self, site: str, layer: int) -> bool:
        return (site, layer) in self._reads or (site, layer) in self._edits or (site, layer) in self.watched

    def changes(self, site: str, layer: int) -> bool:
        """Whether the pass must go on from what the tap returns. If not, that is the very tensor it was given."""
        return (site, layer) in self._edits or (site, layer) in self.watched

    def can_skip_attention(self, layer: int) -> bool:
        """Whether all of z is overwritten, and neither the layer's keys nor anything before z is wanted."""
        is_wanted = any(self.wants(site, layer) for site in ("q", "k", "v", "pattern"))
        return ("z", layer) in self._overwritten and not self.keeps_keys and not is_wanted

    def __call__(self, site: str, layer: int, x: Tensor) -> Tensor:
        if not self.wants(site, layer):
            return x
        key, rank = (site, layer), len(self._adapter.sites[site].shape)
        if self.changes(site, layer):
            x = x.clone(memory_format=torch.contiguous_format)
            for edit in self._edits.get(key, ()):
                edit(x.view(-1, self._stride, *x.shape[-rank:]))
        if key in self.watched:
            self.watched[key] = x if x.requires_grad or not torch.is_grad_enabled() else x.requires_grad_()
        if key == self.stop_after:
            raise Finished
        flat = x.reshape(-1, *x.shape[-rank:]) if key in self._reads else x
        self.peek(site, layer, len(flat), lambda rows: flat[rows.to(x.device)])
        return x

    def peek(self, site: str, layer: int, count: int, compute: Callable[[Tensor], Tensor]) -> None:
        """Stands in for a call if the tap `changes` nothing and the activation is costly to make for every token.

        `compute` gives it, as [row, *site.shape], for some rows of the `count` tokens of the pass, laid out flat.
        """
        for output, (examples, places, rows, _), slots in self._reads.pop((site, layer), ()):
            starts = torch.arange(0, count, self._stride, device=rows.device)[:, None]
            values = compute((starts + rows).ravel()).to(output).unflatten(0, (len(starts), -1))
            width = min(values.shape[-1], output.shape[-1])  # Patterns have as many keys as their pass.
            output[..., :width][examples, slots[: len(starts), None], places] = values[..., :width]
        if self.stop_early and not self._reads:
            raise Finished

    def add_edits(
        self,
        plan: Plan,
        examples: Sequence[int],
        table: Ints,
        variants: Ints | None = None,
        moved: Tensor | None = None,
    ) -> None:
        """Apply the base edits to every variant in the pass, and then each of `variants` its own.

        `moved`, [example, variant], counts where a variant's function returned something other than it got.
        """
        slots = np.full(plan.n_variants, -1)
        if variants is not None:
            slots[variants[variants >= 0]] = np.flatnonzero(variants >= 0)
        for number, patch in enumerate((*plan.base, *plan.patches)):
            is_base, targets = number < len(plan.base), patch.targets
            if not is_base:
                targets = np.column_stack([slots[targets[:, 0]], targets[:, 1:]])
                targets = targets[targets[:, 0] >= 0]
            for place in self._places(patch, targets, examples, table, is_base):
                key = patch.site, place.layer
                covers_all = is_base and place.is_whole and place.cells.shape[1] == self._stride
                if covers_all and isinstance(patch.value, Activations) and not patch.add and key not in self._edits:
                    self._overwritten.add(key)
                if not callable(patch.value):
                    self._edits[key].append(partial(write, place))
                else:
                    note = None if moved is None or is_base else partial(_note, moved, variants)
                    self._edits[key].append(partial(call, plan, place, note))

    def add_comparisons(self, plan: Plan, examples: Sequence[int], table: Ints, moved: Tensor) -> None:
        """In a pass of the base run: count in `moved`, [example, variant], where a variant would write a new value."""
        for patch in plan.patches:
            if not callable(patch.value):
                for place in self._places(patch, patch.targets, examples, table, is_base=False):
                    self._edits[patch.site, place.layer].append(partial(compare, place, moved))

    def _places(self, patch: Patch, targets: Ints, examples: Sequence[int], table: Ints, is_base: bool) -> list[Place]:
        """The part of a patch that falls in this pass, layer by layer."""
        if not len(targets) or not (cells := cells_of(patch.positions, examples, table)).size:
            return []
        is_whole = bool(targets[0, 2] == WHOLE)
        layers, starts = np.unique(targets[:, 1], return_index=True)
        device = "cpu" if callable(patch.value) else self._adapter.device
        on_device, parts = torch.as_tensor(cells).to(device), torch.as_tensor(targets).to(device)
        return [
            Place(patch, layer, on_device, parts[start:end], is_base, is_whole)
            for layer, start, end in zip(layers.tolist(), starts, [*starts[1:], len(targets)], strict=True)
        ]

    def add_reads(
        self, plan: Plan, examples: Sequence[int], table: Ints, outputs: Sequence[Tensor], variants: Ints
    ) -> None:
        """Copy what the plan reads into `outputs`. In `variants`, -1 is the base."""
        slots = torch.as_tensor(variants + 1).to(self._adapter.device)
        for read, output in zip(plan.reads, outputs, strict=True):
            if (cells := cells_of(read.positions, examples, table)).size:
                on_device = torch.as_tensor(cells).to(output.device)
                for i, layer in enumerate(read.layers):
                    self._reads[read.site, layer].append((output[:, :, i], on_device, slots))


def _note(moved: Tensor, variants: Any, example: int, slot: int, differs: Tensor) -> None:
    moved[example, int(variants[slot])] += differs.to(moved.device)


def cells_of(positions: Positions, examples: Sequence[int], table: Ints) -> Ints:
    """The rows (example, index from the end of its positions, row in the pass, position), for cells in the pass."""
    counts = np.array([len(positions[e]) for e in examples])
    at = np.fromiter(chain.from_iterable(positions[e] for e in examples), np.int64, counts.sum())
    which = np.repeat(np.arange(len(examples)), counts)
    slots = np.arange(len(at)) - counts.cumsum()[which]
    rows = np.where(at < table.shape[1], table[which, np.minimum(at, table.shape[1] - 1)], -1)
    return np.stack([np.asarray(examples)[which], slots, rows, at])[:, rows >= 0]
