"""Activation patching."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from patchlens import (
    Context,
    Edit,
    Listed,
    Model,
    Prompt,
    Results,
    Row,
    Run,
    View,
    check_cells,
    check_same_length,
    example_ids,
    grouped,
    option,
    required,
)
from patchlens_plugins.common.intervals import Count, Mean, Ratio, summary
from patchlens_plugins.interventions.replacement import Replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Patch(Row):
    """The metric with one component patched."""

    table = "patching"
    example_id: str
    site: str
    layer: int
    head: int | None
    neuron: int | None
    position: str
    token_index: int | None
    value: float = required("The raw metric under the patch.")


class Baseline(Row):
    """The metric in the two runs that patching moves between."""

    table = "patching_baselines"
    example_id: str
    subset: str | None
    position: str
    token_index: int | None = required("The knocked-out token, where `each` has one baseline per token.")
    layout: str | None = required(
        "For `each`: the prompt's length and spans. Only prompts alike in these are averaged."
    )
    clean: float = required("The metric on the clean prompt.")
    corrupt: float = required("The metric on the corrupt prompt, or with the whole site knocked out.")
    unpatched: float = required("The one of those two that the patch starts from.")


_PATCHES = """(
    SELECT p.* EXCLUDE (token_index), CASE WHEN p.position = 'each' THEN p.token_index END AS token_index,
        layout, clean, corrupt, unpatched
    FROM patching p JOIN patching_baselines b
        ON p.run_id = b.run_id AND p.example_id = b.example_id AND p.position = b.position
        AND coalesce(b.token_index = p.token_index, true)
)"""
# From the run that is patched to the other one: clean - corrupt when denoising, and the reverse when noising.
_WHOLE_CHANGE = "(clean - unpatched) + (corrupt - unpatched)"
_ROUNDING = "1e-6 * (abs(clean) + abs(corrupt)) + 1e-12"


class Patching(Replacing):
    """Swap one component's activation between a clean and a corrupt run, for every component of a site.

    With `against=knockout`, the corrupt run is the clean prompt with the whole site ablated at the position. That
    gives the decision scores of Dutta et al. (`positions=last`, `metric=prob`) and their induction scores
    (`positions=B1,B2,C`, `metric=kl`).
    """

    site: str = option("z", "The site.")
    positions: Listed[str] = option(
        ("all",), "Where to patch: last, all, each, an index, a span, or several.", min_length=1
    )
    metric: str = option("logit_diff", "The metric.")
    direction: Literal["denoise", "noise"] = option(
        "denoise", "Write the clean activation into the corrupt run, or the reverse."
    )
    against: Literal["corrupt", "knockout"] = option("corrupt", "What the corrupt run is.")
    layers: Listed[int] = option((), "The layers to sweep. Default: all.")

    tables = (Patch, Baseline)
    views = (
        View(
            "patching_summary",
            "The mean effect of each patch, per subset.",
            summary(
                _PATCHES,
                "site, layer, head, neuron, position, layout, token_index",
                Count("n", "value"),
                Mean("mean", "value", stderr="stderr"),
                Ratio("effect", "value - unpatched", _WHOLE_CHANGE, _ROUNDING),
                Mean("gap", "clean - corrupt", stderr="gap_stderr"),
            ),
            layout="For `each`: the length and spans of the prompts in this row.",
            effect=(
                "A ratio of means: 0 is no change, 1 the whole gap between clean and corrupt. Null if the gap is 0."
            ),
            effect_stderr="The standard error of that ratio. It says little unless the gap is clear: see the interval.",
            effect_low="The low end of the effect's 95% interval. -inf if the gap cannot be told from 0.",
            effect_high="The high end of that interval. inf if the gap cannot be told from 0.",
            gap="The mean metric on the clean prompts, less that on the corrupt ones.",
            gap_stderr="The standard error of the gap.",
        ),
        View(
            "patching_printed_scores",
            "The decision score as Dutta et al. print it.",
            "SELECT run_id, subset, layer, head, position, effect, 1 / nullif(1 - effect, "
            "0) AS score FROM patching_summary",
            score="1 / (1 - effect). It diverges as the effect nears 1.",
        ),
    )
    # Where there is no gap, an effect is noise over noise. Such patches are not ranked: one row stands for them all.
    headline = """WITH patches AS (
            SELECT *, effect IS NULL OR coalesce(isinf(effect_high), false) AS has_no_gap
            FROM patching_summary WHERE run_id = $run
        )
        FROM (
            (SELECT subset, layer, head, neuron, position, token_index, n, mean, effect, effect_low, effect_high, gap
                FROM patches WHERE NOT has_no_gap ORDER BY abs(effect) DESC, layer, head LIMIT 10)
            UNION ALL BY NAME
            (SELECT subset, position, max(n) AS n, arg_max(gap, n) AS gap,
                    'no gap that can be told from 0' AS note
                FROM patches WHERE has_no_gap GROUP BY ALL ORDER BY ALL LIMIT 10)
        ) ORDER BY abs(effect) DESC NULLS LAST, layer, head, subset, position"""

    def unused_options(self) -> Mapping[str, str]:
        if self.against == "corrupt":
            return dict.fromkeys(("ablate", "reference"), "against=knockout")
        return super().unused_options()

    def prepare(self, context: Context) -> Any:
        places = [(self.site, "all" if position == "each" else position) for position in self.positions]
        return self.replacements(context, places if self.against == "knockout" else [])

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        for position in dict.fromkeys(self.positions):
            if position != "each":
                yield from self._sweep(model, prompts, position, [position])
                continue
            check_cells(sum(len(prompt.tokens) for prompt in prompts) * len(model.each(Edit(self.site), self.layers)))
            for group in grouped(len(prompt.tokens) for prompt in prompts):
                alike, tokens = [prompts[e] for e in group], list(range(len(prompts[group[0]].tokens)))
                for places in [tokens] if self.against == "corrupt" else [[token] for token in tokens]:
                    yield from self._sweep(model, alike, position, places)

    def _sweep(self, model: Model, clean: list[Prompt], position: str, places: list[Any]) -> Results:
        """Patch every component at each of `places`."""
        is_each, denoise, knockout = position == "each", self.direction == "denoise", []
        if self.against == "corrupt":
            corrupt = [prompt.corrupt for prompt in clean]
            for prompt in clean if is_each else ():
                check_same_length(prompt, prompt.corrupt)
            damage = [Edit(self.site, value=corrupt)]
        else:
            corrupt = clean
            damage = knockout = [
                *self.prepared.of_site(model, clean, self.site, "all" if is_each else position).values()
            ]
            if is_each:
                damage = knockout = [_at_token(edit, places[0], len(clean[0].tokens)) for edit in knockout]
        patches = [Edit(self.site, value=clean)] if denoise else damage
        variants = [
            variant
            for at in places
            for variant in zip(*(model.each(replace(edit, at=at), self.layers) for edit in patches), strict=True)
        ]
        runs = [(clean, []), (corrupt, knockout)]
        (other, other_edits), (target, base) = runs if denoise else runs[::-1]
        sweep = model.sweep(target, variants, self.metric, base)
        goal = model.score(other, self.metric, other_edits)
        if not knockout:  # Equal prompts have no gap, whatever rounding says.
            same = torch.tensor([a.tokens == b.tokens for a, b in zip(clean, corrupt, strict=True)], device=goal.device)
            goal = torch.where(same, sweep.baseline, goal)

        if is_each:
            token_index = np.repeat(places, len(variants) // len(places))
        else:
            token_index = np.array([at[0] if len(at := p.positions(position)) == 1 else None for p in target])[:, None]
        yield Patch.columns(
            **sweep.columns("layer", "head", "neuron"), site=self.site, position=position, token_index=token_index
        )
        yield Baseline.columns(
            example_id=example_ids(clean),
            subset=[prompt.example.subset for prompt in clean],
            position=position,
            token_index=places[0] if is_each and knockout else None,
            layout=[_layout(prompt) if is_each else None for prompt in clean],
            clean=goal if denoise else sweep.baseline,
            corrupt=sweep.baseline if denoise else goal,
            unpatched=sweep.baseline,
        )

    def finish(self, context: Context) -> Results:
        gaps = summary(
            "(SELECT * EXCLUDE (subset) FROM patching_baselines WHERE run_id = $run)",
            "position, layout, token_index",
            Count("n"),
            Mean("gap", "clean - corrupt", interval=True),
            Ratio("whole", "clean - corrupt", "clean - corrupt", _ROUNDING),
        )
        query = f"""SELECT DISTINCT ON (subset, position) subset, position, whole IS NULL, n, gap_low, gap_high
            FROM ({gaps}) WHERE whole IS NULL OR isinf(whole_high) ORDER BY ALL LIMIT 5"""
        for subset, position, is_zero, n, low, high in context.sql(query).rows():
            where = f"at {position}" + (f" in subset {subset}" if subset else "")
            if is_zero:
                message = f"Clean and corrupt runs give the same {self.metric} {where}, so the effect is null."
            else:
                message = (
                    f"With {n} examples, there is no gap in {self.metric} {where} that can be told from 0 "
                    f"({low:.2g} to {high:.2g}). Effects are shares of that gap, so their intervals are unbounded."
                )
            print(message, file=sys.stderr)
        return ()

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import heatmaps, plot_default

        effects = run.frame("patching_summary")
        has_no_gap = effects["effect_high"].is_infinite().any()
        if effects["token_index"].null_count() < effects.height:
            effects = run.sql(
                """SELECT subset, dense_rank() OVER (ORDER BY layout) AS layout, layer, token_index,
                    arg_max(effect, abs(effect)) AS strongest_effect
                FROM patching_summary p WHERE run_id = $run AND position = 'each' GROUP BY subset, p.layout, layer,
                    token_index"""
            )
            heatmaps(
                effects,
                figure,
                "token_index",
                "layer",
                "strongest_effect",
                "subset",
                "layout",
                size=(3.2, 2.8),
                columns=4,
            )
        else:
            plot_default(effects, figure, "effect", "subset", "position")
        if has_no_gap:
            note = "Some or all of these effects are unreliable: there is no gap that can be told from 0."
            figure.supxlabel(f"{figure.get_supxlabel()}\n{note}".strip(), fontsize=8)


def _at_token(edit: Edit, token: int, length: int) -> Edit:
    """An edit of all positions, narrowed to one."""
    value: Any = edit.value
    if hasattr(value, "values") and value.values.shape[2] > 1:
        value = replace(value, values=value.values[:, :, [token - length]], positions=())
    return replace(edit, at=token, value=value)


def _layout(prompt: Prompt) -> str:
    spans = " ".join(f"{name}={at[0]}:{at[-1] + 1}" for name, at in sorted(prompt.spans.items()) if at)
    return f"{len(prompt.tokens)} tokens {spans}".strip()
