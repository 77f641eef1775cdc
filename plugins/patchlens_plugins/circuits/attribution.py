"""Attribution patching: a first-order estimate of every patch from one backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from patchlens import (
    Context,
    Edit,
    Gradients,
    Listed,
    Method,
    Model,
    PatchlensError,
    Prompt,
    Read,
    Results,
    Row,
    Run,
    View,
    check_same_length,
    example_ids,
    option,
    required,
)
from patchlens_plugins.circuits import edges
from patchlens_plugins.circuits.edges import End
from patchlens_plugins.common.intervals import Count, Mean, summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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

    @property
    def joins_chunks(self) -> bool:  # type: ignore[override]
        return self.level == "nodes"  # One example can have a million edges.

    def unused_options(self) -> Mapping[str, str]:
        return {"site": "level=nodes"} if self.level == "edges" else {}

    def _pairs(self, prompts: list[Prompt]) -> tuple[list[Prompt], list[Prompt]]:
        """The prompts that are patched, and those that the patches come from."""
        corrupt = [prompt.corrupt for prompt in prompts]
        for prompt, other in zip(prompts, corrupt, strict=True):
            check_same_length(prompt, other)
        return (corrupt, prompts) if self.direction == "denoise" else (prompts, corrupt)

    def _along_the_way(self, model: Model, target: list[Prompt], source: list[Prompt], at: Any) -> Iterator[list[Edit]]:
        """The edits under which gradients are taken: none, or embeddings at points between the two prompts'."""
        if self.steps == 1:
            yield []
            return
        start, end = (model.read(side, "embed", at) for side in (target, source))
        for step in range(self.steps):
            between = replace(start, values=start.values.lerp(end.values, (step + 0.5) / self.steps))
            yield [Edit("embed", at=at, value=between)]

    def prepare(self, context: Context) -> Any:
        if (self.metric, self.direction, self.steps) == ("kl", "noise", 1):
            raise PatchlensError("On the clean run, kl has no gradient. Use direction=denoise, or more steps.")
        if context.model.metric(self.metric).whole_answer:
            raise PatchlensError(
                f"Attribution needs a metric of one token with a gradient, which {self.metric} is not."
            )
        edited = {place.site for edit in self.edits for place in edit.places}
        if self.level == "edges" and edited & edges.STREAM_SITES:
            raise PatchlensError("Edges run through the residual stream, so no standing edit may change that.")

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        return (self._nodes if self.level == "nodes" else self._edges)(model, *self._pairs(prompts))

    def _nodes(self, model: Model, target: list[Prompt], source: list[Prompt]) -> Results:
        sites, at = list(dict.fromkeys(self.site)), model.differing(target, source)
        totals = {site: torch.zeros(len(target), len(model.layers(site)), _units(model, site)) for site in sites}
        for edits in self._along_the_way(model, target, source, at):
            for found in model.gradients(target, [Read(site, at) for site in sites], self.metric, edits):
                for site, estimate in zip(sites, _products(model, target, source, found, bool(edits)), strict=True):
                    totals[site][found.examples] += estimate
                del found  # It would stay in memory while the next batch is computed.
        for site, total in totals.items():
            (layers, indices), unit = np.indices(total.shape[1:]), model.site(site).unit
            yield Estimate.columns(
                example_id=example_ids(target, 3),
                site=site,
                layer=layers,
                head=indices if unit == "head" else None,
                neuron=indices if unit == "neuron" else None,
                estimate=total / self.steps,
            )

    def _edges(self, model: Model, target: list[Prompt], source: list[Prompt]) -> Results:
        senders = np.array(edges.senders(model), dtype=object).T[:, :, None]
        totals: dict[tuple[End, ...], torch.Tensor] = {}
        for edits in self._along_the_way(model, target, source, model.differing(target, source)):
            for trace in model.trace(target, edges.traced_sites(model), self.metric, edits):
                ours, theirs = [target[e] for e in trace.examples], [source[e] for e in trace.examples]
                for receivers, term in edges.estimates(model, trace, ours, theirs):
                    if receivers not in totals:
                        totals[receivers] = torch.zeros(len(target), *term.shape[1:])
                    totals[receivers][trace.examples] += term.cpu() / self.steps
                del trace  # Its graph would stay while the next one is made.
        for receivers, total in totals.items():
            site, layer, head = senders[:, : total.shape[1]]
            to = dict(zip(("to_site", "to_layer", "to_head"), np.array(receivers, dtype=object).T, strict=True))
            yield Estimate.columns(
                example_id=example_ids(target, 3), site=site, layer=layer, head=head, **to, estimate=total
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
        target, source = self._pairs(context.tokenize([e for e in context.examples if e.id in used]))
        if self.level == "nodes":
            sweep = model.sweep(target, [Edit(*row[:4], at="all", value=source) for row in top.rows()], self.metric)
            exact = sweep.values - sweep.baseline[:, None]
        else:
            chosen = [(End(*row[:3]), End(*row[4:])) for row in top.rows()]
            exact = edges.exact_effects(model, target, source, chosen, self.metric)
        yield Exact.columns(example_id=example_ids(target, 2), **top.to_dict(as_series=False), exact=exact)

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


def _products(
    model: Model, target: list[Prompt], source: list[Prompt], found: Gradients, is_between: bool
) -> Iterator[torch.Tensor]:
    """For each site, [example, layer, unit]: the change from target to source, times the gradient."""
    reads = [Read(gradient.site, gradient.positions) for gradient in found.gradients]
    theirs = model.read_many([source[e] for e in found.examples], reads)
    ours = model.read_many([target[e] for e in found.examples], reads) if is_between else found.activations
    for new, old, gradient in zip(theirs, ours, found.gradients, strict=True):
        product = new.values.sub_(old.values).mul_(gradient.values).sum(2)  # Over positions.
        yield product.view(*product.shape[:2], _units(model, gradient.site), -1).sum(-1).cpu()


def _units(model: Model, site: str) -> int:
    return model.site(site).shape[0] if model.site(site).unit else 1
