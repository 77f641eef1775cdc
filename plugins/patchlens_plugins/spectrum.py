"""The singular values and principal components of a weight matrix."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from patchlens import Listed, Method, Model, PatchlensError, Prompt, Results, Row, Run, View, option, required

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS_KEPT = 1024


class Value(Row):
    """One component of a matrix."""

    table = "spectrum"
    weight: str = required("The weight's name.")
    matrix: str = required("`model`, or `random`: Gaussian, of the same shape and norm.")
    component: int = required("The component, from 0, largest first.")
    singular_value: float = required("Of the matrix as it is.")
    variance_share: float | None = required("The principal component's share of the variance among rows.")
    frequency: int = required("Its strongest frequency, in cycles over the rows.")
    fourier_concentration: float | None = required("The share of its power at that frequency. 1 is a pure sinusoid.")


class Coordinate(Row):
    """Each of the first 1,024 rows along the leading principal components."""

    table = "spectrum_components"
    weight: str = required("The weight's name.")
    matrix: str = required("`model` or `random`.")
    component: int = required("The component, from 0.")
    row_index: int = required("The row: for an embedding, the token.")
    coordinate: float = required("The centred row's coordinate.")


class Spectrum(Method):
    """Singular values and principal components of weight matrices, each beside a random one. It needs no task."""

    needs_task = False

    weight: Listed[str] = option(("W_E",), "W_E, W_U, or the names of the model's parameters.", min_length=1)
    rows: int | None = option(None, "Use the first rows only, such as the numbers of a vocabulary.", ge=2)
    components: int = option(6, "Principal components whose coordinates are stored.", ge=0)

    tables = (Value, Coordinate)
    views = (
        View(
            "spectrum_summary",
            "How concentrated each spectrum is.",
            """SELECT run_id, weight, matrix, count(*) AS components, 1 / sum(variance_share ** 2) AS effective_rank,
                sum(variance_share * fourier_concentration) AS fourier_concentration FROM spectrum GROUP BY ALL""",
            effective_rank="The participation ratio: how many equal components would be as concentrated.",
            fourier_concentration="The mean over components, weighted by variance.",
        ),
    )
    headline = "SELECT * EXCLUDE (run_id) FROM spectrum_summary WHERE run_id = $run ORDER BY weight, matrix"

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        for name in dict.fromkeys(self.weight):
            weight = model.weight(name)[: self.rows].double().cpu()
            if weight.ndim != 2 or len(weight) < 2:
                raise PatchlensError(f"{name} has the shape {list(weight.shape)}, so it is no matrix.")
            noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(self.seed), dtype=torch.float64)
            for kind, matrix in (("model", weight), ("random", noise * weight.norm() / noise.norm())):
                directions, sizes, _ = torch.linalg.svd(matrix - matrix.mean(0), full_matrices=False)
                power = torch.fft.rfft(directions, dim=0).abs().square()
                power[1 : (len(matrix) + 1) // 2] *= 2  # These frequencies also have a negative twin.
                peak, frequency = power.max(0)
                yield Value.columns(
                    weight=name,
                    matrix=kind,
                    component=torch.arange(len(sizes)),
                    singular_value=torch.linalg.svdvals(matrix),
                    variance_share=sizes.square() / sizes.square().sum(),
                    frequency=frequency,
                    fourier_concentration=peak / power.sum(0),
                )
                coordinates = (directions * sizes)[:_ROWS_KEPT, : self.components]
                rows, columns = (torch.arange(size) for size in coordinates.shape)
                yield Coordinate.columns(
                    weight=name, matrix=kind, component=columns, row_index=rows[:, None], coordinate=coordinates
                )

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import facets, lines

        for panel, part in facets(run.frame(), figure, "weight", size=(3.5, 3), columns=3):
            lines(panel, part, "component", "singular_value", "matrix")
