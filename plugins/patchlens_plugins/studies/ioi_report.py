"""The IOI study's report."""

from collections.abc import Callable, Hashable, Mapping

import polars as pl

from patchlens import Finding, Report, Run, Section
from patchlens.figures import Figure, heatmaps, lines
from patchlens_plugins.drawing import Box, draw_graph

Draw = Callable[[pl.DataFrame, Figure], object]
_STAGES = {
    "logits": "the logits",
    "queries": "the strongest of those heads' queries",
    "values": "the strongest of those heads' values",
}
_LEGEND = {"supports the right name": "#bcd9f7", "opposes it": "#ffc2c2"}
_DIRECT_EFFECTS = {"9.9": -0.67, "9.6": -0.27, "10.0": -0.21, "10.7": 0.42, "11.10": 0.24}
_INHIBITORS = {"7.3", "7.9", "8.6", "8.10"}


def write(runs: Mapping[str, Run], threshold: float) -> Report:
    def section(title: str, caption: str, step: str, sql: str, draw: Draw | None = None) -> Section:
        run = runs[step]
        return Section(
            title, caption, f"{run.info['task_options']['n']} prompts.", sql.replace("$run", f"'{run.run_id}'"), draw
        )

    def own(step: str) -> Draw:
        return lambda _, figure: runs[step].plot(figure)

    stages = [step for step in _STAGES if step in runs]
    circuit = "\nUNION ALL ".join(
        f"""SELECT {row} AS stage, layer || '.' || head AS sender, relative_change,
            {[f"{layer}.{head}" for layer, head, *_ in runs[step].params["receivers"] or ()] or ["logits"]} AS receivers
        FROM path_patching_summary WHERE run_id = '{runs[step].run_id}' AND abs(relative_change) >= {threshold}"""
        for row, step in enumerate(stages, 1)
    )
    sections = [
        section(
            "The circuit",
            f"Heads whose corrupt output changes the logit difference by at least {threshold:.0%}: directly, "
            "then through the strongest "
            "of those heads' queries, then through the next ones' values. A group of receivers is patched as one.",
            stages[-1],
            circuit + " ORDER BY stage, relative_change",
            _draw_circuit,
        ),
        *(
            section(
                f"Paths to {_STAGES[step]}" + f" (stage {row})",
                "The relative change in logit difference.",
                step,
                "SELECT layer, head, relative_change FROM path_patching_summary WHERE run_id = $run",
                own(step),
            )
            for row, step in enumerate(stages, 1)
        ),
        section(
            "Direct shares",
            "Each head's and MLP's share of the logit difference.",
            "shares",
            "FROM logit_attribution_summary WHERE run_id = $run",
            own("shares"),
        ),
        section(
            "Attention from the last token",
            "Name movers attend to IO, and the heads that steer them to S2.",
            "attention",
            "SELECT key, layer, head, mean AS attention FROM attention_summary WHERE run_id = $run",
            lambda frame, figure: heatmaps(frame, figure, "head", "layer", "attention", "key", size=(3.2, 3)),
        ),
        section(
            "Attribution beside exact patching",
            "The change in logit difference when a head's clean output is written into the corrupt run, "
            "by integrated gradients and exactly.",
            "attribution",
            "SELECT layer, head, estimate, exact FROM attribution_summary WHERE run_id = $run AND exact NOT "
            "NULL ORDER BY abs(exact) DESC",
        ),
        section(
            "Faithfulness",
            "The top k heads by attribution are kept, and all others take their corrupt outputs, "
            "on prompts that the ranking has not seen.",
            "faithfulness",
            "SELECT ranking, k, faithfulness FROM faithfulness_summary WHERE run_id = $run",
            lambda frame, figure: lines(figure.subplots(), frame, "k", "faithfulness", "ranking"),
        ),
    ]
    model = runs["accuracy"].info["model"]
    is_gpt2 = model.rpartition("/")[2].removeprefix("tl:") == "gpt2"
    intro = "The published values are those of Wang et al. (2022) for GPT-2 small" + (
        "." if is_gpt2 else ", so its heads are not compared."
    )
    return Report(
        f"Indirect object identification: {model}", intro, sections, _findings(runs)[: None if is_gpt2 else 1]
    )


def _findings(runs: Mapping[str, Run]) -> list[Finding]:
    query = (
        "SELECT avg(value), stddev_samp(value) / sqrt(count(*)), "
        "avg((value > 0)::INT) FROM evaluation WHERE run_id = $run"
    )
    mean, error, right = runs["accuracy"].sql(query).row(0)
    query = (
        "SELECT layer || '.' || head, relative_change FROM path_patching_summary WHERE run_id = $run ORDER BY "
        "relative_change"
    )
    direct = dict(runs["logits"].sql(query).rows())
    steering = [name for name, _ in runs["queries"].sql(query).rows()[:4]] if "queries" in runs else []
    return [
        Finding(
            "The mean logit difference is near 3.5, and the right name is preferred about 99% of the time.",
            f"{mean:.2f} ± {1.96 * error:.2f}, and {right:.1%}.",
            "differs" if right < 0.95 else "agrees" if abs(mean - 3.5) < 1.96 * error else "mixed",
        ),
        Finding(
            "Direct effects: " + ", ".join(f"{name} {value:+.2f}" for name, value in _DIRECT_EFFECTS.items()) + ".",
            ", ".join(f"{name} {direct.get(name, 0):+.2f}" for name in _DIRECT_EFFECTS) + ".",
            "agrees"
            if all(abs(direct.get(name, 0) - value) < 0.1 for name, value in _DIRECT_EFFECTS.items())
            else "mixed",
        ),
        Finding(
            f"The heads that steer the name movers' queries are {', '.join(sorted(_INHIBITORS))}.",
            f"The strongest four are {', '.join(steering) or 'none'}.",
            "agrees" if set(steering) == _INHIBITORS else "mixed" if set(steering) & _INHIBITORS else "differs",
        ),
    ]


def _draw_circuit(frame: pl.DataFrame, figure: Figure) -> None:
    boxes: dict[Hashable, Box] = {(0, "logits"): (0, "logits", "#f0f0f0")}
    arrows: list[tuple[Hashable, Hashable, str]] = []
    for stage, sender, change, receivers in frame.rows():
        if stage > 1 and (stage, "input") not in boxes:
            boxes[stage, "input"] = (
                2 * stage - 2,
                f"{'queries' if stage == 2 else 'values'} of {', '.join(receivers)}",
                "#f0f0f0",
            )
            arrows += [((stage, "input"), (stage - 1, receiver), "#555") for receiver in receivers]
        boxes[stage, sender] = 2 * stage - 1, f"head {sender}\n{change:+.0%}", list(_LEGEND.values())[change > 0]
        arrows.append(((stage, sender), (stage, "input") if stage > 1 else (0, "logits"), "#555"))
    draw_graph(figure, boxes, arrows, _LEGEND)
