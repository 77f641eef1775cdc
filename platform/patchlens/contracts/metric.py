"""Metrics, and the model's output as they see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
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
    right_tokens: Sequence[Sequence[int]]  # For each example, the tokens that count as right here.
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
    def answers(self) -> Tensor:
        """[example, choice]: the token of each right answer. Examples that have fewer are padded with -1."""
        return self._padded(self.right_tokens, "answer")

    @property
    def wrong_answers(self) -> Tensor:
        return self._padded([prompt.wrong_tokens for prompt in self.prompts], "wrong_answer")

    @property
    def answer(self) -> Tensor:
        """[example]: the answer's token. An example with a list of answers is refused."""
        return self._only(self.answers, "answer")

    @property
    def wrong_answer(self) -> Tensor:
        return self._only(self.wrong_answers, "wrong_answer")

    def logit(self, tokens: Tensor) -> Tensor:
        """[example, variant]: the logit of one token per example, without computing the others.

        Of [example, choice] tokens it is the log-sum-exp: the logit that their summed probability would have.
        """
        choices = tokens.view(len(tokens), 1, -1)
        return _any_of(self.model.unembed(self.residual, choices.clamp(0)), choices)

    def logprob(self, tokens: Tensor) -> Tensor:
        """[example, variant]: the log-probability of one token per example, or of any of [example, choice]."""
        choices = tokens.view(len(tokens), 1, -1)
        return _any_of(self.logprobs.take_along_dim(choices.clamp(0), -1), choices)

    def _padded(self, tokens: Sequence[Sequence[int]], what: str) -> Tensor:
        for prompt, choices in zip(self.prompts, tokens, strict=True):
            if not choices:
                raise missing(prompt, what)
        width = max(map(len, tokens))
        return torch.tensor([[*own, *[-1] * (width - len(own))] for own in tokens], device=self.residual.device)

    def _only(self, choices: Tensor, what: str) -> Tensor:
        for prompt, tokens in zip(self.prompts, choices.tolist(), strict=True) if choices.shape[1] > 1 else ():
            prompt.only_token(tuple(token for token in tokens if token >= 0), what)
        return choices[:, 0]


def _any_of(logs: Tensor, choices: Tensor) -> Tensor:
    return logs[..., 0] if choices.shape[-1] == 1 else logs.masked_fill(choices < 0, -torch.inf).logsumexp(-1)


def missing(prompt: Prompt, what: str) -> PatchlensError:
    return PatchlensError(
        f"Example {prompt.id!r} has no {what}, which the metric needs. Add it, or choose another metric: "
        "`logprob` needs only an answer, and `kl` neither."
    )


@dataclass(frozen=True)
class Metric:
    """A number per example and variant: `compute` returns [example, variant], and its docstring is the help.

    With `whole_answer`, it is computed for each token of the answer, given those before it, and summed. The sums of
    several right answers are joined as log-probabilities are.
    """

    name: str
    compute: Callable[[Output], Tensor]
    whole_answer: bool = False
    _: KW_ONLY
    all_or_nothing: bool = False  # For a whole answer: `compute` gives 1 or 0, and every token of some answer needs 1.
    less_wrong_answer: bool = False  # For a whole answer: the same for the whole wrong answer is subtracted.

    def __post_init__(self) -> None:
        if (self.all_or_nothing or self.less_wrong_answer) and not self.whole_answer:
            raise PatchlensError(f"The metric {self.name}'s all_or_nothing or less_wrong_answer needs whole_answer.")
        sources.remember(self.compute.__module__)

    def spans_several_tokens(self, prompt: Prompt) -> bool:
        """Whether this metric looks past the first token of the prompt's answer."""
        if not self.whole_answer or (self.all_or_nothing and prompt.example.first_token_only):
            return False
        return any(len(answer) > 1 for answer in prompt.right_answers)
