"""Any Python value as plain data, such that values which can act differently are described differently."""

import copyreg
import hashlib
import logging
import os
import sys
from abc import ABC, abstractmethod
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from patchlens.host.identity import Unknowable

_PLAIN = (str, int, float, bool, type(None))
_ANNOTATIONS = ("typing", "typing_extensions", "__future__")


class Values(ABC):
    """Describes data, and leaves modules, classes and functions to a subclass."""

    def __init__(self) -> None:
        self._open: list[int] = []  # The values that are being described, which a part may refer back to.

    @abstractmethod
    def describe_module(self, module: ModuleType) -> object: ...

    @abstractmethod
    def describe_class(self, cls: type) -> object: ...

    @abstractmethod
    def describe_function(self, function: FunctionType) -> object: ...

    def describe_text(self, text: str) -> object:
        return text

    def describe_path(self, path: str) -> object:
        return "path", path

    def describe(self, value: Any) -> object:
        if type(value) in _PLAIN:
            return self.describe_text(value) if isinstance(value, str) else value
        if id(value) in self._open:
            return {"above": self._open.index(id(value))}
        self._open.append(id(value))
        try:
            return self._describe(value)
        finally:
            self._open.pop()

    def _describe(self, value: Any) -> object:
        kind = type(value)
        if kind in (list, tuple):
            return kind.__name__, [self.describe(item) for item in value]
        if kind in (dict, MappingProxyType):
            return "dict", [(self.describe(key), self.describe(item)) for key, item in value.items()]
        if kind in (set, frozenset):
            return "set", sorted((self.describe(item) for item in value), key=repr)
        if kind in (bytes, bytearray):
            return "bytes", hashlib.sha256(value).hexdigest()
        if kind.__module__ in _ANNOTATIONS or kind.__name__ in ("UnionType", "GenericAlias", "ellipsis"):
            return "annotation"
        if isinstance(value, os.PathLike):
            return self.describe_path(os.fsdecode(value))
        if isinstance(value, ModuleType):
            return self.describe_module(value)
        if isinstance(value, type):
            return self.describe_class(value)
        if isinstance(value, FunctionType):
            return self.describe_function(value)
        if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType | type | None):
            return self.describe(sys.modules.get(value.__module__)), value.__qualname__
        return self.describe_class(kind), self.describe(_state(value))


def _state(value: Any) -> object:
    """What an object holds besides its class."""
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().contiguous().flatten()
        return str(value.dtype), list(value.shape), flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray | np.generic):
        return str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()
    if isinstance(value, Enum):
        return value.name, value.value
    if isinstance(value, BaseModel):  # Not its dump, which leaves fields out and rewrites others.
        return vars(value), value.__pydantic_extra__, value.__pydantic_private__
    if is_dataclass(value) and hasattr(value, "__dict__"):
        return vars(value)
    if any(cls.__module__.startswith("polars.lazyframe") for cls in type(value).__mro__):
        raise Unknowable(f"it uses a {type(value).__name__}, which reads its data later. Collect it at import")
    if isinstance(value, logging.Logger):
        return None
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return value.func
    if hasattr(type(value), "cache_clear"):
        value.cache_clear()  # It may hold what an earlier state of the globals or of a file gave.
        return value.__wrapped__
    return _as_pickled(value)


def _as_pickled(value: Any) -> object:
    """The parts from which `pickle` would rebuild an object."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        raise Unknowable(f"it uses a {type(value).__name__}, whose contents cannot be seen") from None
    if isinstance(parts, str):  # A global's name. A wrapper of this kind keeps its function beside it.
        return parts, getattr(value, "__wrapped__", None)
    return [*parts[:3], *(list(items or ()) for items in parts[3:5])]
