"""The attention function that a Hugging Face model calls while patchlens runs it."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from patchlens import Attend, PatchlensError, Tap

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
    if not tap.wants("pattern", layer) and extra.get("softcap") is None and extra.get("s_aux") is None:
        z = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        return z.transpose(1, 2).contiguous(), None
    eager = sys.modules[type(module).__module__].eager_attention_forward
    z, pattern = eager(module, q, k, v, mask, scaling=scale, **extra)
    if tap.wants("pattern", layer):
        pattern = tap("pattern", layer, pattern.transpose(1, 2)).transpose(1, 2)
        if tap.changes("pattern", layer):
            z = (pattern.tril() @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)).transpose(1, 2).contiguous()
    return z, None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, eager_mask)
