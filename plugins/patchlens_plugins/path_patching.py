"""Path patching (Wang et al. 2022)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from patchlens import (
    Components,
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
    check_same_length,
    option,
    required,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FLOATS_AT_ONCE = 2**26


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
    patched into a clean run. Receivers are query heads: with grouped queries, `k` and `v` are those of their group.
    """

    receivers: Components | None = option(None, "Heads, as `9.6,10.0` or a query. Default: the logits.")
    inputs: Listed[Literal["q", "k", "v"]] = option(
        ("q",), "Which inputs of the receivers: q, k, v or several.", min_length=1
    )
    metric: str = option("logit_diff", "The metric.")

    tables = (Path,)
    views = (
        View(
            "path_patching_summary",
            "Each sender's mean effect, per subset.",
            """SELECT run_id, subset, layer, head, count(value) AS n, avg(value) AS mean,
                avg(value - clean) / nullif(avg(clean), 0) AS relative_change,
                stddev_samp(value - clean) / sqrt(count(value)) / nullif(abs(avg(clean)), 0) AS stderr
            FROM path_patching JOIN examples USING (run_id, example_id) GROUP BY ALL""",
            relative_change="The change in the mean metric, over its clean mean.",
            stderr="The standard error of the relative change.",
        ),
    )
    headline = """SELECT * EXCLUDE (run_id) FROM path_patching_summary WHERE run_id = $run
        ORDER BY abs(relative_change) DESC, layer, head LIMIT 10"""

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        if model.metric(self.metric).whole_answer:
            raise PatchlensError("Path patching holds the prompt's attention, so it needs a metric of one token.")
        if self.receivers is None:
            # With all attention held, nothing moves between tokens, so only the last one matters.
            senders = model.each(Edit("z", value=[prompt.corrupt for prompt in prompts]))
            sweeps = [model.sweep(prompts, senders, self.metric, base=[Edit("z", value=prompts)])]
        else:
            layers = sorted({receiver.layer for receiver in self.receivers})
            if not layers or not layers[-1]:
                raise PatchlensError("The receivers must include a head above layer 0.")
            floats = (
                layers[-1] * model.n_heads * len(layers) * len(self.inputs) * model.n_heads * model.site("z").shape[1]
            )
            step = max(1, _FLOATS_AT_ONCE // (floats * max(len(prompt.tokens) for prompt in prompts)))
            sweeps = [
                self._through_receivers(model, prompts[e : e + step], layers) for e in range(0, len(prompts), step)
            ]
        for sweep in sweeps:
            yield Path.columns(**sweep.columns("layer", "head"), clean=sweep.baseline[:, None])

    def _through_receivers(self, model: Model, prompts: list[Prompt], layers: list[int]) -> Sweep:
        at = []
        for prompt in prompts:
            check_same_length(prompt, prompt.corrupt)
            differ = [i for i, (a, b) in enumerate(zip(prompt.tokens, prompt.corrupt.tokens, strict=True)) if a != b]
            at.append(range(min(differ, default=len(prompt.tokens) - 1), len(prompt.tokens)))
        senders = model.each(Edit("z", at=at, value=[prompt.corrupt for prompt in prompts]), range(layers[-1]))
        reads = [Read(site, at, layers) for site in dict.fromkeys(self.inputs)]
        _, *received = model.read_variants(prompts, senders, reads, base=[Edit("z", at=at, value=prompts)])
        sharing = {read.site: model.n_heads // model.site(read.site).shape[0] for read in reads}
        units = {
            site: [(r.layer, r.index and r.index // count) for r in self.receivers or ()]
            for site, count in sharing.items()
        }
        variants = [[Edit(one.site, at=at, value=one, units=units[one.site]) for one in inputs] for inputs in received]
        sweep = model.sweep(prompts, variants, self.metric)
        return Sweep(sweep.values, sweep.baseline, prompts, senders)

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import plot_default

        plot_default(run.frame("path_patching_summary"), figure, "relative_change", "subset")
