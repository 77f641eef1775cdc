"""Metrics, and the model's output as they see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from patchlens.contracts import sources
from patchlens.errors import PatchlensError

if TYPE_CHECKING:
    from patchlens import Model, Prompt


@dataclass
class Output:
    """The model's output for some examples and variants, in float32. Each part is computed when first used."""

    model: Model
    prompts: Sequence[Prompt]
    residual: Tensor  # [example, variant, d_model], before the final norm.
    answers: Sequence[int | None]
    clean_residual: Callable[[], Tensor]

    @cached_property
    def logits(self) -> Tensor:
        """[example, variant, vocabulary]."""
        return self.model.unembed(self.residual)

    @cached_property
    def logprobs(self) -> Tensor:
        return self.logits.log_softmax(-1)

    @cached_property
    def clean_logprobs(self) -> Tensor:
        """[example, 1, vocabulary]: the clean prompt's distribution, with no edits."""
        return self.model.unembed(self.clean_residual()).log_softmax(-1)

    @property
    def answer(self) -> Tensor:
        """[example]: the answer's token."""
        return self._tokens(self.answers, "answer")

    @property
    def wrong_answer(self) -> Tensor:
        return self._tokens([prompt.wrong_answer for prompt in self.prompts], "wrong_answer")

    def logit(self, tokens: Tensor) -> Tensor:
        """[example, variant]: the logit of one token per example, without computing the others."""
        return self.model.unembed(self.residual, tokens[:, None, None])[..., 0]

    def logprob(self, tokens: Tensor) -> Tensor:
        """[example, variant]: the log-probability of one token per example."""
        return self.logprobs.take_along_dim(tokens[:, None, None], -1)[..., 0]

    def _tokens(self, tokens: Sequence[int | None], what: str) -> Tensor:
        for prompt, token in zip(self.prompts, tokens, strict=True):
            if token is None:
                raise PatchlensError(
                    f"Example {prompt.id!r} has no {what}, which the metric needs. Add it, or choose another metric: "
                    "`logprob` needs only an answer, and `kl` neither."
                )
        return torch.tensor(tokens, device=self.residual.device)


@dataclass(frozen=True)
class Metric:
    """A number per example and variant: `compute` returns [example, variant], and its docstring is the help.

    With `whole_answer`, it is computed for each token of the answer, given those before it, and summed.
    """

    name: str
    compute: Callable[[Output], Tensor]
    whole_answer: bool = False

    def __post_init__(self) -> None:
        sources.remember(self.compute.__module__)
