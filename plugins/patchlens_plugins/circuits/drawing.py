"""Figures that a method and a study share: trees and circuits."""

from collections.abc import Hashable, Iterable, Mapping

import polars as pl
from matplotlib.patches import Patch

from patchlens.figures import Figure, text

Box = tuple[int, str, str]  # Row, label and colour.
_COLOURS = {
    "writes the answer": "#b7e4c7",
    "reads it in few_shot": "#ffd6a5",
    "reads it in question": "#bcd9f7",
    "reads it in generated": "#ffc2c2",
    "reads it elsewhere": "#dcc9f2",
    "other": "#f0f0f0",
}


def draw_graph(
    figure: Figure,
    boxes: Mapping[Hashable, Box],
    arrows: Iterable[tuple[Hashable, Hashable, str]],
    legend: Mapping[str, str],
) -> None:
    """Boxes in rows, row 0 on top, each placed under the boxes that it points to. Arrows are (from, to, colour)."""
    arrows, places = list(arrows), dict[Hashable, tuple[float, int]]()
    rows = sorted({row for row, _, _ in boxes.values()})
    width = max(sum(row == r for row, _, _ in boxes.values()) for r in rows)
    for level, row in enumerate(rows):
        names = [name for name, box in boxes.items() if box[0] == row]
        above = {name: [places[b][0] for a, b, _ in arrows if a == name and b in places] for name in names}
        names.sort(key=lambda name: sum(above[name]) / len(above[name]) if above[name] else 0)
        places |= {name: ((i + 0.5) * width / len(names), -level) for i, name in enumerate(names)}
    lines = [line for _, label, _ in boxes.values() if "\n" in label for line in label.split("\n")]
    letters = max(map(len, lines), default=0)
    figure.set_size_inches(max(7.0, (0.2 + 0.062 * letters) * width), 1.25 * len(rows) + 0.8)
    panel = figure.subplots()
    panel.set(xlim=(0, width), ylim=(0.5 - len(rows), 0.5))
    panel.axis("off")
    drawn = {
        name: panel.text(
            *places[name],
            label,
            ha="center",
            va="center",
            fontsize=8,
            bbox={"boxstyle": "round", "fc": colour, "ec": "#777"},
        )
        for name, (_, label, colour) in boxes.items()
    }
    for a, b, colour in arrows:
        bend = 0.0 if places[b][1] - places[a][1] == 1 else 0.2
        style = {"arrowstyle": "-|>", "color": colour, "connectionstyle": f"arc3,rad={bend}"}
        panel.annotate("", (0.5, -0.1), (0.5, 1.1), xycoords=drawn[b], textcoords=drawn[a], arrowprops=style, zorder=1)
    used = {colour for _, _, colour in boxes.values()} | {colour for _, _, colour in arrows}
    handles = [Patch(fc=colour, ec="#777", label=name) for name, colour in legend.items() if colour in used]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, fontsize=8, frameon=False)


def draw_tree(nodes: pl.DataFrame, figure: Figure) -> None:
    """One example's rows of `flow_nodes`. Information flows upward."""
    if nodes.is_empty():
        figure.text(0.5, 0.5, "No head writes the answer", ha="center")
        return
    boxes: dict[Hashable, Box] = {}
    for node in nodes.sort("layer", descending=True).iter_rows(named=True):  # Parents lie in higher layers.
        row = 0 if node["parent_id"] is None else boxes[node["parent_id"]][0] + 1
        kind = f"reads it in {node['region']}" if node["reads_answer"] else "other"
        colour = _COLOURS.get("writes the answer" if node["depth"] == 0 else kind, _COLOURS["reads it elsewhere"])
        source, content, written = (
            f"'{text(node[name][:10])}'" for name in ("source_token", "source_content", "written")
        )
        label = (
            f"{node['layer']}.{node['head']} writes {written}\nfrom {node['source_position']} {source}\nholding "
            f"{content}"
        )
        boxes[node["node_id"]] = max(row, boxes.get(node["node_id"], (0,))[0]), label, colour
    links = nodes.drop_nulls("parent_id").select("node_id", "parent_id").rows()
    draw_graph(figure, boxes, [(a, b, "#555") for a, b in links], _COLOURS)
