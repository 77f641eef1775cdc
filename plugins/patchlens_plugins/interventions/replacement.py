"""What an ablated activation is replaced by."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Literal

import torch

from patchlens import (
    Activations,
    Context,
    Edit,
    Example,
    Method,
    Model,
    OtherTask,
    PatchlensError,
    Prompt,
    grouped,
    option,
)
from patchlens_plugins.common.places import Selection

Kind = Literal["mean", "position_mean", "zero", "resample", "corrupt"]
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

    def unused_options(self) -> Mapping[str, str]:
        return {"reference": "ablate to be a mean or resample"} if self.ablate in ("zero", "corrupt") else {}

    def references(self, context: Context, places: Sequence[tuple[str, str]]) -> dict[Any, Any]:
        """For each (site, position, subset): the mean, or the reference examples to draw from."""
        if self.ablate in ("zero", "corrupt") or not places:
            return {}
        examples = list((self.reference or context.task.reference()).examples())
        found: dict[Any, Any] = {}
        for group in grouped(example.subset for example in context.examples):
            own = [context.examples[i] for i in group]
            alike = self._references_for(own, examples, places)
            alike = random.Random(self.seed).sample(alike, min(len(alike), _MOST_PER_SUBSET))
            if self.ablate == "resample":
                found |= {(site, at, own[0].subset): alike for site, at in places}
                continue
            prompts = self.prompts_for(context.model, alike)
            found |= {(*place, own[0].subset): _mean(context.model, prompts, *place, self.ablate) for place in places}
        return found

    def _references_for(
        self, own: Sequence[Example], examples: list[Example], places: Sequence[tuple[str, str]]
    ) -> list[Example]:
        """Those of the same subset, or else all. Unless asked for, a prompt is not its own only reference."""
        alike = [example for example in examples if example.subset == own[0].subset] or examples
        prompts = {_text(example) for example in alike}
        is_over_positions = self.ablate == "mean" and all(at == "all" for _, at in places)
        if self.reference or len(prompts) > 1 or is_over_positions or not prompts & {_text(example) for example in own}:
            return alike
        if others := [example for example in examples if _text(example) not in prompts]:
            return others
        raise PatchlensError(
            f"Example {own[0].id!r} is the only reference prompt, so each activation would be replaced by itself. "
            "Give more prompts, name others with -P reference=TASK_OR_FILE, or use -P ablate=zero or corrupt."
        )

    def replacements(self, model: Model, prompts: Sequence[Prompt], site: str, at: str) -> dict[str | None, Edit]:
        """For each subset, the edit that ablates all of a site."""
        return {
            prompts[group[0]].example.subset: Edit(
                site, at=at, value=self._value(model, prompts, group, site, at), only=group
            )
            for group in grouped(prompt.example.subset for prompt in prompts)
        }

    def ablator(self, model: Model, prompts: Sequence[Prompt], at: str) -> Callable[[Selection], list[Edit]]:
        """A function from each subset's places to the edits that ablate those. All of its edits share their values."""
        whole = cache(lambda site: self.replacements(model, prompts, site, at))
        subsets = dict.fromkeys(prompt.example.subset for prompt in prompts)

        def ablate(selection: Selection) -> list[Edit]:
            units = defaultdict(list)
            for subset in subsets:
                for site, layer, unit in selection.get(subset, ()):
                    units[site, subset].append((layer, unit))
            return [replace(whole(site)[subset], units=own) for (site, subset), own in units.items()]

        return ablate

    def _value(self, model: Model, prompts: Sequence[Prompt], group: list[int], site: str, at: str) -> Any:
        if self.ablate in ("zero", "corrupt"):
            return 0.0 if self.ablate == "zero" else [prompt.corrupt for prompt in prompts]
        prepared = self.prepared[site, at, prompts[group[0]].example.subset]
        if self.ablate == "resample":
            drawn = {e: self._draw(model, prompts[e], prepared, site, at) for e in group}
            at_end = [
                drawn[e].positions(at)[len(drawn[e].positions(at)) - len(p.positions(at)) :] if e in drawn else ()
                for e, p in enumerate(prompts)
            ]
            return model.read([drawn.get(e, prompt) for e, prompt in enumerate(prompts)], site, at_end)
        values = prepared.values.to(model.device)
        if self.ablate == "position_mean":
            # Positions that no reference prompt reaches get the first entry, which is the mean over all positions.
            width = max(1, *(len(prompts[e].positions(at)) for e in group))
            values = torch.cat([values[:, :, :1]] * (width - values.shape[2]) + [values], 2)[:, :, -width:]
        return replace(prepared, values=values)

    def _draw(self, model: Model, prompt: Prompt, examples: list[Example], site: str, at: str) -> Prompt:
        for example in random.Random(f"{self.seed} {prompt.id}").sample(examples, len(examples)):
            (other,) = self.prompts_for(model, [example])
            keys_fit = site != "pattern" or len(other.tokens) == len(prompt.tokens)
            if other.tokens != prompt.tokens and keys_fit and len(other.positions(at)) >= len(prompt.positions(at)):
                return other
        raise PatchlensError(
            f"Example {prompt.id!r}: no other reference example has as many tokens at {at}. Use a mean."
        )


def _text(example: Example) -> object:
    return example.prompt if isinstance(example.prompt, str) else tuple(example.prompt)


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
