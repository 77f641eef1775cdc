"""The fastest float32 matrix product that torch ships for the CPU.

`F.linear` goes to MKL, which on AMD processors reaches half of what oneDNN does. Only an inference operator exposes
oneDNN's product without converting layouts. It has no gradient, so one is defined here.
"""

from typing import Any, cast

import torch
from torch import Tensor

_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_SMALLEST = 2**21  # Multiply-adds below which the call's overhead outweighs its speed.
_FEWEST_ROWS = 8  # Reading the weights takes as long as this many rows do.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, like `torch.nn.functional.linear`."""
    large = max(x.numel(), _FEWEST_ROWS * x.shape[-1]) * len(weight) >= _SMALLEST and x.numel() > 0
    if not (_ONEDNN and large and x.is_cpu and x.dtype == weight.dtype == torch.float32):
        return torch.nn.functional.linear(x, weight, bias)
    if torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in (x, weight, bias)):
        return cast(Tensor, _Linear.apply(x, weight, bias))  # type: ignore[no-untyped-call]
    return _product(x, weight, bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not weight.T.is_contiguous():
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], ""))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        flat = grad.reshape(-1, grad.shape[-1])
        for_weight = None
        if x is not None:
            x = x.reshape(-1, x.shape[-1])
            # The first factor is copied when transposed, so it is the narrower one.
            for_weight = linear(x.T, flat.T).T if x.shape[1] < flat.shape[1] else linear(flat.T, x.T)
        for_x = linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        return for_x, for_weight, flat.sum(0) if ctx.needs_input_grad[2] else None
