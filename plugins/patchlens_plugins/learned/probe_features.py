"""Reads the activations that probes are fitted to. They are too large to store, so each worker reads its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchlens import Example, Model, Prompt
from patchlens_plugins.learned.probe_labels import Labels

# Fitting needs copies of the features, some in float64, and for few examples more room for weights than for features.
_BYTES_PER_FITTED_FEATURE = 64
_FEWEST_EXAMPLES = 512


@dataclass(frozen=True, eq=False)
class Subset:
    """The examples of one subset, and how they are split."""

    name: str | None
    examples: list[Example]
    indices: list[Sequence[int]]  # Each example's probed tokens.
    labels: dict[str, Labels]  # By tag.
    is_test: Tensor  # [example]
    groups: Tensor  # [test example]: the same number for related examples.
    unseen: Tensor  # [token, test example]: whether it counts towards the score.
    prompts: list[Prompt] | None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"prompts": None}  # They belong to one process's model. Another worker makes its own.


class Place(NamedTuple):
    """Where one probe reads."""

    layer: int
    head: int | None
    token_index: int | None


class Features:
    """A pass that reaches a layer has been through those below it. So it keeps all the probed layers that fit."""

    def __init__(self, site: str, layers: list[int], is_each: bool) -> None:
        self.site, self.layers, self.is_each = site, layers, is_each
        self._subset: Subset | None = None
        self._held_layers: list[int] = []
        self._held = torch.empty(0)  # [layer, example, position, head, feature]

    def shape(self, model: Model, subset: Subset) -> tuple[int, int]:
        """The number of probes per layer, and of features per probe."""
        site, positions = model.site(self.site), len(subset.indices[0])
        probes = (positions if self.is_each else 1) * (site.shape[0] if site.unit == "head" else 1)
        return probes, positions * prod(site.shape) // probes

    def in_groups(
        self, model: Model, subset: Subset, layers: list[int], tokenize: Callable[[list[Example]], list[Prompt]]
    ) -> Iterator[tuple[list[Place], Tensor]]:
        """As many probes at a time as can be fitted at once, with their [probe, example, feature] on the device."""
        has_heads, (_, width) = model.site(self.site).unit == "head", self.shape(model, subset)
        while layers:
            if subset is not self._subset or layers[0] not in self._held_layers:
                self._read(model, subset, subset.prompts or tokenize(subset.examples), layers[0])
            ready = [self._held_layers.index(layer) for layer in layers if layer in self._held_layers]
            layers = layers[len(ready) :]
            _, _, positions, heads, _ = self._held.shape
            cells = [(i, t, h) for i in ready for t in range(positions if self.is_each else 1) for h in range(heads)]
            needed = _BYTES_PER_FITTED_FEATURE * width * max(len(subset.examples), _FEWEST_EXAMPLES)
            count = max(1, model.budget.bytes // needed)
            for start in range(0, len(cells), count):
                group = cells[start : start + count]
                places = [
                    Place(self._held_layers[i], h if has_heads else None, t if self.is_each else None)
                    for i, t, h in group
                ]
                layer, token, head = np.transpose(group)
                x = self._held[layer, :, token, head] if self.is_each else self._held[layer, :, :, head].flatten(2)
                yield places, x.to(model.device)

    def _read(self, model: Model, subset: Subset, prompts: list[Prompt], first: int) -> None:
        self._subset, self._held = None, torch.empty(0)  # Its room is needed.
        site, at = model.site(self.site), subset.indices
        heads = site.shape[0] if site.unit == "head" else 1
        shape = len(prompts), len(at[0]), heads, prod(site.shape) // heads
        fitting = model.budget.bytes // (4 * prod(shape))
        layers = self.layers[self.layers.index(first) :][: max(1, fitting)]
        held = torch.empty(len(layers), *shape, device=model.device if fitting else "cpu")
        for examples, positions, (values,) in model.stream(prompts, [self.site], at, layers):
            if not self.is_each:
                positions = [[at[e].index(token) for token in own] for e, own in zip(examples, positions, strict=True)]
            values = values.to(held).transpose(0, 1).reshape(len(layers), len(examples), -1, *shape[2:])
            held[:, torch.tensor(examples)[:, None], torch.tensor(positions)] = values
        self._subset, self._held_layers, self._held = subset, layers, held
