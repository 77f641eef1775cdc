"""Edits and reads as data, and the labelled tensors that come back."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchlens.contracts.address import from_text
from patchlens.engine.text.prompts import Prompt
from patchlens.errors import PatchlensError

# A position as `Prompt.positions` takes it, or the token indices of each example.
At = str | int | Sequence[Sequence[int]]


@dataclass(frozen=True)
class Activations:
    """One site's activations in float32: `values` is [example, layer, position, *site.shape].

    Examples with fewer positions than others are padded with zeros at the front, so positions align at their ends.
    So are the keys of `pattern`.
    """

    values: Tensor
    site: str
    layers: Sequence[int]
    positions: Sequence[Sequence[int]] = ()
    prompts: Sequence[Prompt] = field(default=(), repr=False)  # Those that were read.
    key_counts: Sequence[int] = field(default=(), repr=False)  # For `pattern`: each example's keys.

    def of(self, example: int) -> Tensor:
        """One example's values, [layer, position, ...], without padding."""
        values = self.values[example, :, self.values.shape[2] - len(self.positions[example]) :]
        return values[..., -self.key_counts[example] :] if self.key_counts else values

    def pooled(self) -> Tensor:
        """[example, layer, ...]: the mean over each example's positions."""
        counts = self.values.new_tensor([len(positions) for positions in self.positions])
        return self.values.sum(2) / counts.view(-1, *[1] * (self.values.ndim - 2))

    def mean(self) -> Activations:
        """The mean over examples and positions, which as an edit's value serves any example and position."""
        total = sum(len(positions) for positions in self.positions)
        return Activations(self.values.sum((0, 2), keepdim=True) / total, self.site, self.layers)


@dataclass(frozen=True)
class EditContext:
    """Where a function is being applied. `generator` is on the CPU, and its seed does not depend on batching."""

    prompt: Prompt
    site: str
    layer: int
    positions: Sequence[int]
    generator: torch.Generator


Function = Callable[[Tensor, EditContext], Tensor]


@dataclass(frozen=True)
class Pointwise:
    """A function of one token's activation, which gets many tokens at once: [..., *shape], in float32.

    The shape is the site's, or that of one head or neuron if the edit names any.
    """

    function: Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Edit:
    """Writes `value` at a site. With no layer, head or neuron it covers all of them; `units` lists (layer, index).

    `value` is one of:
    - a number, or a tensor that broadcasts to the site's shape at one token;
    - `Activations`, which may differ by example, layer and position;
    - a list of prompts, one per example, whose own activations at the same place are written;
    - a `Pointwise` function;
    - any function of the activation ([position, ...], with the head or neuron picked out) and an `EditContext`.
    """

    site: str
    layer: int | None = None
    head: int | None = None
    neuron: int | None = None
    _: KW_ONLY
    at: At = "last"
    value: float | Tensor | Activations | Sequence[Prompt] | Pointwise | Function = 0.0
    add: bool = False  # Add the value to what is there.
    units: Sequence[tuple[int, int | None]] | None = None
    only: Collection[int] | None = None  # The indices of the examples that it applies to.

    def __post_init__(self) -> None:
        if isinstance(self.layer, str):
            self._read_place(self.layer)
        for name, given in (("units", self.units), ("only", self.only)):
            if isinstance(given, Iterator):  # It is gone through more than once.
                object.__setattr__(self, name, list(given))
        if isinstance(self.at, np.integer):
            object.__setattr__(self, "at", int(self.at))
        for name, index in (("layer", self.layer), ("head", self.head), ("neuron", self.neuron)):
            if index is None:
                continue
            try:
                object.__setattr__(self, name, operator.index(index))
            except TypeError:
                raise PatchlensError(f"A {name} is a whole number, not {index!r}. Write a head as '9.6'.") from None
            if self.units is not None:
                raise PatchlensError("An edit takes `units`, or else a layer, head or neuron, but not both.")

    def _read_place(self, text: str) -> None:
        try:
            place = from_text(text)
        except ValueError:
            raise PatchlensError(f"{text!r} is no place: write a layer, or layer.head such as '9.6'.") from None
        if place.site not in (None, self.site) or (
            place.index is not None and (self.head, self.neuron) != (None, None)
        ):
            raise PatchlensError(f"An edit names its place twice: as {text!r}, and by its other arguments.")
        object.__setattr__(self, "layer", place.layer)
        if place.index is not None:
            object.__setattr__(self, "head", place.index)


Variant = Edit | Sequence[Edit]


def edits_of(variant: Variant) -> Sequence[Edit]:
    if isinstance(variant, Edit):
        return (variant,)
    if not isinstance(variant, Sequence) or not all(isinstance(edit, Edit) for edit in variant):
        raise PatchlensError(f"Edits are given as an Edit or a list of them, not as {variant!r:.60}.")
    return variant


@dataclass(frozen=True)
class Read:
    """A site to read, at some positions and layers (by default all)."""

    site: str
    at: At = "last"
    layers: int | Sequence[int] | None = None


@dataclass(frozen=True)
class Sweep:
    """A metric under each variant, [example, variant], and its `baseline` under the base edits alone, [example]."""

    values: Tensor
    baseline: Tensor
    prompts: Sequence[Prompt]
    variants: Sequence[Variant]

    def columns(self, *labels: str) -> dict[str, Any]:
        """`example_id`, `value`, and the named fields of each variant's first edit, ready for `Row.columns`."""
        edits = [edits_of(variant)[0] for variant in self.variants]
        named = {label: [getattr(edit, label) for edit in edits] for label in labels}
        return {"example_id": example_ids(self.prompts, 2), "value": self.values, **named}


def example_ids(prompts: Sequence[Prompt], ndim: int = 1) -> np.ndarray[Any, Any]:
    """The ids along the first of `ndim` axes, to broadcast against [example, ...] in `Row.columns`."""
    return np.array([prompt.id for prompt in prompts], dtype=object).reshape(-1, *[1] * (ndim - 1))
