"""The attention function that a Hugging Face model calls while patchlens runs it."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask, sdpa_mask

from patchlens import Attend, PatchlensError, Tap, attention_dtype

NAME = "patchlens"


@dataclass(frozen=True)
class Pass:
    tap: Tap
    attend: Attend | None = None  # Replay's attention. Without it, the pass is a plain one.


current: ContextVar[Pass] = ContextVar("current")


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scaling: float | None = None, **extra: Any
) -> tuple[Tensor, None]:
    """q, k and v are [batch, head, position, d_head], and the result is [batch, position, head, d_head]."""
    tap, attend, layer = current.get().tap, current.get().attend, module.layer_idx
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    if attend:
        if extra.get("s_aux") is not None:
            raise PatchlensError("Replay does not support attention sinks.")
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        return attend(layer, q, k, v, scale, extra.get("sliding_window"), extra.get("softcap"))[None], None
    own_eager = sys.modules[type(module).__module__].eager_attention_forward
    dtype, wide = q.dtype, attention_dtype(q)

    def eager(positions: Tensor) -> tuple[Tensor, Tensor]:
        """The model's own arithmetic for some queries: z, and the pattern as [batch, position, head, key]."""
        if mask is None:
            ahead = torch.arange(k.shape[2], device=q.device) > positions[:, None]
            bias = q.new_zeros(1, 1, *ahead.shape).masked_fill_(ahead, -torch.inf)
        else:
            bias = mask[:, :, positions]
        inputs = (x.to(wide) for x in (q[:, :, positions], k, v, bias))
        z, pattern = own_eager(module, *inputs, scaling=scale, **extra)
        return z, pattern.transpose(1, 2)

    def patterns(rows: Tensor) -> Tensor:
        positions, which = (rows.to(q.device) % q.shape[2]).unique(return_inverse=True)
        return eager(positions)[1][rows.to(q.device) // q.shape[2], which]

    def fused() -> Tensor:
        inputs = [x if x is None or not x.is_cpu else x.to(wide) for x in (q, k, v, mask)]  # A GPU's is wide inside.
        if mask is not None and not q.is_cpu:  # CUDA fuses a mask only with one key head per query head.
            inputs[1:3] = [x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)]
        z = scaled_dot_product_attention(*inputs, is_causal=mask is None, scale=scale, enable_gqa=True)  # type: ignore[misc, arg-type]
        return z.transpose(1, 2)

    can_fuse = extra.get("softcap") is None and extra.get("s_aux") is None
    if can_fuse and not tap.changes("pattern", layer):
        tap.peek("pattern", layer, len(q) * q.shape[2], patterns)
        return fused().to(dtype).contiguous(), None
    z, pattern = eager(torch.arange(q.shape[2], device=q.device))
    edited = tap("pattern", layer, pattern)
    if tap.changes("pattern", layer):
        mixed = edited.transpose(1, 2).tril() @ v.to(wide).repeat_interleave(q.shape[1] // v.shape[1], 1)
        if torch.is_grad_enabled():
            z = mixed.transpose(1, 2)
        else:  # A head whose pattern is unchanged rounds as it does without an edit.
            is_unchanged = (edited == pattern).all(-1, keepdim=True)
            z = torch.where(is_unchanged, fused() if can_fuse else z, mixed.transpose(1, 2))
    return z.to(dtype).contiguous(), None


def _mask(**shape: Any) -> Any:
    """The additive mask, or None for a plain causal one, which the fused kernel applies in half the time."""
    shape["allow_is_bidirectional_skip"] = False  # No mask must not stand for attention in both directions.
    return None if sdpa_mask(**shape) is None else eager_mask(**shape)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
