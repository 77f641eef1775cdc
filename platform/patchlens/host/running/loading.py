"""A model as the user named it, which is loaded only if a run needs it."""

import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import torch

from patchlens.contracts.adapter import Adapter, ModelSource
from patchlens.engine.budget import explaining_memory
from patchlens.engine.model import Model
from patchlens.errors import PatchlensError
from patchlens.host.discovery.registry import Registry
from patchlens.host.identity.fingerprint import UNKNOWABLE, fingerprint
from patchlens.host.identity.modules import is_built_in


def choose_device(device: str | None) -> str:
    if device in (None, "auto"):
        if torch.cuda.is_available():
            return "cuda"
        return "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PatchlensError(f"The device {device!r} cannot be used: {str(error).splitlines()[0]}") from None
    return str(device)


@dataclass(frozen=True)
class Origin:
    """Where a loaded model came from, as a run records it."""

    name: str
    revision: str | None = None
    options: dict[str, Any] = field(default_factory=dict)


class ModelRequest:
    def __init__(self, registry: Registry, target: object, options: Mapping[str, Any], device: str | None) -> None:
        self.registry, self.device = registry, device
        self.target = os.fspath(target) if isinstance(target, os.PathLike) else target
        self.source: ModelSource | None = None
        self._resolved: dict[str, Any] | None = None
        self._sharing: ExitStack | None = None
        if not isinstance(target, Model | Adapter):
            self.source = registry.source(self.target).configure(options)
        elif options:
            raise PatchlensError("A model that patchlens has loaded takes no more options. Give them to `load`.")

    @property
    def name(self) -> str:
        return self.target if isinstance(self.target, str) else _origin(self.model.adapter).name

    @property
    def options(self) -> dict[str, Any]:
        return self.source.model_dump(mode="json") if self.source else _origin(self.model.adapter).options

    def resolve(self) -> dict[str, Any]:
        """What decides the model's numbers. A model that is already loaded could have been changed in any way."""
        if self.source is None or not isinstance(self.target, str):
            return {"revision": _origin(self.model.adapter).revision, "weights": UNKNOWABLE}
        try:
            resolved = self.source.resolve(self.target, self._device_here(), self.registry)
        except PatchlensError as error:
            nearest = get_close_matches(self.target, self.registry.all("model"), n=1)
            if not (self.source.fallback and nearest) or nearest == [self.target]:
                raise
            raise PatchlensError(f"{error}\nDid you mean {nearest[0]!r}?") from error
        if not is_built_in(type(self.source).__module__):
            # A model is kept for the next run while this stays the same, so it must show a change in the source.
            resolved = resolved | {"source": fingerprint(self.source, (), quiet=True)}
        self._resolved = resolved
        return resolved

    def _device_here(self) -> str:
        """A device for any work that identifying takes. The model's own may exist on Ray's workers alone."""
        try:
            return choose_device(self.device)
        except PatchlensError:
            if not re.fullmatch(r"(cuda|mps|xpu)(:\d+)?", str(self.device)):
                raise
            return "cpu"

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
        """Always a new object, so that its seed, audit and pool belong to no one else."""
        metrics = self.registry.all("metric")
        if isinstance(self.target, Model):
            return Model(self.target.adapter, self.target.metrics | metrics)
        if isinstance(self.target, Adapter):
            return Model(self.target, metrics)
        device = choose_device(self.device)
        if isinstance(self.target, str):
            resolved = self.resolve() if self._resolved is None else self._resolved
            adapter = self._load(device)
            origin = Origin(self.target, resolved.get("revision"), self.options)
        else:
            adapter = self._load(device)
            origin = replace(_origin(adapter), options=self.options)
        vars(adapter)["_origin"] = origin
        return Model(adapter, metrics)

    def _load(self, device: str) -> Adapter:
        assert self.source
        advice = "Use -M dtype=bfloat16, -M device_map=auto or --device cpu."
        with explaining_memory(f"loading the model on {device}", advice):
            return self.source.load(self.target, device, self.registry)


def _origin(adapter: Adapter) -> Origin:
    """What patchlens noted when it loaded the model, or else what transformers did."""
    noted: Origin | None = vars(adapter).get("_origin")
    if noted:
        return noted
    config = getattr(adapter.module, "config", None)
    name = getattr(config, "name_or_path", None) or type(adapter.module).__name__
    return Origin(name, getattr(config, "_commit_hash", None))
