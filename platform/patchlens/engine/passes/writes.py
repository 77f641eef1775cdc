"""What an edit does to the activations of one pass, which are [variant, row, *site.shape]."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchlens.engine.edits import EditContext, Pointwise
from patchlens.engine.plan.plan import WHOLE, Patch, Plan
from patchlens.errors import PatchlensError


class Place(NamedTuple):
    """Where one patch falls in one pass, at one layer."""

    patch: Patch
    layer: int
    cells: Tensor  # The rows: example, index from the end of its positions, row in the pass, position.
    targets: Tensor  # Rows of (variant, layer, unit).
    is_base: bool
    is_whole: bool


def generator_for(name: str) -> torch.Generator:
    """A generator whose seed depends on the name alone, in any process."""
    return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]))


def write(place: Place, x: Tensor) -> None:
    """One indexed write for all of the patch's variants."""
    variants = slice(None) if place.is_base else place.targets[:, :1].to(x.device)
    index, new = _written(place, x, variants)
    x[index] = _causal(place, x, index, new, place.cells[3])


def compare(place: Place, moved: Tensor, x: Tensor) -> None:
    """Count, by example and variant, the cells of the base run `x` that `write` would change."""
    variants = place.targets[:, :1]
    index, new = _written(place, x, torch.zeros_like(variants, device=x.device))
    differs = (new != x[index]).view(len(variants), place.cells.shape[1], -1).any(-1)
    moved.index_put_((place.cells[0], variants), differs.to(moved), accumulate=True)


def _written(place: Place, x: Tensor, variants: Tensor | slice) -> tuple[tuple[Tensor | slice, ...], Tensor]:
    """An index into `x`, and what is to stand there."""
    patch, (examples, slots, rows, _) = place.patch, place.cells.to(x.device)
    _, _, units = place.targets.to(x.device).T
    index = (variants, rows) if place.is_whole else (variants, rows, units[:, None])
    if isinstance(patch.value, Pointwise):
        old = x[index].float()
        return index, _result(_like(old, patch.value.function(old)), patch.add, x, index)
    value = patch.value.values[:, patch.value.layers.index(place.layer)].to(x.device)
    value = value[examples % len(value), slots % value.shape[1]]
    if patch.site == "pattern" and (value.shape[-1] > 1 or patch.value.positions):
        value = torch.nn.functional.pad(value, (0, x.shape[-1] - value.shape[-1]))
    value = value.expand(-1, *x.shape[2:])
    return index, _result(value if place.is_whole else value[:, units].transpose(0, 1), patch.add, x, index)


def _causal(place: Place, x: Tensor, index: Any, new: Tensor, positions: Tensor) -> Tensor:
    """No edit of a pattern makes a token attend to a later one. `new` is [..., position, (head,) key]."""
    if place.patch.site != "pattern":
        return new
    is_ahead = torch.arange(x.shape[-1], device=x.device) > positions.to(x.device)[:, None]
    return torch.where(is_ahead[:, None] if place.is_whole else is_ahead, x[index], new)


def _like(old: Tensor, new: object) -> Tensor:
    if not isinstance(new, Tensor) or new.shape != old.shape:
        raise PatchlensError(f"An edit's function must return a tensor of the shape {list(old.shape)}.")
    return new.to(old.device)


def _result(value: Tensor, add: bool, x: Tensor, index: Any) -> Tensor:
    if add:
        return (x[index] + value).to(x.dtype)
    if x.dtype == torch.float64:  # Users see float32. Where they give back what they saw, the further digits stay.
        return torch.where(value == x[index].to(value.dtype), x[index], value.to(x.dtype))
    return value.to(x.dtype)


def call(plan: Plan, place: Place, note: Callable[[int, int, Tensor], None] | None, x: Tensor) -> None:
    """Call the patch's function once per example and target. `note` hears whether each call changed anything."""
    patch, cells = place.patch, place.cells
    groups = torch.arange(cells.shape[1]) if plan.token_by_token else cells[0]
    for group in groups.unique():
        examples, _, rows, positions = cells[:, groups == group]
        e, positions = int(examples[0]), positions.tolist()
        view = x[..., : len(plan.tokens[e])] if patch.site == "pattern" else x
        for variant, _, unit in place.targets.tolist():
            name = repr((plan.seeds[e], patch.site, place.layer, unit, positions[0], patch.draw))
            for v in range(len(x)) if place.is_base else [variant]:
                index = (v, rows, *([] if unit == WHOLE else [unit]))
                context = EditContext(plan.prompts[e], patch.site, place.layer, positions, generator_for(name))
                old = view[index]
                new = _like(old, patch.value(old.to(torch.float32, copy=True), context))
                view[index] = _causal(place, view, index, _result(new, patch.add, view, index), torch.tensor(positions))
                if note:
                    note(e, v, (view[index] != old).any())
