"""Ablation of single components, of sets, and of growing sets."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from patchlens import (
    Address,
    Components,
    Context,
    Listed,
    Model,
    PatchlensError,
    Prompt,
    Results,
    Row,
    Run,
    View,
    option,
    required,
)
from patchlens_plugins.common.intervals import Count, Mean, summary
from patchlens_plugins.common.places import Selection, all_units, by_subset, sites_of
from patchlens_plugins.interventions.replacement import Replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Trial(NamedTuple):
    """One variant of the sweep: what it ablates in each subset that it applies to."""

    set_name: str | None
    sites: str
    ablated: Selection
    single: Address | None = None


class Ablated(Row):
    """The metric with a component, or a set of them, ablated."""

    table = "ablation"
    example_id: str
    site: str = required("The site, or those of a set, with commas.")
    position: str
    layer: int | None = required("The layer of a single component. Null for a set.")
    head: int | None
    neuron: int | None
    set_name: str | None = required("The set, or the order in which it grows.")
    size: int = required("How many components are ablated.")
    value: float
    baseline: float = required("The metric with nothing ablated.")


class Ablation(Replacing):
    """Replace components by their mean, by zero or by another prompt's, and measure what is left.

    A query for `heads` may give a column `subset`, for a different set per subset, and `set_name`, for several sets.
    A subset for which it names nothing gets no rows.
    """

    site: str = option("z", "The site, for the components that name none.")
    positions: str = option("last", "Where to ablate: last, all, an index or a span.")
    metric: str = option("logprob", "The metric.")
    heads: Components | None = option(
        None, "`9.6,mlp_out:3`, or a query with `layer` and, as needed, `head`, `neuron` and `site`. Default: all."
    )
    mode: Literal["each", "set", "complement", "growing"] | None = option(
        None,
        "Each alone, all together, all others, or ever more in the order given. Default: "
        "`set` if heads are given, else `each`.",
    )
    steps: int = option(20, "The sizes of a growing set, besides 0.", ge=1, le=2000)
    random_order: bool = option(False, "Also grow a set in random order, named `random`.")
    layers: Listed[int] = option((), "The layers that `all` means. Default: every one.")

    tables = (Ablated,)
    views = (
        View(
            "ablation_summary",
            "The mean metric under each ablation, per subset.",
            "SELECT *, mean / nullif(baseline, 0) AS relative FROM ("
            + summary(
                "ablation",
                "site, position, layer, head, neuron, set_name, size",
                Count("n", "value"),
                Mean("mean", "value", stderr="stderr"),
                Mean("baseline", "baseline"),
                Mean("change", "value - baseline", stderr="change_stderr"),
            )
            + ")",
            baseline="The mean metric with nothing ablated.",
            change="The mean less the baseline.",
            change_stderr="The standard error of that change.",
            relative="The mean over the baseline, such as relative accuracy.",
        ),
    )
    headline = """SELECT subset, site, layer, head, neuron, set_name, size, n, mean, baseline, change, change_stderr
        FROM ablation_summary WHERE run_id = $run ORDER BY abs(change) DESC, size, layer, head LIMIT 10"""

    @property
    def _mode(self) -> str:
        return self.mode or ("each" if self.heads is None else "set")

    def unused_options(self) -> Mapping[str, str]:
        unused = dict(super().unused_options())
        if self._mode != "growing":
            unused |= dict.fromkeys(("steps", "random_order"), "mode=growing")
        if self.heads and self._mode != "complement" and not self.random_order:
            unused["layers"] = "all heads to be meant. Choose the layers among `heads` instead"
        if self.heads and all(component.site not in (None, self.site) for component in self.heads):
            unused["site"] = "a component that names no other site"
        return unused

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads and self.site == "z":  # A typed head and a queried one are then the same run.
            self.heads = tuple(c._replace(unit=None) if (c.unit, c.site) == ("head", None) else c for c in self.heads)
        if self.heads == () or (self.heads is None and self._mode == "complement"):
            raise ValueError("nothing would be ablated: name some heads")
        return self

    def prepare(self, context: Context) -> Any:
        model, examples = context.model, context.examples
        subsets = dict.fromkeys(example.subset for example in examples)
        sets: dict[str | None, Selection] = {}
        if self.heads is None:
            sets[None] = Selection.everywhere(subsets, all_units(model, self.site, self.layers))
        for name in dict.fromkeys(component.set_name for component in self.heads or ()):
            sets[name] = by_subset(model, [c for c in self.heads or () if c.set_name == name], examples, self.site)
        sites = sites_of(sets.values())
        if self.random_order:
            if "random" in sets:
                raise PatchlensError("With random_order, no set of `heads` may be named `random`.")
            everything = self._everything(model, sites)
            sets["random"] = Selection.everywhere(subsets, random.Random(self.seed).sample(everything, len(everything)))
        return sets, self.replacements(context, [(site, self.positions) for site in sites])

    def _everything(self, model: Model, sites: list[str]) -> list[Address]:
        return [unit for site in sites for unit in all_units(model, site, self.layers)]

    def _trials(self, model: Model, name: str | None, chosen: Selection) -> Iterator[Trial]:
        sites = sites_of([chosen])
        label = ",".join(sites)
        if self._mode == "set":
            yield Trial(name, label, chosen)
        elif self._mode == "each":
            members = {subset: set(units) for subset, units in chosen.items()}
            for unit in sorted(set().union(*members.values())):
                yield Trial(name, unit.site, Selection({s: [unit] for s in chosen if unit in members[s]}), unit)
        elif self._mode == "complement":
            everything = set(self._everything(model, sites))
            yield Trial(name, label, Selection({s: sorted(everything - set(units)) for s, units in chosen.items()}))
        else:
            for step in range(self.steps + 1):
                grown = Selection()
                for subset, units in chosen.items():
                    before, size = (len(units) * s // self.steps for s in (step - 1, step))
                    if size > before:
                        grown[subset] = units[:size]
                yield Trial(name, label, grown)

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        subsets = [prompt.example.subset for prompt in prompts]
        present, (sets, replacements) = set(subsets), self.prepared
        trials = [
            trial
            for name, chosen in sets.items()
            for trial in self._trials(model, name, chosen)
            if present & trial.ablated.keys()
        ]
        if not trials:
            return
        ablate = replacements.ablator(model, prompts, self.positions)
        sweep = model.sweep(prompts, [ablate(trial.ablated) for trial in trials], self.metric)

        # An example gets a row for each trial that applies to its subset. The others have the size -1.
        sizes = {s: [len(trial.ablated[s]) if s in trial.ablated else -1 for trial in trials] for s in present}
        size = np.array([sizes[subset] for subset in subsets], dtype=int)
        e, v = np.nonzero(size >= 0)
        labels = [_labels(model, trial) for trial in trials]
        yield Ablated.columns(
            **{column: np.array([own[column] for own in labels], dtype=object)[v] for column in labels[0]},
            example_id=[prompts[i].id for i in e],
            position=self.positions,
            size=size[e, v],
            value=sweep.values[e, v],
            baseline=sweep.baseline[e],
        )

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import facets, lines, plot_default, text

        means = run.frame("ablation_summary")
        if means["layer"].null_count() < means.height:
            plot_default(means, figure, "change", "subset", "site")
            return
        for i, (panel, part) in enumerate(facets(means, figure, "subset", size=(2.6, 2.4), sharey=True)):
            if run.params["mode"] == "growing":
                lines(panel, part, "size", "mean", "set_name", legend=not i)
            else:
                panel.bar(
                    ["none", *(text(name or "the set") for name in part["set_name"])],
                    [*part["baseline"][:1], *part["mean"]],
                )
                panel.set(xlabel="ablated", ylabel=run.params["metric"])


def _labels(model: Model, trial: Trial) -> dict[str, object]:
    labels = {"set_name": trial.set_name, "site": trial.sites} | dict.fromkeys(("layer", "head", "neuron"))
    return labels | (trial.single.columns(model) if trial.single else {})
