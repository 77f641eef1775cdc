"""Drawing helpers for `plot` steps and reports. Import this inside `plot`, so that a run does not load matplotlib."""

import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from patchlens import fonts

__all__ = ["Figure", "facets", "heatmap", "heatmaps", "lines", "new_figure", "panels", "plot_default", "text"]
_MAX_PANELS = 40


class _Figure(Figure):
    def draw(self, renderer: RendererBase) -> None:
        self._assign_fonts()
        super().draw(renderer)

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """Embed fonts as TrueType, since many publishers refuse matplotlib's default, Type 3.

        That default stays if a label needs a font with other outlines, whose glyphs some viewers would not show.
        """
        can_embed = all(map(fonts.is_truetype, self._assign_fonts()))
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42} if can_embed else {}):
            super().savefig(*args, **kwargs)

    def _assign_fonts(self) -> set[str]:
        """Give each label the further font families that its script needs, and return them all."""
        for panel in self.axes:
            panel.get_xticklabels()  # Ticks get their text only when it is asked for.
            panel.get_yticklabels()
        used: set[str] = set()
        for label in self.findobj(Text):
            if needed := fonts.fallbacks_for(label.get_text()):
                label.set_fontfamily(list(dict.fromkeys([*label.get_fontfamily(), *needed])))
                used.update(needed)
        return used

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def new_figure() -> Figure:
    """A figure that shows itself in a notebook, and that pyplot does not keep alive."""
    return _Figure(figsize=(7, 4.5), layout="constrained")


def text(value: object) -> str:
    """A token or name as a label: never read as mathematics, and with what no font can draw spelled out."""
    shown = "".join(c if c.isprintable() and fonts.can_draw(c) else ascii(c)[1:-1] for c in str(value))
    if shown.startswith("_"):  # A legend would leave it out, so it gets a space of no width in front.
        shown = "\u200b" + shown
    return shown.replace("$", r"\$")


def panels(
    figure: Figure, count: int, size: tuple[float, float] = (2.4, 3.0), columns: int = 5, **shared: Any
) -> list[Axes]:
    """Resize the figure to hold `count` panels, each of `size` inches."""
    columns = max(1, min(count, columns))
    rows = -(-max(1, count) // columns)
    figure.set_size_inches(max(6.0, size[0] * columns + 0.9), max(3.8, size[1] * rows + 0.3))
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).ravel())
    for extra in axes[max(1, count) :]:
        extra.remove()
    for panel in axes:
        panel.tick_params(labelsize=8, labelbottom=True)
    return axes[: max(1, count)]


def _natural(value: object) -> list[Any]:
    if isinstance(value, int | float):
        return [(0, value, "")]
    return [(0, int(part), "") if part.isdecimal() else (1, 0, part) for part in re.split(r"(\d+)", str(value))]


def facets(frame: pl.DataFrame, figure: Figure, *by: str, **layout: Any) -> Iterator[tuple[Axes, pl.DataFrame]]:
    """One titled panel for each combination of those columns in `by` that vary, up to 40."""
    varying = [column for column in by if frame[column].n_unique() > 1]
    parts = frame.partition_by(varying, as_dict=True) if varying else {(): frame}
    keys = sorted(parts, key=lambda key: [_natural(value) for value in key])[:_MAX_PANELS]
    if len(keys) < len(parts):
        figure.supxlabel(f"The first {len(keys)} of {len(parts)} panels", fontsize=8)
    for panel, key in zip(panels(figure, len(keys), **layout), keys, strict=True):
        panel.set_title(
            text(", ".join(f"{c} {v}" for c, v in zip(varying, key, strict=True) if v is not None)), fontsize=9
        )
        yield panel, parts[key]


def heatmap(
    panel: Axes, frame: pl.DataFrame, x: str, y: str, value: str, limits: tuple[float, float] | None = None
) -> AxesImage:
    """The mean of `value` in each cell, with `y` rising. Signed values are red above zero and blue below."""
    cells = frame.group_by(x, y).agg(pl.col(value).cast(pl.Float64).mean())
    places = []
    for column, axis in ((x, panel.xaxis), (y, panel.yaxis)):
        labels = sorted(cells[column].unique(), key=_natural)
        places.append({label: i for i, label in enumerate(labels)})
        numeric = cells[column].dtype.is_numeric()
        step = -(-len(labels) // (8 if numeric else 40)) or 1
        axis.set_ticks(range(0, len(labels), step), ["" if v is None else text(v) for v in labels[::step]])
        axis.set_label_text(column.replace("_", " "), fontsize=8)
        if not numeric and column == x:
            axis.set_tick_params(rotation=90)
    grid = np.full((max(1, len(places[1])), max(1, len(places[0]))), np.nan)
    for a, b, number in cells.rows():
        grid[places[1][b], places[0][a]] = number
    low, high = limits or _limits(cells[value])
    colours = "RdBu_r" if low < 0 else "Blues"
    return panel.imshow(grid, origin="lower", aspect="auto", cmap=colours, vmin=low, vmax=high, interpolation="nearest")


def _limits(values: pl.Series) -> tuple[float, float]:
    numbers = values.cast(pl.Float64).drop_nulls().to_numpy()
    numbers = numbers[np.isfinite(numbers)]
    size = float(np.abs(numbers).max(initial=0)) or 1.0
    return (-size if (numbers < 0).any() else 0.0), size


def heatmaps(
    frame: pl.DataFrame, figure: Figure, x: str, y: str, value: str, *by: str, shared: bool = True, **layout: Any
) -> None:
    """A heatmap per facet, on one colour scale unless `shared` is off."""
    means = frame.group_by(x, y, *by).agg(pl.col(value).cast(pl.Float64).mean())
    limits = _limits(means[value]) if shared else None
    images = [heatmap(panel, part, x, y, value, limits) for panel, part in facets(means, figure, *by, **layout)]
    for image in images[:1] if shared else images:
        bar = figure.colorbar(image, ax=[other.axes for other in images] if shared else image.axes, aspect=35)
        bar.ax.tick_params(labelsize=7)
        bar.set_label(value.replace("_", " ") if shared or image is images[-1] else "", fontsize=8)


def lines(panel: Axes, frame: pl.DataFrame, x: str, y: str, by: str | None = None, legend: bool = True) -> None:
    """The mean of `y` over `x`, with one line per value of `by`."""
    parts = frame.partition_by(by, as_dict=True) if by else {(None,): frame}
    for (key,) in sorted(parts, key=lambda key: _natural(key[0])):
        points = parts[key,].group_by(x).agg(pl.col(y).mean()).sort(x)
        panel.plot(points[x], points[y], marker="." if points.height < 40 else "", label=text(key))
    panel.set_xlabel(x.replace("_", " "), fontsize=8)
    panel.set_ylabel(y.replace("_", " "), fontsize=8)
    if frame[x].dtype.is_integer():
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    if by and legend and len(parts) > 1:
        panel.legend(title=by.replace("_", " "), fontsize=7, title_fontsize=7)


def plot_default(frame: pl.DataFrame, figure: Figure, value: str | None = None, *by: str) -> None:
    """A column (by default the last of floats) over layer and head or neuron, or over layer, or as a histogram."""
    floats = [name for name, kind in frame.schema.items() if kind.is_float()]
    value = value or ("value" if "value" in floats else next(reversed(floats), None))
    present = [name for name in frame.columns if frame[name].null_count() < frame.height]
    if value not in present or value is None:
        figure.text(0.5, 0.5, f"{frame.height} rows, with no numbers to draw", ha="center")
    elif "layer" in present and (units := [unit for unit in ("head", "neuron") if unit in present]):
        heatmaps(frame, figure, units[0], "layer", value, *by)
    elif across := [name for name in ("layer", "epoch", "k") if name in present]:
        for panel, part in facets(frame, figure, *by, size=(2.6, 2.2)):
            lines(panel, part, across[0], value)
    else:
        for panel, part in facets(frame, figure, *by, size=(2.6, 2.2)):
            panel.hist(part[value].filter(part[value].is_finite()), bins=30)
            panel.set(xlabel=value, ylabel="rows")
