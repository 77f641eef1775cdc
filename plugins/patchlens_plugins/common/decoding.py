"""What a vector says when it is read through the unembedding."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from patchlens import Model, PatchlensError, Prompt

_ROWS_AT_ONCE = 1024


class Decoded(NamedTuple):
    top: Tensor  # [..., k] tokens.
    top_logprob: Tensor
    logprob: Tensor  # Of the token asked about.
    rank: Tensor  # How many other tokens beat it or tie with it, as all do in a head that writes nothing.


def answers_of(prompts: Sequence[Prompt], kind: Literal["answer", "wrong_answer"] = "answer") -> Tensor:
    """[example]: the tokens of a method that cannot do without them."""
    if missing := [prompt.id for prompt in prompts if getattr(prompt, kind) is None]:
        raise PatchlensError(f"Example {missing[0]!r} has no {kind}, which this method needs.")
    return torch.tensor([getattr(prompt, kind) for prompt in prompts])


def decode(model: Model, x: Tensor, tokens: Tensor, *, k: int = 1, norm: bool = True) -> Decoded:
    """For [..., d_model] vectors and tokens that broadcast to [...]."""
    lead, asked = x.shape[:-1], tokens.to(x.device).expand(x.shape[:-1]).reshape(-1, 1)
    count = -(-len(asked) // _ROWS_AT_ONCE)
    with model.sharing():
        parts = [
            _decode_rows(model, model.normalize(vectors) if norm else vectors, token, k)
            for vectors, token in zip(x.reshape(len(asked), -1).chunk(count), asked.chunk(count), strict=True)
        ]
    top, *rest = (torch.cat(column) for column in zip(*parts, strict=True))
    return Decoded(top.view(*lead, -1), *(column.view(lead) for column in rest))


def decode_answers(model: Model, x: Tensor, prompts: Sequence[Prompt], *, k: int = 1, norm: bool = True) -> Decoded:
    """For [example, ..., d_model] vectors. Of several answers, the probabilities add up and the best rank counts.

    An example without an answer is asked about token 0.
    """
    choices = [list(dict.fromkeys(answer[0] for answer in prompt.right_answers)) or [0] for prompt in prompts]
    width, shape = max(map(len, choices)), (len(prompts), *[1] * (x.ndim - 2), -1)
    tokens = torch.tensor([own + [-1] * (width - len(own)) for own in choices], device=x.device).view(shape)
    if width == 1:
        return decode(model, x, tokens[..., 0], k=k, norm=norm)
    logits = model.unembed(x, tokens.clamp(0), norm=norm).masked_fill(tokens < 0, -torch.inf)
    best, which = logits.max(-1, keepdim=True)
    found = decode(model, x, tokens.take_along_dim(which, -1)[..., 0], k=k, norm=norm)
    return found._replace(logprob=found.logprob + (logits - best).logsumexp(-1))


def _decode_rows(model: Model, x: Tensor, token: Tensor, k: int) -> Decoded:
    """One slice of the vocabulary at a time, small enough to stay in the processor's cache."""
    size = model.adapter.head.out_features
    step = max(k, model.rows_at_once * size // 8 // len(x))
    threshold = model.unembed(x, token, norm=False)
    own, ahead, totals, bests, tops = threshold, torch.zeros_like(threshold), [], [], []
    for start in range(0, size, step):
        logits = model.unembed(x, slice(start, start + step), norm=False)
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
