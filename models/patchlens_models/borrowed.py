"""Temporary changes to a model that may be the user's own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from patchlens import linear


def _linear(module: Any, x: Tensor) -> Tensor:
    weight, bias = module.weight, module.bias
    if torch.is_grad_enabled() and not module.training:  # Only activations need gradients.
        weight, bias = weight.detach(), bias if bias is None else bias.detach()
    return linear(x, weight, bias)


def _transposed_linear(module: Any, x: Tensor) -> Tensor:
    return linear(x, module.weight.detach().T, module.bias.detach())


def _four_bit_linear(module: Any, x: Tensor) -> Tensor:
    """The product with the dequantised weight, in the dtype of the activations.

    On some processors the module's own forward repacks its weight for good, and then has no gradient.
    """
    from bitsandbytes import functional

    with torch._C.DisableTorchFunction():  # A pass that is being widened must not widen the tables of the format.
        packed, state = module.weight.data, module.weight.quant_state
        if getattr(state, "packing_format_for_cpu", False):
            packed, state = functional._convert_weight_packed_for_cpu_inverse(packed, copy(state))
        weight = functional.dequantize_4bit(packed, state)
    return linear(x, weight.to(x.dtype), None if module.bias is None else module.bias.detach().to(x.dtype))


def _tanh_gelu(_: Any, x: Tensor) -> Tensor:
    if torch.is_grad_enabled() or not x.is_cpu or x.dtype != torch.float32:
        return nn.functional.gelu(x, approximate="tanh")
    # The same function as x * sigmoid(2u), which on a CPU is faster than any form with tanh.
    return (x * x).mul_(0.044715 * 1.5957691216057308).add_(1.5957691216057308).mul_(x).sigmoid_().mul_(x)


_FASTER = {
    "torch.nn.modules.linear.Linear": _linear,
    "transformers.pytorch_utils.Conv1D": _transposed_linear,
    "bitsandbytes.nn.modules.Linear4bit": _four_bit_linear,
    "transformers.activations.NewGELUActivation": _tanh_gelu,
}


@contextmanager
def overriding(changes: list[tuple[object, str, object]]) -> Iterator[None]:
    """Set attributes of objects for the length of a block."""
    missing = object()
    before = [vars(thing).get(name, missing) for thing, name, _ in changes]
    for thing, name, value in changes:
        vars(thing)[name] = value
    try:
        yield
    finally:
        for (thing, name, _), value in reversed(list(zip(changes, before, strict=True))):
            if value is missing:
                vars(thing).pop(name, None)
            else:
                vars(thing)[name] = value


def faster(model: nn.Module, *, training: bool = False) -> list[tuple[object, str, object]]:
    """The overrides that set the mode, and that give plain modules the fastest kernels for the same arithmetic."""
    changes: list[tuple[object, str, object]] = []
    for module in model.modules():
        if module.training != training:
            changes.append((module, "training", training))
        forward: Callable[..., Tensor] | None = _FASTER.get(f"{type(module).__module__}.{type(module).__name__}")
        if forward and "forward" not in vars(module):
            changes.append((module, "forward", partial(forward, module)))
    return changes
