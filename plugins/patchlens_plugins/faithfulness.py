"""Is a circuit enough?"""

from __future__ import annotations

import random
from typing import TYPE_CHECKING, Any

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
    example_ids,
    option,
    required,
)
from patchlens_plugins.replacement import Kind, Replacing, all_units

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Node = tuple[str, int, int | None]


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

    tables = (Kept,)
    views = (
        View(
            "faithfulness_summary",
            "The curve over k, per subset.",
            """SELECT run_id, subset, ranking, k, count(value) AS n, avg(value) AS mean,
                stddev_samp(value) / sqrt(count(value)) AS stderr,
                    avg(value - empty) / nullif(avg("full" - empty), 0) AS faithfulness
            FROM faithfulness JOIN examples USING (run_id, example_id) GROUP BY ALL""",
            faithfulness="0 is the model with every node ablated, and 1 the whole model.",
        ),
    )
    headline = """SELECT subset, k, any_value(faithfulness) FILTER (ranking = 'given') AS given,
        any_value(faithfulness) FILTER (ranking = 'random') AS random
        FROM faithfulness_summary WHERE run_id = $run GROUP BY ALL ORDER BY ALL LIMIT 30"""

    def _nodes(self, model: Model) -> tuple[list[Node], list[Node]]:
        """The ranking, and every node of the sites in it."""
        ranked = list(dict.fromkeys((node.site or "z", node.layer, node.index) for node in self.ranking))
        everything = [
            (site, *unit) for site in dict.fromkeys(site for site, _, _ in ranked) for unit in all_units(model, site)
        ]
        if not ranked:
            raise PatchlensError("The ranking is empty.")
        if strange := set(ranked) - set(everything):
            raise PatchlensError(f"The ranking names {strange.pop()}, which this model lacks.")
        return ranked, everything

    def prepare(self, context: Context) -> Any:
        ranked, _ = self._nodes(context.model)
        if any(not 0 <= k <= len(ranked) for k in self.sizes):
            raise PatchlensError(f"Each size must lie between 0 and {len(ranked)}, the length of the ranking.")
        return self.references(context, [(site, self.positions) for site in {site for site, _, _ in ranked}])

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        ranked, everything = self._nodes(model)
        sizes = sorted(set(self.sizes or [0, *(round(len(ranked) ** (i / 12)) for i in range(13))]))
        orders = {"given": ranked, "random": random.Random(self.seed).sample(everything, len(everything))}
        sites = dict.fromkeys(site for site, _, _ in ranked)
        ablate = {site: self.replacer(model, prompts, site, self.positions) for site in sites}
        subsets = {prompt.example.subset for prompt in prompts}
        curves = [frozenset(order[:k]) for order in orders.values() for k in sizes]
        distinct, variants = list(dict.fromkeys([frozenset(), *curves])), []
        for kept in distinct:
            gone = {site: [node[1:] for node in everything if node[0] == site and node not in kept] for site in sites}
            variants.append([edit for site in sites for edit in ablate[site](dict.fromkeys(subsets, gone[site]))])
        sweep = model.sweep(prompts, variants, self.metric)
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
