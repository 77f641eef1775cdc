"""The answers' tokens, and what vectors say about them."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from patchlens import Decoded, Model, PatchlensError, Prompt


def answers_of(prompts: Sequence[Prompt], kind: Literal["answer", "wrong_answer"] = "answer") -> Tensor:
    """[example]: the tokens of a method that cannot do without them."""
    if missing := [prompt.id for prompt in prompts if getattr(prompt, kind) is None]:
        raise PatchlensError(f"Example {missing[0]!r} has no {kind}, which this method needs.")
    return torch.tensor([getattr(prompt, kind) for prompt in prompts])


def decode_answers(model: Model, x: Tensor, prompts: Sequence[Prompt], *, k: int = 1, norm: bool = True) -> Decoded:
    """For [example, ..., d_model] vectors. Of several answers, the probabilities add up and the best rank counts.

    An example without an answer is asked about token 0.
    """
    choices = [list(prompt.right_tokens) or [0] for prompt in prompts]
    width, shape = max(map(len, choices)), (len(prompts), *[1] * (x.ndim - 2), -1)
    tokens = torch.tensor([own + [-1] * (width - len(own)) for own in choices], device=x.device).view(shape)
    if width == 1:
        return model.lens(x, tokens[..., 0], k=k, norm=norm)
    logits = model.unembed(x, tokens.clamp(0), norm=norm).masked_fill(tokens < 0, -torch.inf)
    best, which = logits.max(-1, keepdim=True)
    found = model.lens(x, tokens.take_along_dim(which, -1)[..., 0], k=k, norm=norm)
    return found._replace(logprob=found.logprob + (logits - best).logsumexp(-1))
