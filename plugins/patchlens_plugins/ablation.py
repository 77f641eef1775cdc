"""Ablation of single components, of sets, and of growing sets."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from patchlens import (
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
from patchlens_plugins.replacement import Replacing, Units, all_units, by_subset

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Sets = dict[str | None, Units]


class Ablated(Row):
    """The metric with a component, or a set of them, ablated."""

    table = "ablation"
    example_id: str
    site: str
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
    """

    site: str = option("z", "The site.")
    positions: str = option("last", "Where to ablate: last, all, an index or a span.")
    metric: str = option("logprob", "The metric.")
    heads: Components | None = option(
        None, "`9.6,10.0`, or a query with `layer` and `head` (or `neuron`). Default: all."
    )
    mode: Literal["each", "set", "complement", "growing"] | None = option(
        None,
        "Each alone, all together, all others, or ever more in the order given. Default: "
        "`set` if heads are given, else `each`.",
    )
    steps: int = option(20, "The sizes of a growing set, besides 0.", ge=1)
    random_order: bool = option(False, "Also grow a set in random order, named `random`.")
    layers: Listed[int] = option((), "The layers that `all` means. Default: every one.")

    tables = (Ablated,)
    views = (
        View(
            "ablation_summary",
            "The mean metric under each ablation, per subset.",
            """SELECT run_id, subset, site, position, layer, head, neuron, set_name, size, count(value) AS n,
                avg(value) AS mean, stddev_samp(value) / sqrt(count(value)) AS stderr, avg(baseline) AS baseline,
                avg(value - baseline) AS change, avg(value) / nullif(avg(baseline), 0) AS relative
            FROM ablation JOIN examples USING (run_id, example_id) GROUP BY ALL""",
            baseline="The mean metric with nothing ablated.",
            change="The mean less the baseline.",
            relative="The mean over the baseline, such as relative accuracy.",
        ),
    )
    headline = """SELECT subset, layer, head, neuron, set_name, size, n, mean, baseline, change FROM ablation_summary
        WHERE run_id = $run ORDER BY abs(change) DESC, size, layer, head LIMIT 10"""

    def prepare(self, context: Context) -> Any:
        known = set(all_units(context.model, self.site)) | {(layer, None) for layer in context.model.layers(self.site)}
        for component in self.heads or ():
            if (component.layer, component.index) not in known:
                raise PatchlensError(f"This model has no {component.layer}.{component.index} at {self.site}.")
        if self.heads == () and not self.random_order:
            raise PatchlensError("The option `heads` names no heads: its query gave no rows.")
        return self.references(context, [(self.site, self.positions)])

    def _sets(self, model: Model, prompts: list[Prompt]) -> Iterator[tuple[str | None, tuple[Any, Any], Sets]]:
        """Each variant's name, its one component if it has one, and its units in each subset that it applies to."""
        everything, subsets = all_units(model, self.site, self.layers), {prompt.example.subset for prompt in prompts}
        mode = self.mode or ("each" if self.heads is None else "set")
        named: dict[str | None, Sets] = {None: dict.fromkeys(subsets, everything)} if self.heads is None else {}
        for name in dict.fromkeys(component.set_name for component in self.heads or ()):
            chosen = by_subset([component for component in self.heads or () if component.set_name == name], prompts)
            named[name] = {
                subset: [
                    unit
                    for layer, index in units
                    for unit in ([(layer, index)] if index is not None else all_units(model, self.site, [layer]))
                ]
                for subset, units in chosen.items()
                if units
            }
        if self.random_order and mode == "growing":
            named["random"] = dict.fromkeys(subsets, random.Random(self.seed).sample(everything, len(everything)))
        for name, sets in named.items():
            if mode == "each":
                members = {subset: set(units) for subset, units in sets.items()}
                for unit in sorted(set().union(*members.values())):
                    yield name, unit, {subset: [unit] for subset in sets if unit in members[subset]}
            elif mode == "growing":
                for step in range(self.steps + 1):
                    sizes = {
                        subset: [len(units) * s // self.steps for s in (step - 1, step)]
                        for subset, units in sets.items()
                    }
                    yield (
                        name,
                        (None, None),
                        {s: sets[s][:size] for s, (before, size) in sizes.items() if size > before},
                    )
            else:
                others = {subset: sorted(set(everything) - set(units)) for subset, units in sets.items()}
                yield name, (None, None), sets if mode == "set" else others  # type: ignore[misc]

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        ablate, variants = self.replacer(model, prompts, self.site, self.positions), list(self._sets(model, prompts))
        sweep = model.sweep(prompts, [ablate(sets) for _, _, sets in variants], self.metric)
        subsets = [prompt.example.subset for prompt in prompts]
        sizes = {s: [len(sets[s]) if s in sets else -1 for _, _, sets in variants] for s in set(subsets)}
        size = np.array([sizes[subset] for subset in subsets], dtype=int)
        e, v = np.nonzero(size >= 0)
        names, layers, indices = (
            np.array([(name, *unit) for name, unit, _ in variants], dtype=object).reshape(-1, 3)[v].T
        )
        unit = model.site(self.site).unit
        yield Ablated.columns(
            example_id=[prompts[i].id for i in e],
            site=self.site,
            position=self.positions,
            layer=layers,
            head=indices if unit == "head" else None,
            neuron=indices if unit == "neuron" else None,
            set_name=names,
            size=size[e, v],
            value=sweep.values[e, v],
            baseline=sweep.baseline[e],
        )

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import facets, lines, plot_default, text

        summary = run.frame("ablation_summary")
        if summary["layer"].null_count() < summary.height:
            plot_default(summary, figure, "change", "subset")
            return
        for i, (panel, part) in enumerate(facets(summary, figure, "subset", size=(2.6, 2.4), sharey=True)):
            if run.params["mode"] == "growing":
                lines(panel, part, "size", "mean", "set_name", legend=not i)
            else:
                panel.bar(
                    ["none", *(text(name or "the set") for name in part["set_name"])],
                    [*part["baseline"][:1], *part["mean"]],
                )
                panel.set(xlabel="ablated", ylabel=run.params["metric"])
