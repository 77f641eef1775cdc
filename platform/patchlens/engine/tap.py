"""Applies a plan's edits, and takes its reads, as activations pass by.

A pass lays its tokens out flat, variant after variant. A table says where each (example, position) lies within one
variant's rows, with -1 where the pass does not compute it. Both executors use this layout.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from patchlens.contracts.adapter import Adapter
from patchlens.engine.edits import Activations, EditContext
from patchlens.engine.plan import WHOLE, Ints, Patch, Plan, Positions
from patchlens.errors import PatchlensError

Key = tuple[str, int]


class Finished(BaseException):
    """Ends a forward pass once everything has been read."""


class Tap:
    """An adapter calls it with each activation that it `wants`, and goes on with what it returns."""

    def __init__(self, adapter: Adapter, stride: int = 1) -> None:
        self._adapter, self._stride = adapter, stride
        self._edits: dict[Key, list[Callable[[Tensor], None]]] = defaultdict(list)
        self._reads: dict[Key, list[tuple[Tensor, Tensor, Tensor]]] = defaultdict(list)
        self.stop_early = False
        self.watched: dict[Key, Tensor | None] = {}  # Activations to keep as they are, with their gradients.

    def wants(self, site: str, layer: int) -> bool:
        return (site, layer) in self._reads or (site, layer) in self._edits or (site, layer) in self.watched

    def changes(self, site: str, layer: int) -> bool:
        """Whether the pass must go on from what the tap returns. If not, that is the very tensor it was given."""
        return (site, layer) in self._edits or (site, layer) in self.watched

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

    def add_edits(self, plan: Plan, examples: Sequence[int], table: Ints, variants: Ints | None = None) -> None:
        """Apply the base edits to every variant in the pass, and then each of `variants` its own."""
        local = np.full(plan.n_variants, -1)
        if variants is not None:
            local[variants[variants >= 0]] = np.flatnonzero(variants >= 0)
        for number, patch in enumerate((*plan.base, *plan.patches)):
            is_base = number < len(plan.base)
            targets = patch.targets
            if not is_base:
                targets = np.column_stack([local[targets[:, 0]], targets[:, 1:]])
                targets = targets[targets[:, 0] >= 0]
            if not len(targets) or not (cells := _cells(patch.positions, examples, table)).size:
                continue
            on_device = (
                torch.as_tensor(cells).to(self._adapter.device),
                torch.as_tensor(targets).to(self._adapter.device),
            )
            layers, starts = np.unique(targets[:, 1], return_index=True)
            for layer, lo, hi in zip(layers.tolist(), starts, [*starts[1:], len(targets)], strict=True):
                if isinstance(patch.value, Activations):
                    whole = bool(targets[lo, 2] == WHOLE)
                    edit = partial(_write, patch, layer, on_device[0], on_device[1][lo:hi], is_base, whole)
                else:
                    edit = partial(_call, plan, patch, layer, cells, targets[lo:hi], is_base)
                self._edits[patch.site, layer].append(edit)

    def add_reads(
        self, plan: Plan, examples: Sequence[int], table: Ints, outputs: Sequence[Tensor], variants: Ints
    ) -> None:
        """Copy what the plan reads into `outputs`. In `variants`, -1 is the base."""
        slots = torch.as_tensor(variants + 1).to(self._adapter.device)
        for read, output in zip(plan.reads, outputs, strict=True):
            if (cells := _cells(read.positions, examples, table)).size:
                on_device = torch.as_tensor(cells).to(output.device)
                for i, layer in enumerate(read.layers):
                    self._reads[read.site, layer].append((output[:, :, i], on_device, slots))


def generator_for(name: str) -> torch.Generator:
    """A generator whose seed depends on the name alone, in any process."""
    return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]))


def _cells(positions: Positions, examples: Sequence[int], table: Ints) -> Ints:
    """The rows (example, index from the end of its positions, row in the pass, position), for cells in the pass."""
    counts = np.array([len(positions[e]) for e in examples])
    at = np.fromiter(chain.from_iterable(positions[e] for e in examples), np.int64, counts.sum())
    which = np.repeat(np.arange(len(examples)), counts)
    slots = np.arange(len(at)) - counts.cumsum()[which]
    rows = np.where(at < table.shape[1], table[which, np.minimum(at, table.shape[1] - 1)], -1)
    return np.stack([np.asarray(examples)[which], slots, rows, at])[:, rows >= 0]


def _write(patch: Patch, layer: int, cells: Tensor, targets: Tensor, is_base: bool, whole: bool, x: Tensor) -> None:
    examples, places, rows, _ = cells.to(x.device)
    variants, _, units = targets.to(x.device).T
    value = patch.value.values[:, patch.value.layers.index(layer)].to(x.device)
    value = value[examples % len(value), places % value.shape[1]]
    if patch.site == "pattern" and (value.shape[-1] > 1 or patch.value.positions):
        value = torch.nn.functional.pad(value, (0, x.shape[-1] - value.shape[-1]))
    value = value.expand(-1, *x.shape[2:])
    who: slice | Tensor = slice(None) if is_base else variants[:, None]
    index = (who, rows) if whole else (who, rows, units[:, None])
    if not whole:
        value = value[:, units].transpose(0, 1)
    x[index] = (x[index] + value if patch.add else value).to(x.dtype)


def _call(plan: Plan, patch: Patch, layer: int, cells: Ints, targets: Ints, is_base: bool, x: Tensor) -> None:
    # While generating, earlier tokens are not seen again, so the function gets one token at a time.
    groups = np.arange(cells.shape[1]) if plan.steps else cells[0]
    for group in np.unique(groups):
        examples, _, rows, positions = cells[:, groups == group]
        prompt, length = plan.prompts[examples[0]], len(plan.tokens[examples[0]])
        view = x[..., :length] if patch.site == "pattern" else x
        for variant, _, unit in targets.tolist():
            name = repr((plan.seed, prompt.id, patch.site, layer, unit, int(positions[0])))
            for v in range(len(x)) if is_base else [variant]:
                index = (v, torch.as_tensor(rows), *([] if unit == WHOLE else [unit]))
                context = EditContext(prompt, patch.site, layer, positions.tolist(), generator_for(name))
                old = view[index]
                new = patch.value(old.to(torch.float32, copy=True), context)
                if not isinstance(new, Tensor) or new.shape != old.shape:
                    raise PatchlensError(f"An edit's function must return a tensor of the shape {list(old.shape)}.")
                view[index] = (old + new.to(x.device) if patch.add else new).to(x)
