"""The drawings that only the cot study's report needs."""

from collections.abc import Callable

import polars as pl

from patchlens.figures import Figure, facets, lines, panels, text

_REGION_MARKS = {
    "few_shot": ("tab:orange", "s", 70),
    "question": ("tab:blue", "o", 36),
    "generated": ("tab:red", ".", 20),
}


def curves(
    x: str, y: str, line: str, panel_by: str, size: tuple[float, float] = (2.4, 2.3)
) -> Callable[[pl.DataFrame, Figure], None]:
    def draw(frame: pl.DataFrame, figure: Figure) -> None:
        for i, (panel, part) in enumerate(facets(frame, figure, panel_by, size=size, sharey=True)):
            lines(panel, part, x, y, line, legend=False)
            if not i:
                figure.legend(loc="outside lower center", ncols=6, title=line, frameon=False)

    return draw


def draw_accuracy(frame: pl.DataFrame, figure: Figure) -> None:
    for panel, part in facets(frame, figure, "ontology", size=(4.8, 3), sharey=True):
        bars = panel.bar([*map(str, part["subtask"]), "whole\nchain"], [*part["accuracy"], part["whole_chain"][0]])
        panel.bar_label(bars, fmt="%.2f", fontsize=7)
        panel.set(xlabel="subtask", ylabel="accuracy", ylim=(0, 1.08))


def draw_overlap(frame: pl.DataFrame, figure: Figure) -> None:
    for i, (panel, part) in enumerate(facets(frame, figure, "kept", size=(4.6, 2.0), columns=2, sharey=True)):
        for shift, column in ((-0.2, "relative_accuracy"), (0.2, "share_of_heads")):
            panel.bar(
                part["subtask"] + shift, part[column].fill_null(0), 0.4, label=None if i else column.replace("_", " ")
            )
        panel.set(xticks=part["subtask"], xlabel="subtask")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)


def draw_sources(frame: pl.DataFrame, figure: Figure, layers: int, heads: int) -> None:
    for i, (panel, part) in enumerate(facets(frame, figure, "subtask")):
        for region, (colour, marker, size) in _REGION_MARKS.items():
            cells = part.filter(region=region)
            panel.scatter(cells["head"], cells["layer"], size, colour, marker=marker, label=None if i else region)
        panel.set(xlim=(-1, heads), ylim=(-1, layers), xlabel="head", ylabel="layer")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)


def draw_tokens(frame: pl.DataFrame, figure: Figure) -> None:
    parts = frame.partition_by("span", maintain_order=True)
    for panel, part in zip(panels(figure, len(parts), (11.5, 1.9), columns=1), parts, strict=True):
        panel.bar(range(part.height), part["weight"])
        panel.set_xticks(range(part.height), [text(token) for token in part["token"]], rotation=90, fontsize=7)
        panel.set(ylabel=part["span"][0], xlim=(-1, part.height))
