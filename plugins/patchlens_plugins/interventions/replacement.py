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
    Task,
    grouped,
    option,
)
from patchlens_plugins.common.places import Selection

Kind = Literal["mean", "position_mean", "zero", "resample", "corrupt"]
Place = tuple[str, str]  # A site and a position.
_MOST_PER_SUBSET = 256  # Reference examples.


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

    def replacements(self, context: Context, places: Sequence[Place]) -> "Replacements":
        return Replacements(context, self.ablate, self.reference, places)


class Replacements:
    """For some places and each subset of a run: the mean, or the reference prompts to draw from."""

    def __init__(self, context: Context, kind: Kind, reference: Task | None, places: Sequence[Place]) -> None:
        self.kind, self.seed = kind, context.model.seed
        self._means: dict[tuple[Place, str | None], Activations] = {}
        self._pools: dict[str | None, list[Prompt]] = {}
        if kind in ("zero", "corrupt") or not places:
            return
        examples = list((reference or context.task.reference()).examples())
        for group in grouped(example.subset for example in context.examples):
            own, subset = [context.examples[i] for i in group], context.examples[group[0]].subset
            alike = [example for example in examples if example.subset == subset] or examples
            if not reference and not (kind == "mean" and all(at == "all" for _, at in places)):
                alike = _other_than(own, alike, examples)
            prompts = context.tokenize(random.Random(self.seed).sample(alike, min(len(alike), _MOST_PER_SUBSET)))
            if kind == "resample":
                self._pools[subset] = [Prompt(p.example, p.tokens, p.spans, p.right_answers) for p in prompts]
            else:
                self._means |= {(place, subset): _mean(context.model, prompts, *place, kind) for place in places}

    def of_site(self, model: Model, prompts: Sequence[Prompt], site: str, at: str) -> dict[str | None, Edit]:
        """For each subset, the edit that ablates all of a site."""
        edits = {}
        for group in grouped(prompt.example.subset for prompt in prompts):
            value = self._value(model, prompts, group, site, at)
            edits[prompts[group[0]].example.subset] = Edit(site, at=at, value=value, only=group)
        return edits

    def ablator(self, model: Model, prompts: Sequence[Prompt], at: str) -> Callable[[Selection], list[Edit]]:
        """A function from each subset's places to the edits that ablate those. All of its edits share their values."""
        whole = cache(lambda site: self.of_site(model, prompts, site, at))
        subsets = dict.fromkeys(prompt.example.subset for prompt in prompts)

        def ablate(selection: Selection) -> list[Edit]:
            units = defaultdict(list)
            for subset in subsets:
                for site, layer, unit in selection.of(subset):
                    units[site, subset].append((layer, unit))
            return [replace(whole(site)[subset], units=own) for (site, subset), own in units.items()]

        return ablate

    def _value(self, model: Model, prompts: Sequence[Prompt], group: list[int], site: str, at: str) -> Any:
        if self.kind in ("zero", "corrupt"):
            return 0.0 if self.kind == "zero" else [prompt.corrupt for prompt in prompts]
        subset = prompts[group[0]].example.subset
        if subset not in self._pools and ((site, at), subset) not in self._means:
            raise PatchlensError(f"There is no reference for the subset {subset!r}, which the task itself lacks.")
        if self.kind == "resample":
            at = _before_generation(prompts[group[0]], at)
            drawn = {e: self._draw(prompts[e], self._pools[subset], site, at) for e in group}
            at_end = [
                drawn[e].positions(at)[len(drawn[e].positions(at)) - len(p.positions(at)) :] if e in drawn else ()
                for e, p in enumerate(prompts)
            ]
            return model.read([drawn.get(e, prompt) for e, prompt in enumerate(prompts)], site, at_end)
        mean = self._means[(site, at), subset]
        values = mean.values.to(model.device)
        if self.kind == "position_mean":
            # Positions that no reference prompt reaches get the first entry, which is the mean over all positions.
            width = max(1, *(len(prompts[e].positions(at)) for e in group))
            values = torch.cat([values[:, :, :1]] * (width - values.shape[2]) + [values], 2)[:, :, -width:]
        return replace(mean, values=values)

    def _draw(self, prompt: Prompt, pool: list[Prompt], site: str, at: str) -> Prompt:
        for other in random.Random(f"{self.seed} {prompt.id}").sample(pool, len(pool)):
            keys_fit = site != "pattern" or len(other.tokens) == len(prompt.tokens)
            is_other = other.tokens != prompt.clean.tokens
            if is_other and keys_fit and len(other.positions(at)) >= len(prompt.positions(at)):
                return other
        raise PatchlensError(
            f"Example {prompt.id!r}: no other reference example has as many tokens at {at}. Use a mean."
        )


def _other_than(own: Sequence[Example], alike: list[Example], everything: list[Example]) -> list[Example]:
    """The references of a subset. A prompt that is its own only reference would be replaced by itself."""
    texts = {_text(example) for example in alike}
    if len(texts) > 1 or not texts & {_text(example) for example in own}:
        return alike
    if others := [example for example in everything if _text(example) not in texts]:
        return others
    raise PatchlensError(
        f"Example {own[0].id!r} is the only reference prompt, so each activation would be replaced by itself. "
        "Give more prompts, name others with -P reference=TASK_OR_FILE, or use -P ablate=zero or corrupt."
    )


def _before_generation(prompt: Prompt, at: str) -> str:
    """A reference prompt is not continued, so all of it stands for the two parts of a generation."""
    return "all" if at in ("prompt", "generated") and at not in prompt.spans else at


def _text(example: Example) -> object:
    return example.prompt if isinstance(example.prompt, str) else tuple(example.prompt)


def _mean(model: Model, prompts: list[Prompt], site: str, at: str, kind: Kind) -> Activations:
    if site == "pattern" and len({len(prompt.tokens) for prompt in prompts}) > 1:
        raise PatchlensError("Patterns of prompts that differ in length have no mean. Ablate z instead.")
    at = _before_generation(prompts[0], at)
    wanted = [prompt.positions(at) for prompt in prompts]
    width = max(map(len, wanted))
    if not width:
        raise PatchlensError(
            f"The position {at} is empty in every reference example of subset {prompts[0].example.subset}."
        )
    # Positions align at their ends. A plain mean adds them all up in one slot.
    slots = width if kind == "position_mean" else 1
    total, counts = None, torch.zeros(slots)
    for examples, positions, (values,) in model.stream(prompts, site, at):
        if total is None:
            total = values.new_zeros(values.shape[1], slots, *values.shape[3:])
        for e, own, x in zip(examples, positions, values, strict=True):
            start = width - len(wanted[e]) + wanted[e].index(own[0])
            into = torch.arange(start, start + len(own)).clamp(max=slots - 1)
            total.index_add_(1, into.to(total.device), x)
            counts.index_add_(0, into, torch.ones(len(own)))
    assert total is not None
    total = total.cpu()
    means = [total.sum(1, keepdim=True) / counts.sum()]
    if kind == "position_mean":
        means.append(total / counts.view(-1, *[1] * (total.ndim - 2)))
    return Activations(torch.cat(means, 1)[None], site, model.layers(site))
