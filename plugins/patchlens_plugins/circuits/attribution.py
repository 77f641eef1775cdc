"""Attribution patching: a first-order estimate of every patch from one backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch

from patchlens import (
    Context,
    Edit,
    Listed,
    Method,
    Model,
    PatchlensError,
    Prompt,
    Results,
    Row,
    Run,
    Trace,
    View,
    check_same_length,
    example_ids,
    grouped,
    option,
    required,
)
from patchlens_plugins.circuits import edges
from patchlens_plugins.circuits.edges import End
from patchlens_plugins.common.intervals import Count, Mean, summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TOKENS_AT_ONCE = {"nodes": 640, "edges": 256}
_KEY = "site, layer, head, neuron, to_site, to_layer, to_head"


class _Place(Row):
    example_id: str
    site: str = required("The node's site, or the sender's.")
    layer: int | None
    head: int | None
    neuron: int | None = None
    to_site: str | None = option(None, "An edge's receiver: q, k, v, mlp_in or logits. Null for a node.")
    to_layer: int | None = option(None, "The receiver's layer.")
    to_head: int | None = option(None, "The receiver's head.")


class Estimate(_Place):
    """The estimated change in the metric if a node or edge were patched at all positions."""

    table = "attribution"
    estimate: float = required("The change in its activation, times the metric's gradient.")


class Exact(_Place):
    """The true change, for the nodes or edges with the largest estimates."""

    table = "attribution_exact"
    exact: float = required("The patched metric, less the unpatched one.")


class Attribution(Method):
    """Estimate the effect of patching each node or edge at all positions, and confirm the largest exactly."""

    level: Literal["nodes", "edges"] = option("nodes", "Components, or the connections between heads and MLPs.")
    site: Listed[str] = option(("z", "mlp_out"), "The sites of the nodes. `mlp_post` gives neurons.", min_length=1)
    metric: str = option("logit_diff", "The metric.")
    direction: Literal["denoise", "noise"] = option("denoise", "As in `patching`.")
    steps: int = option(
        1, "Above 1, integrated gradients: the mean gradient as the embeddings move between the prompts.", ge=1, le=1000
    )
    confirm: int = option(0, "How many of the largest to patch exactly.", ge=0, le=10_000)

    tables = (Estimate, Exact)
    views = (
        View(
            "attribution_summary",
            "Mean estimates, beside the exact change where it was confirmed, per subset.",
            summary(
                "(FROM attribution UNION ALL BY NAME FROM attribution_exact)",
                _KEY,
                Count("n", "estimate"),
                Mean("estimate", "estimate", stderr="stderr"),
                Mean("exact", "exact"),
            ),
            estimate="The mean estimated change in the metric.",
            exact="The mean true change.",
        ),
    )
    headline = (
        "SELECT * EXCLUDE (run_id) FROM attribution_summary WHERE run_id = $run ORDER BY abs(estimate) DESC LIMIT 10"
    )

    def unused_options(self) -> Mapping[str, str]:
        return {"site": "level=nodes"} if self.level == "edges" else {}

    def _pairs(self, prompts: list[Prompt]) -> Iterator[tuple[list[Prompt], list[Prompt]]]:
        """Batches, of one length for edges: the prompts that are patched, and those that the patches come from."""
        for prompt in prompts:
            check_same_length(prompt, prompt.corrupt)
        ordered = sorted(prompts, key=lambda prompt: -len(prompt.tokens))
        for group in grouped(self.level == "edges" and len(prompt.tokens) for prompt in ordered):
            while group:
                step = max(1, _TOKENS_AT_ONCE[self.level] // len(ordered[group[0]].tokens))
                clean, group = [ordered[e] for e in group[:step]], group[step:]
                corrupt = [prompt.corrupt for prompt in clean]
                yield (corrupt, clean) if self.direction == "denoise" else (clean, corrupt)

    def _traces(self, model: Model, target: list[Prompt], source: list[Prompt], sites: list[str]) -> Iterator[Trace]:
        if self.steps == 1:
            yield from model.trace(target, sites, self.metric)
            return
        start, end = (model.read(side, "embed", "all") for side in (target, source))
        for step in range(self.steps):
            between = replace(start, values=start.values.lerp(end.values, (step + 0.5) / self.steps))
            yield from model.trace(target, sites, self.metric, [Edit("embed", at="all", value=between)])

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        if model.metric(self.metric).whole_answer or (self.metric, self.direction, self.steps) == ("kl", "noise", 1):
            raise PatchlensError(
                "Attribution needs a metric of one token with a gradient. On the clean run, kl has none."
            )
        for target, source in self._pairs(prompts):
            yield from (self._nodes if self.level == "nodes" else self._edges)(model, target, source)

    def _nodes(self, model: Model, target: list[Prompt], source: list[Prompt]) -> Results:
        sites = list(dict.fromkeys(self.site))
        theirs = {site: model.read(source, site, "all").values for site in sites}
        if self.steps > 1:  # The traced activations then lie between the two prompts'.
            for site in sites:
                theirs[site] -= model.read(target, site, "all").values
        totals = {s: x.new_zeros(*x.shape[:2], x.shape[3] if model.site(s).unit else 1) for s, x in theirs.items()}
        for trace in self._traces(model, target, source, sites):
            for site in sites:
                for layer in model.layers(site):
                    own = trace.activations[site, layer].detach().to(model.device)
                    change = theirs[site][trace.examples, layer, -own.shape[1] :][..., -own.shape[-1] :]
                    product = (change if self.steps > 1 else change - own) * trace.gradients[site, layer].to(own.device)
                    totals[site][trace.examples, layer] += (
                        product.sum(1).view(len(own), totals[site].shape[2], -1).sum(-1)
                    )
        for site, total in totals.items():
            estimate = total / self.steps
            (layers, indices), unit = np.indices(estimate.shape[1:]), model.site(site).unit
            heads, neurons = (indices if unit == kind else None for kind in ("head", "neuron"))
            yield Estimate.columns(
                example_id=example_ids(target, 3),
                site=site,
                layer=layers,
                head=heads,
                neuron=neurons,
                estimate=estimate,
            )

    def _edges(self, model: Model, target: list[Prompt], source: list[Prompt]) -> Results:
        change = edges.written(model, source).sub_(edges.written(model, target))
        totals: dict[tuple[End, ...], torch.Tensor] = {}
        for trace in self._traces(model, target, source, edges.traced_sites(model)):
            for receivers, estimate in edges.estimates(model, trace, change):
                totals[*receivers,] = totals.get((*receivers,), 0) + estimate / self.steps
        senders = np.array(edges.senders(model), dtype=object).T[:, :, None]
        for ends, estimate in totals.items():
            site, layer, head = senders[:, : estimate.shape[1]]
            to = dict(zip(("to_site", "to_layer", "to_head"), np.array(ends, dtype=object).T, strict=True))
            yield Estimate.columns(
                example_id=example_ids(target, 3), site=site, layer=layer, head=head, **to, estimate=estimate
            )

    def finish(self, context: Context) -> Results:
        if not self.confirm:
            return
        query = (
            f"SELECT {_KEY} FROM attribution WHERE run_id = $run GROUP BY ALL ORDER BY abs(avg(estimate)) DESC, "
            f"{_KEY} LIMIT {self.confirm}"
        )
        top, model = context.sql(query), context.model
        used = set(context.sql("SELECT example_id FROM examples WHERE run_id = $run")["example_id"])
        prompts = self.prompts_for(model, [example for example in context.examples if example.id in used])
        for target, source in self._pairs(prompts):
            if self.level == "nodes":
                variants = [Edit(*row[:4], at="all", value=source) for row in top.rows()]
            else:
                change = edges.written(model, source).sub_(edges.written(model, target))
                variants = edges.exact_edits(
                    model, target, change, [(End(*row[:3]), End(*row[4:])) for row in top.rows()]
                )
            sweep = model.sweep(target, variants, self.metric)
            yield Exact.columns(
                example_id=example_ids(target, 2),
                **top.to_dict(as_series=False),
                exact=sweep.values - sweep.baseline[:, None],
            )

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import heatmaps, text

        if run.params["level"] == "nodes" and "mlp_post" not in run.params["site"]:
            query = """SELECT subset, layer, CASE WHEN site = 'z' THEN head::VARCHAR ELSE concat_ws(' ', site, head)
            END AS node,
                estimate FROM attribution_summary WHERE run_id = $run"""
            heatmaps(run.sql(query), figure, "node", "layer", "estimate", "subset")
            return
        top = run.sql(
            """SELECT concat_ws(' to ', concat_ws(' ', site, concat_ws('.', layer, head, neuron)),
                to_site || ' ' || concat_ws('.', to_layer, to_head)) AS name, avg(estimate) AS estimate,
                    avg(exact) AS exact
            FROM attribution_summary WHERE run_id = $run GROUP BY ALL ORDER BY abs(avg(estimate)) DESC LIMIT 20"""
        ).reverse()
        panel = figure.subplots()
        panel.barh([text(name) for name in top["name"]], top["estimate"], label="estimate")
        panel.plot(top["exact"], range(top.height), "k.", label="exact")
        panel.tick_params(labelsize=8)
        panel.set_xlabel(f"change in {run.params['metric']}")
        panel.legend()
