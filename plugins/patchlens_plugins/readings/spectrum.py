"""The singular values and principal components of a weight matrix."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from patchlens import Listed, Method, Model, PatchlensError, Prompt, Results, Row, Run, View, linear, option, required

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS_KEPT = 1024
_FLOATS_AT_ONCE = 2**22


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
            weight = model.weight(name)[: self.rows].to("cpu", torch.float64, copy=True)
            if weight.ndim != 2 or len(weight) < 2:
                raise PatchlensError(f"{name} has the shape {list(weight.shape)}, so it is no matrix.")
            size = weight.norm()
            if not size.isfinite():
                raise PatchlensError(
                    f"{name} holds values that are not finite, so it has no spectrum. If its training diverged, "
                    "use an earlier checkpoint, or train again with a smaller learning rate."
                )
            yield from self._analyse(weight, weight=name, matrix="model")
            weight.normal_(generator=torch.Generator().manual_seed(self.seed))
            yield from self._analyse(weight.mul_(size / weight.norm()), weight=name, matrix="random")

    def _analyse(self, x: torch.Tensor, **names: str) -> Results:
        """Centres `x` in place. Its Gram matrix in float64 gives singular values to 1e-7 of the largest."""
        if len(x) < x.shape[1]:
            x = torch.linalg.qr(x.T, mode="r").R.T  # A square matrix whose rows have the same lengths and angles.
        mean = x.mean(0)
        gram = x.sub_(mean).T @ x
        variances, axes = (part.flip(-1) for part in torch.linalg.eigh(gram))
        single, parts = x.float(), axes.T.float().split(max(1, _FLOATS_AT_ONCE // len(x)))
        peaks = [_strongest_frequency(linear(part, single)) for part in parts]
        frequency, concentration = map(torch.cat, zip(*peaks, strict=True))
        yield Value.columns(
            component=torch.arange(len(gram)),
            singular_value=torch.linalg.eigvalsh(gram + len(x) * mean.outer(mean)).flip(0).relu().sqrt(),
            variance_share=variances.relu() / variances.sum(),
            frequency=frequency,
            fourier_concentration=concentration,
            **names,
        )
        coordinates = x[:_ROWS_KEPT] @ axes[:, : self.components]
        rows, columns = (torch.arange(size) for size in coordinates.shape)
        yield Coordinate.columns(component=columns, row_index=rows[:, None], coordinate=coordinates, **names)

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import facets, lines

        for panel, part in facets(run.frame(), figure, "weight", size=(3.5, 3), columns=3):
            lines(panel, part, "component", "singular_value", "matrix")


def _strongest_frequency(signals: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each signal's strongest frequency, and the share of its power there."""
    waves = torch.fft.rfft(signals)
    power = waves.real.square() + waves.imag.square()
    power[:, 1 : (signals.shape[1] + 1) // 2] *= 2  # These frequencies also have a negative twin.
    peak, frequency = power.max(1)
    return frequency, peak / power.sum(1)
