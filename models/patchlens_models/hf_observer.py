"""What a Hugging Face model's attention and MLP really receive, found without the paths that a family names for it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from patchlens_models import hf_attention
from patchlens_models.borrowed import overriding

_NAME = "patchlens_observed"


class _Observer:
    """Follows one pass, a layer at a time."""

    def __init__(self) -> None:
        self.seen: dict[str, list[Tensor]] = {site: [] for site in ("q", "k", "v", "z", "resid_mid")}
        self._calls: list[tuple[Any, Any]] = []  # The input and output of the layer's norms so far.
        self._cosines: Tensor | None = None

    def enter_layer(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        rotary = kwargs.get("position_embeddings")
        self._calls, self._cosines = [], rotary[0] if isinstance(rotary, tuple) else None

    def leave_norm(self, _: nn.Module, args: Any, out: Any) -> None:
        self._calls.append((args[0] if args else None, out))

    def enter_mlp(self, _: nn.Module, args: Any) -> None:
        """The residual is what went into the norm that made the MLP's input, or else that input itself."""
        if args:
            self.seen["resid_mid"].append(next((given for given, made in self._calls if made is args[0]), args[0]))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, z: Tensor) -> None:
        self.seen["q"].append(self._unrotated(q))
        self.seen["k"].append(self._unrotated(k))
        self.seen["v"].append(v.transpose(1, 2))
        self.seen["z"].append(z)

    def _unrotated(self, x: Tensor) -> Tensor:
        """Position 0, which every kind of rotation leaves in place. Some kinds also scale the axes that they turn."""
        first = x[:, :, :1].transpose(1, 2)
        if self._cosines is None:
            return first
        turned, scale = self._cosines.shape[-1], float(self._cosines.flatten()[0])
        return torch.cat([first[..., :turned] / scale, first[..., turned:]], -1)


_current: ContextVar[_Observer] = ContextVar("observer")


@contextmanager
def observing(config: Any, layers: Sequence[nn.Module], mlps: Sequence[nn.Module]) -> Iterator[dict[str, list[Tensor]]]:
    observer = _Observer()
    with ExitStack() as stack:
        stack.callback(_current.reset, _current.set(observer))
        stack.enter_context(overriding([(config, "_attn_implementation_internal", _NAME)]))
        for layer, mlp in zip(layers, mlps, strict=True):
            stack.enter_context(layer.register_forward_pre_hook(observer.enter_layer, with_kwargs=True))
            stack.enter_context(mlp.register_forward_pre_hook(observer.enter_mlp, prepend=True))
            for child in layer.children():
                stack.enter_context(child.register_forward_hook(observer.leave_norm))
        yield observer.seen


def _attention(inner: Any, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    out = inner(module, q, k, v, *args, **kwargs)
    _current.get().attend(q, k, v, out[0])
    return out


AttentionInterface.register(_NAME, partial(_attention, AttentionInterface()[hf_attention.NAME]))
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()[hf_attention.NAME])
