"""What a vector says when it is read through the unembedding."""

from typing import NamedTuple

import torch
from torch import Tensor

from patchlens import Model


class Decoded(NamedTuple):
    top: Tensor  # [..., k] tokens.
    top_logprob: Tensor
    logprob: Tensor  # Of the token asked about.
    rank: Tensor  # How many other tokens beat it or tie with it, as all do in a head that writes nothing.


def decode(model: Model, x: Tensor, tokens: Tensor, *, k: int = 1, norm: bool = True) -> Decoded:
    """For [..., d_model] vectors and tokens that broadcast to [...]. Only a few rows of logits exist at a time."""
    lead, parts = x.shape[:-1], []
    asked = tokens.to(x.device).expand(lead).reshape(-1, 1)
    count = -(-len(asked) // model.rows_at_once)
    for vectors, token in zip(x.reshape(len(asked), -1).chunk(count), asked.chunk(count), strict=True):
        logprobs = model.unembed(vectors, norm=norm).log_softmax(-1)
        best, top = logprobs.max(-1, keepdim=True) if k == 1 else logprobs.topk(min(k, logprobs.shape[-1]))
        own = logprobs.gather(-1, token)
        parts.append((top, best[:, 0], own[:, 0], logprobs.ge_(own).sum(-1).long() - 1))
    top, *rest = (torch.cat(column) for column in zip(*parts, strict=True))
    return Decoded(top.view(*lead, -1), *(column.view(lead) for column in rest))
