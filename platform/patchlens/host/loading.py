"""A model as the user named it, which is loaded only if a run needs it."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import torch

from patchlens.contracts.adapter import Adapter, ModelSource
from patchlens.engine.model import Model
from patchlens.errors import PatchlensError
from patchlens.host.registry import Registry


def choose_device(device: str | None) -> str:
    if device in (None, "auto"):
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PatchlensError(f"The device {device!r} cannot be used: {str(error).splitlines()[0]}") from None
    return str(device)


class ModelRequest:
    def __init__(self, registry: Registry, target: object, options: Mapping[str, Any], device: str | None) -> None:
        self.registry, self.device = registry, device
        self.target = os.fspath(target) if isinstance(target, os.PathLike) else target
        self.source: ModelSource | None = None
        self._sharing: ExitStack | None = None
        if not isinstance(target, Model | Adapter):
            self.source = registry.source(self.target).configure(options)
        elif options:
            raise PatchlensError("A model that patchlens has loaded takes no more options. Give them to `load`.")

    @property
    def name(self) -> str:
        return self.target if isinstance(self.target, str) else type(self.model.adapter.module).__name__

    @property
    def options(self) -> dict[str, Any]:
        return self.source.model_dump(mode="json") if self.source else {}

    def resolve(self) -> dict[str, Any]:
        """What decides the model's numbers. A model that is already loaded could have been changed in any way."""
        if self.source is None or not isinstance(self.target, str):
            return {}
        try:
            return self.source.resolve(self.target, choose_device(self.device), self.registry)
        except PatchlensError as error:
            nearest = get_close_matches(self.target, self.registry.all("model"), n=1)
            if not (self.source.fallback and nearest) or nearest == [self.target]:
                raise
            raise PatchlensError(f"{error}\nDid you mean {nearest[0]!r}?") from error

    def shared_model(self) -> Model:
        """The model, which from now on keeps the text that it has computed."""
        if self._sharing is None:
            self._sharing = ExitStack()
            self._sharing.enter_context(self.model.sharing())
        return self.model

    def release(self) -> None:
        if self._sharing:
            self._sharing.close()
        self._sharing = None

    @cached_property
    def model(self) -> Model:
        metrics = self.registry.all("metric")
        if isinstance(self.target, Model):
            self.target.metrics |= metrics
            return self.target
        if isinstance(self.target, Adapter):
            return Model(self.target, metrics)
        assert self.source
        return Model(self.source.load(self.target, choose_device(self.device), self.registry), metrics)
