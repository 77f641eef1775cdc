"""The sites that no module computes, `result` and `resid_mid`, as changes to the attention's output."""

from collections.abc import Callable

import torch
from torch import Tensor

from patchlens import Tap

_ROUNDING = 16  # How many of the dtype's steps two orders of summing a head's product may lie apart.


def carried_back(source: Tensor, derived: Tensor, edited: Tensor, invert: Callable[[Tensor], Tensor]) -> Tensor:
    """The value of `source` that makes `derived` come out as `edited`. `invert` leads back from `derived`.

    The way there and back rounds, so entries that the edit left alone keep their bits, and still pass gradients on.
    """
    if edited is derived:
        return source
    inverted = invert(edited)
    return torch.where(edited == derived, source + (inverted - invert(derived)), inverted)


class AttentionOutput:
    """Follows one layer in one pass. The adapter sets `residual`, `z` and, after a norm, `factor` as they go by."""

    residual: Tensor
    z: Tensor
    factor: Tensor | float = 1.0

    def __init__(self, tap: Tap, layer: int, out_weight: Callable[[Tensor], Tensor]) -> None:
        """`out_weight` takes z, and gives the output projection as [head, d_head, d_model]."""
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
        """In float32 at least: single heads can pass float16's range where their sum does not."""
        z = self.z.flatten(0, -3)[rows]
        dtype = torch.promote_types(z.dtype, torch.float32)
        result = torch.einsum("rhd,hdm->rhm", z.to(dtype), self.out_weight(z).to(dtype))
        if isinstance(self.factor, Tensor):
            return result * self.factor.flatten(0, -3)[rows]
        return result if self.factor == 1 else result * self.factor

    def _change_of_results(self, tokens: torch.Size) -> Tensor:
        result = self._result(slice(None)).unflatten(0, tokens)
        change: Tensor = self.tap("result", self.layer, result) - result
        # A result that was read at other rows, and is written back, differs by the rounding of its product alone.
        # That is no edit. It is cleared in place and unseen by autograd, so that gradients still pass.
        noise = _ROUNDING * torch.finfo(result.dtype).eps * result.detach().norm(dim=-1, keepdim=True)
        change.detach().masked_fill_(change.detach().norm(dim=-1, keepdim=True) < noise, 0)
        return change.sum(-2)

    def __call__(self, out: Tensor) -> Tensor:
        tap, layer = self.tap, self.layer
        if tap.changes("result", layer):
            out = (out + self._change_of_results(out.shape[:-1])).to(out.dtype)
        elif tap.wants("result", layer):
            tap.peek("result", layer, out.shape[:-1].numel(), lambda rows: self._result(rows.to(out.device)))
        out = tap("attn_out", layer, out)
        if tap.wants("resid_mid", layer):
            residual = self.residual.to(out.device)
            mid = residual + out
            out = carried_back(out, mid, tap("resid_mid", layer, mid), lambda x: x - residual)
        return out
