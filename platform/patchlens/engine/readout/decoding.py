"""What vectors say when they are read through the unembedding, without holding all their logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from patchlens.engine.passes.lens import Lens

_ROWS_AT_ONCE = 1024  # Enough for the matrix product's full rate.


class Decoded(NamedTuple):
    top: Tensor  # [..., k] tokens.
    top_logprob: Tensor
    logprob: Tensor  # Of the token asked about.
    rank: Tensor  # How many other tokens beat it or tie with it, as all do in a head that writes nothing.


def decode(lens: Lens, x: Tensor, tokens: Tensor, k: int, norm: bool) -> Decoded:
    """For [..., d_model] vectors and tokens that broadcast to [...]."""
    lead, asked = x.shape[:-1], tokens.to(x.device).expand(x.shape[:-1]).reshape(-1, 1)
    count = -(-len(asked) // _ROWS_AT_ONCE)
    parts = [
        _decode_rows(lens, lens.normalize(vectors) if norm else vectors, token, k)
        for vectors, token in zip(x.reshape(len(asked), -1).chunk(count), asked.chunk(count), strict=True)
    ]
    top, *rest = (torch.cat(column) for column in zip(*parts, strict=True))
    return Decoded(top.view(*lead, -1), *(column.view(lead) for column in rest))


def _decode_rows(lens: Lens, x: Tensor, token: Tensor, k: int) -> Decoded:
    """One slice of the vocabulary at a time, small enough to stay in the processor's cache."""
    size = lens.adapter.head.out_features
    step = max(k, lens.budget.logit_rows * size // 8 // len(x))
    threshold = lens.project(x, token)
    own, ahead, totals, bests, tops = threshold, torch.zeros_like(threshold), [], [], []
    for start in range(0, size, step):
        logits = lens.project(x, slice(start, start + step))
        best, top = logits.max(-1, keepdim=True) if k == 1 else logits.topk(min(k, logits.shape[-1]))
        bests.append(best)
        tops.append(top + start)
        totals.append((logits - best[:, :1]).exp_().sum(-1, keepdim=True).log_() + best[:, :1])
        column = (token - start).clamp(0, logits.shape[-1] - 1)
        is_here = column == token - start
        own = logits.gather(-1, column).where(is_here, own)
        ahead += logits.ge_(threshold).sum(-1, keepdim=True) - logits.gather(-1, column) * is_here
    total = torch.cat(totals, -1).logsumexp(-1)
    best, order = torch.cat(bests, -1).sort(dim=-1, descending=True, stable=True)
    return Decoded(
        torch.cat(tops, -1).gather(-1, order[:, :k]), best[:, 0] - total, own[:, 0] - total, ahead[:, 0].long()
    )
