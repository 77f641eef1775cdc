"""The built-in kinds of standing edit."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator

from patchlens import (
    Context,
    Edit,
    EditContext,
    Model,
    OtherTask,
    PatchlensError,
    Pointwise,
    Prompt,
    SavedTensor,
    StandingEdit,
    grouped,
    option,
    required,
)
from patchlens_plugins.common.places import by_subset, refuse_columns, sites_of
from patchlens_plugins.interventions.replacement import Kind, Replacements


class _Everywhere(StandingEdit):
    """An edit with one value for all of its places."""

    adds: ClassVar[bool] = False

    @abstractmethod
    def value(self, model: Model, site: str) -> Any:
        """What is written, or added, at a site."""

    def prepare(self, context: Context) -> Any:
        refuse_columns("edits", self.places, "set_name")
        return by_subset(context.model, self.places, context.examples, whole_layers=True)

    def edits(self, model: Model, prompts: Sequence[Prompt]) -> Sequence[Edit]:
        edits = []
        for group in grouped(prompt.example.subset for prompt in prompts):
            places = self.prepared.of(prompts[group[0]].example.subset)
            for site in dict.fromkeys(place.site for place in places):
                units = [(place.layer, place.unit) for place in places if place.site == site]
                edits.append(
                    Edit(site, units=units, at=self.at, value=self.value(model, site), add=self.adds, only=group)
                )
        return edits


class Zero(_Everywhere):
    """Write zeros."""

    def value(self, model: Model, site: str) -> Any:
        return 0.0


class Scale(_Everywhere):
    """Multiply by a number."""

    by: float = required("The factor.")

    def value(self, model: Model, site: str) -> Any:
        return Pointwise(lambda x: x * self.by)


class Clamp(_Everywhere):
    """Keep every number within bounds. With both the same, that sets it."""

    low: float | None = option(None, "The least value.")
    high: float | None = option(None, "The greatest value.")

    @model_validator(mode="after")
    def _has_bounds(self) -> Self:
        bounds = [bound for bound in (self.low, self.high) if bound is not None]
        if not bounds or bounds != sorted(bounds):
            raise ValueError("give low, high or both, with low at most high")
        return self

    def value(self, model: Model, site: str) -> Any:
        return Pointwise(lambda x: x.clamp(self.low, self.high))


class Noise(_Everywhere):
    """Add Gaussian noise, which the run's seed and the example decide."""

    adds = True

    std: float = required("Its standard deviation.")

    def value(self, model: Model, site: str) -> Any:
        def noise(x: torch.Tensor, context: EditContext) -> torch.Tensor:
            return torch.randn(x.shape, generator=context.generator) * self.std

        return noise


class _Directed(_Everywhere):
    vector: SavedTensor = required("A tensor that a run saved, as RUN:name.")

    def _fitted(self, model: Model, site: str) -> torch.Tensor:
        """The vector, if it is as long as the site's last axis."""
        size = model.site(site).shape[-1]
        names_neurons = site == "mlp_post" and any(place.index is not None for place in self.places)
        if self.vector is None or self.vector.shape != (size,) or names_neurons:
            shape = self.vector is not None and list(self.vector.shape)
            raise PatchlensError(
                f"A vector of shape {shape} does not fit these places of {site}, which is {size} wide."
            )
        return self.vector.float()


class Add(_Directed):
    """Add a multiple of a saved vector."""

    adds = True

    by: float = option(1.0, "The multiple.")

    def value(self, model: Model, site: str) -> Any:
        return self._fitted(model, site) * self.by


class ProjectOut(_Directed):
    """Remove the component along a saved vector."""

    def value(self, model: Model, site: str) -> Any:
        direction = torch.nn.functional.normalize(self._fitted(model, site), dim=0)

        def project_out(x: torch.Tensor) -> torch.Tensor:
            unit = direction.to(x.device)
            return x - (x @ unit)[..., None] * unit

        return Pointwise(project_out)


class _Ablating(StandingEdit):
    reference: OtherTask = option(None, "The task to take activations from. Default: the task's choice.")

    @abstractmethod
    def kind(self) -> Kind:
        """What the activations are replaced by."""

    def prepare(self, context: Context) -> Any:
        refuse_columns("edits", self.places, "set_name")
        selection = by_subset(context.model, self.places, context.examples)
        places = [(site, self.at) for site in sites_of([selection])]
        return selection, Replacements(context, self.kind(), self.reference, places)

    def edits(self, model: Model, prompts: Sequence[Prompt]) -> Sequence[Edit]:
        selection, replacements = self.prepared
        edits: list[Edit] = replacements.ablator(model, prompts, self.at)(selection)
        return edits


class Mean(_Ablating):
    """Write the mean over the reference examples of the same subset."""

    def kind(self) -> Kind:
        return "mean"


class Resample(_Ablating):
    """Write the activation of one other reference example."""

    def kind(self) -> Kind:
        return "resample"


class Knockout(_Ablating):
    """What the option `knockout` stands for."""

    ablate: Kind

    def kind(self) -> Kind:
        return self.ablate


STANDING_EDITS: list[type[StandingEdit]] = [Zero, Mean, Resample, Add, ProjectOut, Scale, Clamp, Noise]
