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

    def __call__(self, out: Tensor) -> Tensor:
        tap, layer = self.tap, self.layer
        if tap.wants("result", layer):
            result = torch.einsum("...hd,hdm->...hm", self.z, self.out_weight())
            if isinstance(self.factor, Tensor) or self.factor != 1:
                result = result * self.factor
            edited = tap("result", layer, result)
            out = out if edited is result else out + (edited - result).sum(-2)
        out = tap("attn_out", layer, out)
        if tap.wants("resid_mid", layer):
            residual = self.residual.to(out.device)
            mid = residual + out
            edited = tap("resid_mid", layer, mid)
            if edited is not mid:  # Both branches are equal, and each rounds least where it is taken.
                out = torch.where(edited == mid, out + (edited - mid), edited - residual)
        return out
