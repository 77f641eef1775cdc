"""What an ablated activation is replaced by."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from patchlens import (
    Activations,
    Component,
    Context,
    Edit,
    Method,
    Model,
    OtherTask,
    PatchlensError,
    Prompt,
    grouped,
    option,
)

Kind = Literal["mean", "position_mean", "zero", "resample", "corrupt"]
Units = Sequence[tuple[int, int | None]]
_MOST_PER_SUBSET = 256
_POSITIONS_AT_ONCE = 1024


class Replacing(Method):
    """A method that ablates. Means and samples come from the reference task's examples of the same subset."""

    ablate: Kind = option(
        "mean",
        "The replacement: one mean over the ablated positions, a mean per position (aligned at the end), zero, "
        "a random reference example's activation, or the corrupt prompt's.",
    )
    reference: OtherTask = option(
        None, "The task to take means from, as `name:key=value,...`. Default: the task's choice."
    )

    def references(self, context: Context, places: Sequence[tuple[str, str]]) -> dict[tuple[str, str, str | None], Any]:
        """For each (site, position, subset): the mean, or the reference examples to draw from."""
        if self.ablate in ("zero", "corrupt") or not places:
            return {}
        examples, found = list((self.reference or context.task.reference()).examples()), {}
        for subset in dict.fromkeys(example.subset for example in context.examples):
            alike = [example for example in examples if example.subset == subset] or examples
            alike = random.Random(self.seed).sample(alike, min(len(alike), _MOST_PER_SUBSET))
            for site, at in places:
                if self.ablate == "resample":
                    found[site, at, subset] = alike
                else:
                    found[site, at, subset] = _mean(context.model, context.model.tokenize(alike), site, at, self.ablate)  # type: ignore[assignment]
        return found

    def replacer(
        self, model: Model, prompts: Sequence[Prompt], site: str, at: str
    ) -> Callable[[Mapping[str | None, Units] | None], list[Edit]]:
        """A function from each subset's units (None: all of them) to the edits that ablate those."""
        edits = {}
        for group in grouped(prompt.example.subset for prompt in prompts):
            subset, value = prompts[group[0]].example.subset, self._value(model, prompts, group, site, at)
            edits[subset] = Edit(site, at=at, value=value, only=group)
        return lambda units: [
            edit if units is None else replace(edit, units=units.get(subset, ())) for subset, edit in edits.items()
        ]

    def _value(self, model: Model, prompts: Sequence[Prompt], group: list[int], site: str, at: str) -> Any:
        if self.ablate in ("zero", "corrupt"):
            return 0.0 if self.ablate == "zero" else [prompt.corrupt for prompt in prompts]
        prepared = self.prepared[site, at, prompts[group[0]].example.subset]
        if self.ablate == "resample":
            drawn = {e: self._draw(model, prompts[e], prepared, at) for e in group}
            at_end = [
                drawn[e].positions(at)[len(drawn[e].positions(at)) - len(p.positions(at)) :] if e in drawn else ()
                for e, p in enumerate(prompts)
            ]
            return model.read([drawn.get(e, prompt) for e, prompt in enumerate(prompts)], site, at_end)
        # Positions that no reference prompt reaches get the first entry, which is the mean over all positions.
        values = prepared.values.to(model.device)
        short = max(len(prompts[e].positions(at)) for e in group) - values.shape[2]
        if self.ablate == "position_mean" and short > 0:
            values = torch.cat([values[:, :, :1]] * short + [values], 2)
        return replace(prepared, values=values)

    def _draw(self, model: Model, prompt: Prompt, examples: list[Any], at: str) -> Prompt:
        for example in random.Random(f"{self.seed} {prompt.id}").sample(examples, len(examples)):
            (other,) = model.tokenize(example)
            if other.tokens != prompt.tokens and len(other.positions(at)) >= len(prompt.positions(at)):
                return other
        raise PatchlensError(
            f"Example {prompt.id!r}: no other reference example has as many tokens at {at}. Use a mean."
        )


def _mean(model: Model, prompts: list[Prompt], site: str, at: str, kind: Kind) -> Activations:
    if site == "pattern" and len({len(prompt.tokens) for prompt in prompts}) > 1:
        raise PatchlensError("Patterns of prompts that differ in length have no mean. Ablate z instead.")
    width = max(len(prompt.positions(at)) for prompt in prompts)
    if not width:
        raise PatchlensError(
            f"The position {at} is empty in every reference example of subset {prompts[0].example.subset}."
        )
    total, counts, step = None, torch.zeros(width), max(1, _POSITIONS_AT_ONCE // width)
    for start in range(0, len(prompts), step):
        read = model.read(prompts[start : start + step], site, at)
        if total is None:
            total = read.values.new_zeros(len(read.layers), width, *read.values.shape[3:])
        total[:, width - read.values.shape[2] :] += read.values.sum(0)
        for positions in read.positions:
            counts[width - len(positions) :] += 1
    assert total is not None
    total = total.cpu()
    means = [total.sum(1, keepdim=True) / counts.sum()]
    if kind == "position_mean":
        means.append(total / counts.view(-1, *[1] * (total.ndim - 2)))
    return Activations(torch.cat(means, 1)[None], site, model.layers(site))


def by_subset(components: Sequence[Component], prompts: Sequence[Prompt]) -> dict[str | None, Units]:
    """The units that apply to each subset, in the order given."""
    return {
        subset: list(dict.fromkeys((c.layer, c.index) for c in components if c.subset in (None, subset)))
        for subset in {prompt.example.subset for prompt in prompts}
    }


def all_units(model: Model, site: str, layers: Sequence[int] = ()) -> list[tuple[int, int | None]]:
    shape = model.site(site)
    return [
        (layer, index)
        for layer in model.layers(site, layers)
        for index in (range(shape.shape[0]) if shape.unit else [None])
    ]
