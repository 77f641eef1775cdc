"""Notices what a user has put into a model, before or after it was loaded: hooks, modules and `forward` functions."""

from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import Any

from torch import nn

from patchlens import Adapter, verify

# Their hooks and layers treat every token alike. A user's may not: `output[:, -1] += vector` is the usual way to steer.
_LIBRARIES = {"torch", "transformers", "transformers_modules", "peft", "accelerate", "bitsandbytes", "patchlens_models"}
_PEFT_SETTINGS = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters")


class Alterations:
    """Keeps an adapter true to its model.

    Replay hands a layer the tokens of many prompts in one row, so it is off while the model holds foreign code.
    """

    def __init__(self, adapter: Adapter, architecture: type | None = None) -> None:
        """`architecture` is a class of the package that defines the model, whose layers are not foreign."""
        self._count = 0
        self._own = _LIBRARIES | {_package(architecture.__module__)} if architecture else _LIBRARIES
        self._as_loaded: tuple[dict[str, Any], Any, int] | None = None
        self._modules = list(adapter.module.modules())
        self._foreign, self._outline = self._foreign_code(self._modules), self._current_outline()
        if self._foreign:
            adapter.replay_limit = 0

    def refresh(self, adapter: Adapter) -> object:
        """See `Adapter.refresh`."""
        if self._current_outline() != self._outline:
            modules = list(adapter.module.modules())
            foreign = self._foreign_code(modules)
            if (modules, foreign) != (self._modules, self._foreign):
                self._check_again(adapter, can_replay=not foreign)
            self._modules, self._foreign = modules, foreign
            self._outline = self._current_outline()
        tuned = (vars(module) for module in self._modules if "_active_adapter" in vars(module))
        return self._count, [copy(settings.get(name)) for settings in tuned for name in _PEFT_SETTINGS]

    def _check_again(self, adapter: Adapter, can_replay: bool) -> None:
        self._as_loaded = self._as_loaded or (dict(adapter.sites), adapter.withdrawn, adapter.replay_limit)
        sites, adapter.withdrawn, replay_limit = self._as_loaded
        adapter.sites, adapter.replay_limit = dict(sites), replay_limit if can_replay else 0
        self._count += 1
        self._outline, self._modules = [], []  # So that, if the model is refused, the next call checks it again.
        verify(adapter, quick=True)

    def _current_outline(self) -> list[object]:
        """Quick to take, and different after any alteration."""
        parts = [
            (*m._modules.values(), *m._forward_hooks, *m._forward_pre_hooks, vars(m).get("forward"), type(m).forward)
            for m in self._modules
        ]
        return [_global_hooks(), *parts]

    def _foreign_code(self, modules: list[nn.Module]) -> list[object]:
        found: list[object] = [hook for hook in _global_hooks() if not set(_packages(hook)) <= _LIBRARIES]
        for module in modules:
            hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
            found += [(module, hook) for hook in hooks if not set(_packages(hook)) <= _LIBRARIES]
            if not set(_packages(module.forward)) <= self._own:
                found.append((module, module.forward))
        return found


def _global_hooks() -> list[object]:
    return [*nn.modules.module._global_forward_hooks.values(), *nn.modules.module._global_forward_pre_hooks.values()]


def _packages(function: Any) -> Iterator[str]:
    """Where a function was written, and each that it wraps. `__module__` would not tell, since decorators copy it."""
    if isinstance(function, partial):
        yield from _packages(function.func)
    else:
        yield _package(getattr(function, "__globals__", {}).get("__name__") or type(function).__module__)
    if hasattr(function, "__wrapped__"):
        yield from _packages(function.__wrapped__)


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]
