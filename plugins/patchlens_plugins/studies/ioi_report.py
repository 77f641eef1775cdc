"""The IOI study's report."""

from collections.abc import Callable, Hashable, Mapping

import polars as pl

from patchlens import Report, Run, Section
from patchlens.figures import Figure, heatmaps, lines
from patchlens_plugins.circuits.drawing import Box, draw_graph
from patchlens_plugins.studies.ioi_findings import findings
from patchlens_plugins.studies.statistics import HOW_TO_READ

Draw = Callable[[pl.DataFrame, Figure], object]
_STAGES = {
    "logits": "the logits",
    "queries": "the strongest of those heads' queries",
    "values": "the strongest of those heads' values",
}
_LEGEND = {"supports the right name": "#bcd9f7", "opposes it": "#ffc2c2"}


def write(runs: Mapping[str, Run], receivers: Mapping[str, list[str]], threshold: float) -> Report:
    """`receivers` are those of each step of path patching."""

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
            {receivers[step]} AS receivers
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
    intro = (
        "The published values are those of Wang et al. (2022) for GPT-2 small"
        f"{'' if is_gpt2 else ', so its heads are not compared'}. "
        "Our templates and names are not theirs. The mean logit difference depends on them, so it cannot be set "
        "against the paper's 3.5. Which name wins, which heads matter and their shares of the difference can be "
        f"compared, though the shares move a little with the templates too. {HOW_TO_READ}"
    )
    return Report(f"Indirect object identification: {model}", intro, sections, findings(runs, is_gpt2))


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
