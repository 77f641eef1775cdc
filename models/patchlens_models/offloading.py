"""Models that accelerate has offloaded to disk or to the CPU. Such a weight is there only while its module runs."""

from copy import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

_residents: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()
_ADDED_BY_ACCELERATE = ("forward", "_old_forward", "_hf_hook")


def is_offloaded(module: nn.Module) -> bool:
    return bool(getattr(getattr(module, "_hf_hook", None), "offload", False))


def device_of(module: Any) -> torch.device:
    """Where a module computes."""
    return torch.device(module._hf_hook.execution_device) if is_offloaded(module) else next(module.parameters()).device


def weight_of(module: nn.Module, name: str) -> nn.Parameter:
    if not is_offloaded(module):
        return module.get_parameter(name)
    from accelerate.utils import align_module_device  # type: ignore[import-untyped]

    with align_module_device(module):
        return module.get_parameter(name)


def resident(module: nn.Module) -> nn.Module:
    """The module or, if it is offloaded, a twin that keeps its weights. Every adapter of a model gets the same twin."""
    if not is_offloaded(module):
        return module
    if module not in _residents:
        twin = copy(module)
        for name in _ADDED_BY_ACCELERATE:
            vars(twin).pop(name, None)
        twin._parameters = {
            name: None if absent is None else weight_of(module, name) for name, absent in module._parameters.items()
        }
        _residents[module] = twin
    return _residents[module]
