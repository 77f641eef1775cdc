"""Checks what an edit writes, and matches it to the positions at which it is written."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from patchlens.contracts.adapter import Site
from patchlens.engine.edits import Activations, At, Edit, Pointwise
from patchlens.engine.plan.plan import Plan, Positions, Source
from patchlens.engine.text.prompts import Prompt, Tokens, check_same_length
from patchlens.errors import PatchlensError


def positions_of(prompts: Sequence[Prompt], tokens: Sequence[Tokens], at: At) -> Positions:
    """Each example's token indices."""
    if isinstance(at, str | int):
        return [prompt.positions(at) for prompt in prompts]
    if not hasattr(at, "__len__") or len(at) != len(prompts) or not all(hasattr(own, "__len__") for own in at):
        raise PatchlensError(f"`at` must be a position's name, an index, or {len(prompts)} lists of token indices.")
    for prompt, row, indices in zip(prompts, tokens, at, strict=True):
        if len(indices) and (not 0 <= min(indices) <= max(indices) < len(row) or len(set(indices)) < len(indices)):
            raise PatchlensError(f"Example {prompt.id!r}: token indices must differ, and lie in 0 to {len(row) - 1}.")
    return at


def value_of(
    edit: Edit,
    site: Site,
    prompts: Sequence[Prompt],
    tokens: Sequence[Tokens],
    positions: Positions,
    layers: list[int],
    key: int,
) -> Any:
    """A function, a `Source`, or `Activations` whose last positions are the edit's, and whose keys count from 0."""
    value = edit.value
    if callable(value) or isinstance(value, Pointwise):
        return value
    if isinstance(value, list | tuple):
        return _source(edit, prompts, tokens, positions, value, key)
    activations = value if isinstance(value, Activations) else _constant(edit, site, layers)
    examples, _, _, *shape = activations.values.shape
    fits = [size in (1, wanted) for size, wanted in zip(shape, site.shape, strict=False)]
    if len(shape) != len(site.shape) or not all(fits[:1] if edit.site == "pattern" else fits):
        raise PatchlensError(f"A value of shape {shape} does not fit {edit.site}, which is {list(site.shape)} a token.")
    if examples not in (1, len(prompts)) or not set(layers) <= set(activations.layers):
        raise PatchlensError(f"The value for {edit.site} needs 1 or {len(prompts)} examples, and layers {layers}.")
    if edit.site == "pattern" and (shape[-1] > 1 or activations.positions):
        activations = _keys_from_zero(activations, prompts, positions, is_padded=activations is value)
    return (_by_position if activations.positions else _by_end)(edit, activations, prompts, positions)


def _constant(edit: Edit, site: Site, layers: list[int]) -> Activations:
    try:
        tensor = torch.as_tensor(edit.value, dtype=torch.float32)
    except (TypeError, ValueError):
        raise PatchlensError(f"An edit cannot write {edit.value!r:.60}. For prompts, give a list of them.") from None
    tensor = tensor.reshape(1, 1, 1, *[1] * (len(site.shape) - tensor.ndim), *tensor.shape)
    return Activations(tensor.expand(1, len(layers), *tensor.shape[2:]), edit.site, layers)


def _by_end(edit: Edit, value: Activations, prompts: Sequence[Prompt], positions: Positions) -> Activations:
    """A value that does not say where it was read. Its last positions serve, but an index could mean any of them."""
    width, most = value.values.shape[2], max(map(len, positions))
    is_named = isinstance(edit.at, str) and not re.fullmatch(r"-?\d+|.*\[-?\d+\]", edit.at)
    if width > 1 and most and (most > width or (most < width and not is_named)):
        prompt = prompts[[len(indices) for indices in positions].index(most)]
        raise PatchlensError(f"Example {prompt.id!r}: the edit has {most} positions and its value {width}.")
    return value


def _by_position(edit: Edit, value: Activations, prompts: Sequence[Prompt], positions: Positions) -> Activations:
    """A value that was read. With as many positions as the edit, they are written in order. Else they are picked."""
    examples, _, width, *_ = value.values.shape
    held = [value.positions[e % examples] for e in range(len(prompts))]
    pairs = list(zip(held, positions, strict=True))
    if all(not len(wanted) or len(own) == len(wanted) <= width or (width == 1 and len(own)) for own, wanted in pairs):
        return value
    slots = torch.zeros(len(prompts), max(map(len, positions)), dtype=torch.long)
    for e, (prompt, (own, wanted)) in enumerate(zip(prompts, pairs, strict=True)):
        source = value.prompts[e % examples] if value.prompts else prompt
        chosen = _pick(edit.at, wanted, list(own), source)
        if chosen is None or len(own) > width:
            raise PatchlensError(
                f"Example {prompt.id!r}: the edit has {len(wanted)} positions and its value {len(own)}, "
                "which cannot be matched to them. Read the value where it is to be written."
            )
        slots[e, slots.shape[1] - len(chosen) :] = torch.tensor(chosen, dtype=torch.long) + width - len(own)
    picked = value.values[torch.arange(len(prompts))[:, None] % examples, :, slots]  # [example, position, layer, ...]
    return Activations(picked.transpose(1, 2), value.site, value.layers, positions)


def _pick(at: At, wanted: Sequence[int], held: list[int], source: Prompt) -> list[int] | None:
    """For each wanted position, which held one to write: the one that `at` names in the prompt that was read."""
    if len(wanted) in (0, len(held)):
        return list(range(len(wanted)))
    if len(held) == 1:
        return [0] * len(wanted)
    with suppress(PatchlensError):
        theirs = source.positions(at) if isinstance(at, str | int) else wanted
        slot_of = {position: slot for slot, position in enumerate(held)}
        if len(theirs) == len(wanted) and all(position in slot_of for position in theirs):
            return [slot_of[position] for position in theirs]
    return None


def _keys_from_zero(
    value: Activations, prompts: Sequence[Prompt], positions: Positions, is_padded: bool
) -> Activations:
    """Patterns as the executors lay them out. Those that were read have their keys padded at the front."""
    examples, width, counts = len(value.values), value.values.shape[-1], []
    for e, (prompt, indices) in enumerate(zip(prompts, positions, strict=True)):
        if len(indices) and value.prompts:
            check_same_length(prompt, value.prompts[e % examples])
        elif len(indices) and (width < len(prompt.tokens) if is_padded else width != len(prompt.tokens)):
            raise PatchlensError(
                f"Example {prompt.id!r} has {len(prompt.tokens)} tokens, and the pattern {width} keys."
            )
        counts.append(value.key_counts[e % examples] if value.key_counts else min(width, len(prompt.tokens)))
    if not is_padded or all(count == width for count in counts):
        return value
    shifted: Tensor = value.values.new_zeros(len(prompts), *value.values.shape[1:])
    for e, count in enumerate(counts):
        shifted[e, ..., :count] = value.values[e % examples, ..., width - count :]
    labels = [value.positions[e % examples] for e in range(len(prompts))] if value.positions else ()
    sources = [value.prompts[e % examples] for e in range(len(prompts))] if value.prompts else ()
    return replace(value, values=shifted, positions=labels, prompts=sources)


def _source(
    edit: Edit,
    prompts: Sequence[Prompt],
    tokens: Sequence[Tokens],
    positions: Positions,
    others: Sequence[Any],
    key: int,
) -> Source:
    if len(others) != len(prompts) or not all(isinstance(other, Prompt) for other in others):
        raise PatchlensError(f"A list as an edit's value must hold one Prompt for each of the {len(prompts)} examples.")
    # What follows a prompt, such as the start of its answer, follows the other one too.
    rows = [other.tokens + row[len(p.tokens) :] for p, other, row in zip(prompts, others, tokens, strict=True)]
    is_all = isinstance(edit.at, str) and edit.at == "all"
    theirs = list(
        positions if is_all else positions_of(others, rows, edit.at if isinstance(edit.at, str | int) else positions)
    )
    for e, (prompt, other) in enumerate(zip(prompts, others, strict=True)):
        if not len(positions[e]):
            theirs[e] = ()
        elif is_all or edit.site == "pattern":
            check_same_length(prompt, other)
        if len(theirs[e]) != len(positions[e]):
            raise PatchlensError(
                f"Example {prompt.id!r}: {edit.at} has {len(positions[e])} tokens in one prompt and {len(theirs[e])} "
                f"in the other. Use one token of it, such as {edit.at}[-1]."
            )
    return Source(Plan(others, rows), theirs, key)
