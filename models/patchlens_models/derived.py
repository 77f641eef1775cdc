"""The sites that no module computes, `result` and `resid_mid`, as changes to the attention's output."""

from collections.abc import Callable

import torch
from torch import Tensor

from patchlens import Tap


class AttentionOutput:
    """Follows one layer in one pass. The adapter sets `residual`, `z` and, after a norm, `factor` as they go by."""

    residual: Tensor
    z: Tensor
    factor: Tensor | float = 1.0

    def __init__(self, tap: Tap, layer: int, out_weight: Callable[[], Tensor]) -> None:
        """`out_weight` gives the output projection as [head, d_head, d_model]."""
        self.tap, self.layer, self.out_weight = tap, layer, out_weight

    @property
    def wanted(self) -> bool:
        return any(self.tap.wants(site, self.layer) for site in ("result", "attn_out", "resid_mid"))

    def keep_residual(self, x: Tensor) -> Tensor:
        self.residual = self.tap("resid_pre", self.layer, x)
        return self.residual

    def keep_z(self, z: Tensor) -> Tensor:
        self.z = self.tap("z", self.layer, z)
        return self.z

    def _result(self, rows: Tensor | slice) -> Tensor:
        result = torch.einsum("rhd,hdm->rhm", self.z.flatten(0, -3)[rows], self.out_weight())
        if isinstance(self.factor, Tensor):
            return result * self.factor.flatten(0, -3)[rows]
        return result if self.factor == 1 else result * self.factor

    def __call__(self, out: Tensor) -> Tensor:
        tap, layer = self.tap, self.layer
        if tap.changes("result", layer):
            result = self._result(slice(None)).unflatten(0, out.shape[:-1])
            out = out + (tap("result", layer, result) - result).sum(-2)
        elif tap.wants("result", layer):
            tap.peek("result", layer, out.shape[:-1].numel(), lambda rows: self._result(rows.to(out.device)))
        out = tap("attn_out", layer, out)
        if tap.wants("resid_mid", layer):
            residual = self.residual.to(out.device)
            mid = residual + out
            edited = tap("resid_mid", layer, mid)
            if edited is not mid:  # Both branches are equal, and each rounds least where it is taken.
                out = torch.where(edited == mid, out + (edited - mid), edited - residual)
        return out
