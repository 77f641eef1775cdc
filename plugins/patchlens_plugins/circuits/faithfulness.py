"""Is a circuit enough?"""

from __future__ import annotations

import random
from typing import TYPE_CHECKING, Any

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
    example_ids,
    option,
    required,
)
from patchlens_plugins.common.intervals import Count, Mean, Ratio, summary
from patchlens_plugins.common.places import Selection, all_units, refuse_columns, units_of
from patchlens_plugins.interventions.replacement import Kind, Replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Kept(Row):
    """The metric with only the top k nodes left as they are."""

    table = "faithfulness"
    example_id: str
    ranking: str = required("`given` or `random`.")
    k: int = required("Nodes kept.")
    value: float
    full: float = required("The metric with nothing ablated.")
    empty: float = required("The metric with every node ablated.")


class Faithfulness(Replacing):
    """Keep the top k nodes of a ranking and ablate the rest of their sites, as k grows, beside a random ranking."""

    ranking: Components = required(
        "Nodes, best first: `9.9,9.6`, or a query with `layer`, `head` and, if not all are heads, `site`."
    )
    sizes: Listed[int] = option((), "The values of k. Default: about 12, spaced evenly in log k.")
    positions: str = option("all", "Where to ablate.")
    metric: str = option("logit_diff", "The metric.")
    ablate: Kind = option("corrupt", Replacing.model_fields["ablate"].description or "")

    joins_chunks = True
    tables = (Kept,)
    views = (
        View(
            "faithfulness_summary",
            "The curve over k, per subset.",
            summary(
                "faithfulness",
                "ranking, k",
                Count("n", "value"),
                Mean("mean", "value", stderr="stderr"),
                Ratio("faithfulness", "value - empty", '"full" - empty', '1e-6 * (abs("full") + abs(empty)) + 1e-12'),
            ),
            faithfulness="0 is the model with every node ablated, and 1 the whole model.",
            faithfulness_stderr="Its standard error.",
            faithfulness_low="The lower end of its 95% interval: -inf if ablating every node has no sure effect.",
            faithfulness_high="The upper end.",
        ),
    )
    headline = """SELECT subset, k, any_value(faithfulness) FILTER (ranking = 'given') AS given,
        any_value(faithfulness_low) FILTER (ranking = 'given') AS low,
        any_value(faithfulness_high) FILTER (ranking = 'given') AS high,
        any_value(faithfulness) FILTER (ranking = 'random') AS random
        FROM faithfulness_summary WHERE run_id = $run GROUP BY ALL ORDER BY ALL LIMIT 30"""

    def _nodes(self, model: Model) -> tuple[list[Address], list[Address]]:
        """The ranking, and every node of the sites in it."""
        ranked = units_of(model, self.ranking)
        sites = dict.fromkeys(node.site for node in ranked)
        return ranked, [node for site in sites for node in all_units(model, site)]

    def prepare(self, context: Context) -> Any:
        refuse_columns("ranking", self.ranking, "subset", "set_name")
        ranked, _ = self._nodes(context.model)
        if not ranked:
            raise PatchlensError("The ranking is empty.")
        if any(not 0 <= k <= len(ranked) for k in self.sizes):
            raise PatchlensError(f"Each size must lie between 0 and {len(ranked)}, the length of the ranking.")
        return self.replacements(context, [(site, self.positions) for site in {node.site for node in ranked}])

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        ranked, everything = self._nodes(model)
        sizes = sorted(set(self.sizes or [0, *(round(len(ranked) ** (i / 12)) for i in range(13))]))
        orders = {"given": ranked, "random": random.Random(self.seed).sample(everything, len(everything))}
        curves = [frozenset(order[:k]) for order in orders.values() for k in sizes]
        distinct = list(dict.fromkeys([frozenset(), *curves]))
        ablate, subsets = (
            self.prepared.ablator(model, prompts, self.positions),
            {prompt.example.subset for prompt in prompts},
        )
        others = [[node for node in everything if node not in kept] for kept in distinct]
        sweep = model.sweep(prompts, [ablate(Selection.everywhere(subsets, nodes)) for nodes in others], self.metric)
        yield Kept.columns(
            example_id=example_ids(prompts, 2),
            ranking=[name for name in orders for _ in sizes],
            k=sizes * len(orders),
            value=sweep.values[:, [distinct.index(kept) for kept in curves]],
            full=sweep.baseline[:, None],
            empty=sweep.values[:, :1],
        )

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import facets, lines

        for panel, part in facets(run.frame("faithfulness_summary"), figure, "subset", size=(2.6, 2.4)):
            lines(panel, part, "k", "faithfulness", "ranking")
