"""Path patching (Wang et al. 2022)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from patchlens import (
    Address,
    Components,
    Context,
    Edit,
    Listed,
    Method,
    Model,
    PatchlensError,
    Prompt,
    Read,
    Results,
    Row,
    Run,
    Sweep,
    View,
    option,
    required,
)
from patchlens_plugins.common.intervals import Count, Mean, Ratio, summary
from patchlens_plugins.common.places import refuse_columns

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HELD = ("z", "result", "attn_out")  # Held at their clean values, so a receiver there stands for its inputs.
_AFTER_ATTENTION = ("resid_mid", "mlp_post", "mlp_out", "resid_post")  # These also hear the heads of their own layer.


class Path(Row):
    """The metric when one head's corrupt output reaches the receivers, and nothing else does."""

    table = "path_patching"
    example_id: str
    layer: int = required("The sender's layer.")
    head: int = required("The sender.")
    value: float
    clean: float = required("The metric on the clean prompt.")


class PathPatching(Method):
    """Give each head its output on the corrupt prompt, while all other heads keep their clean outputs and MLPs react.

    With no receivers, that is its direct effect on the logits. With receivers, what this does to their inputs is then
    patched into a clean run. A receiver may be a query head, whose `k` and `v` are those of its group, or an MLP or
    neuron, as in `mlp_out:8`.
    """

    receivers: Components | None = option(None, "`9.6,mlp_out:10`, or a query of places. Default: the logits.")
    inputs: Listed[Literal["q", "k", "v"]] = option(
        ("q",), "Which inputs of the receivers: q, k, v or several.", min_length=1
    )
    metric: str = option("logit_diff", "The metric.")

    tables = (Path,)
    views = (
        View(
            "path_patching_summary",
            "Each sender's mean effect, per subset.",
            "SELECT * RENAME (relative_change_stderr AS stderr) FROM ("
            + summary(
                "path_patching",
                "layer, head",
                Count("n", "value"),
                Mean("mean", "value"),
                Ratio("relative_change", "value - clean", "clean"),
            )
            + ")",
            relative_change="The change in the mean metric, over its clean mean.",
            stderr="The standard error of the relative change.",
            relative_change_low="The lower end of its 95% interval: -inf if the clean mean cannot be told from 0.",
            relative_change_high="The upper end.",
        ),
    )
    headline = """SELECT * EXCLUDE (run_id) FROM path_patching_summary WHERE run_id = $run
        ORDER BY abs(relative_change) DESC, layer, head LIMIT 10"""

    def unused_options(self) -> Mapping[str, str]:
        has_heads = any(
            r.site in ("z", "result") or (r.site is None and r.unit != "neuron") for r in self.receivers or ()
        )
        return {} if has_heads else {"inputs": "heads among the receivers"}

    def prepare(self, context: Context) -> Any:
        """The places that are patched into the clean run."""
        refuse_columns("receivers", self.receivers or (), "subset", "set_name")
        model, places = context.model, list[Address]()
        for receiver in self.receivers or ():
            address = receiver.address(model)
            if address.site not in _HELD:
                places.append(address)
                continue
            for site in ("q", "k", "v") if address.site == "attn_out" else self.inputs:
                group_size = model.n_heads // model.site(site).shape[0]
                places.append(Address(site, address.layer, address.unit and address.unit // group_size))
        if self.receivers is not None and not _sender_layers(places):
            raise PatchlensError("No head comes before the receivers. They must include a head above layer 0.")
        return list(dict.fromkeys(places))

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        metric = model.metric(self.metric)
        if metric.less_wrong_answer or any(metric.spans_several_tokens(prompt) for prompt in prompts):
            raise PatchlensError("Path patching holds the prompt's attention, so it needs a metric of one token.")
        if self.receivers is None:
            # With all attention held, nothing moves between tokens, so only the last one matters.
            senders = model.each(Edit("z", value=[prompt.corrupt for prompt in prompts]))
            sweeps: Iterable[Sweep] = [model.sweep(prompts, senders, self.metric, base=[Edit("z", value=prompts)])]
        else:
            sweeps = self._through_receivers(model, prompts)
        for sweep in sweeps:
            yield Path.columns(**sweep.columns("layer", "head"), clean=sweep.baseline[:, None])

    def _through_receivers(self, model: Model, prompts: list[Prompt]) -> Iterator[Sweep]:
        corrupt = [prompt.corrupt for prompt in prompts]
        at = model.differing(prompts, corrupt)
        units = defaultdict(list)
        for site, layer, unit in self.prepared:
            units[site].append((layer, unit))
        senders = model.each(Edit("z", at=at, value=corrupt), _sender_layers(self.prepared))
        reads = [Read(site, at, sorted({layer for layer, _ in own})) for site, own in units.items()]
        layers = {(site, layer) for site, layer, _ in self.prepared}
        held = [Edit("z", at=at, value=prompts)]
        keys = max(len(prompt.tokens) for prompt in prompts)
        # What the receivers hear of every sender can be gigabytes for one long prompt, so senders take turns.
        floats = max(map(len, at)) * sum(model.budget.floats_of(site, keys) for site, _ in layers)
        step = max(1, model.budget.bytes // (2 * 4 * floats) - 1)  # In float32 with room for a copy, and the base run.
        for start in range(0, len(senders), step):
            some = senders[start : start + step]
            for examples, (_, *received) in model.stream_variants(prompts, some, reads, base=held):
                where = [at[e] for e in examples]
                variants = [[Edit(x.site, at=where, value=x, units=units[x.site]) for x in own] for own in received]
                yield replace(model.sweep([prompts[e] for e in examples], variants, self.metric), variants=some)
                del received, variants  # They would stay while the next are read.

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import plot_default

        plot_default(run.frame("path_patching_summary"), figure, "relative_change", "subset")


def _sender_layers(receivers: list[Address]) -> range:
    return range(max((layer + (site in _AFTER_ATTENTION) for site, layer, _ in receivers), default=0))
