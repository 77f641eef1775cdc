"""Arithmetic that is wider than the model's own: for attention, and for the audit's reference passes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def is_half(dtype: torch.dtype) -> bool:
    return dtype.itemsize < 4


def attention_dtype(q: Tensor) -> torch.dtype:
    """The dtype for attention's scores and sums, which in half precision would overflow or be rounded away.

    On a CPU it is wide enough that the rounded result does not depend on the order of the sums. So a token gets the
    very same activations however it was batched, and whichever executor computed it.
    """
    if not is_half(q.dtype):
        return q.dtype
    return torch.float64 if q.is_cpu else torch.float32


def has_float64(device: torch.device | str) -> bool:
    """Apple's MPS has none."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def wider_than(dtype: torch.dtype, device: torch.device) -> list[torch.dtype]:
    """The wider dtypes that the device has, narrowest first."""
    offered = [torch.float32, torch.float64] if has_float64(device) else [torch.float32]
    return [wide for wide in offered if wide.itemsize > dtype.itemsize]


class Widened(TorchFunctionMode):
    """Within it, every floating tensor is widened as it is used. The weights stay as they are, so no copy is kept."""

    _ABOUT_A_TENSOR = frozenset(
        {"__get__", "__len__", "size", "dim", "numel", "data_ptr", "is_contiguous", "is_floating_point"}
    )
    _CASTS = frozenset({"float", "half", "bfloat16"})

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in self._ABOUT_A_TENSOR:
            return func(*args, **kwargs)
        if name in self._CASTS:
            return args[0].to(self.dtype)
        if name == "embedding":  # Only the rows that are looked up need widening.
            return self._widen(func(*args, **kwargs))
        return self._widen(func(*self._widen(args), **{key: self._widen(value) for key, value in kwargs.items()}))

    def _widen(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._widen, value))
        dtype = value.dtype if isinstance(value, Tensor) else value
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize < self.dtype.itemsize):
            return value
        return value.to(self.dtype) if isinstance(value, Tensor) else self.dtype
