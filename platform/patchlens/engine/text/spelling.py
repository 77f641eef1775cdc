"""Asks the model about joins that were guessed, so that no answer is scored in a spelling that it finds absurd."""

from collections.abc import Callable, Sequence
from math import exp, log

from patchlens.engine.text.encoder import Encoder, Spellings
from patchlens.engine.text.prompts import Prompt, Tokens, common_prefix
from patchlens.errors import PatchlensError

# (texts, the index at which each starts to count) -> the log-probability of each from there on.
Likelihood = Callable[[Sequence[Tokens], Sequence[int]], list[float]]
_FAR_LIKELIER = log(10)


def check_joins(encoder: Encoder, prompts: Sequence[Prompt], likelihood: Likelihood) -> None:
    """Refuse a prompt whose answer is far likelier with the space that was left out, or without the one put in."""
    doubts = [
        (prompt, spellings)
        for prompt in prompts
        for spellings in encoder.spellings(prompt.example)
        if _can_compare(spellings, encoder.adapter.context)
    ]
    texts = [text for _, spellings in doubts for text in (spellings.guessed, spellings.other)]
    forks = [common_prefix(spellings.guessed, spellings.other) for _, spellings in doubts for _ in range(2)]
    found = likelihood(texts, forks) if doubts else []
    for (prompt, spellings), guessed, other in zip(doubts, found[::2], found[1::2], strict=True):
        if other - guessed > _FAR_LIKELIER and _beats_chance(spellings.other, likelihood, encoder):
            how = "without" if spellings.guessed_separator else "with"
            raise PatchlensError(
                f"Example {prompt.id!r}: nothing says whether a space comes before the answer {spellings.answer!r}, "
                f"and the model finds it {exp(min(other - guessed, 50)):,.0f} times as likely {how} one. Say which you "
                "mean with the example's `separator`. For a whole file, that is -T separator= or -T 'separator= '."
            )
    for prompt in prompts:
        prompt._join_is_guessed = False


def _can_compare(spellings: Spellings, context: int) -> bool:
    lengths = len(spellings.guessed), len(spellings.other)
    return 0 < common_prefix(spellings.guessed, spellings.other) < min(lengths) and max(lengths) <= context + 1


def _beats_chance(text: Tokens, likelihood: Likelihood, encoder: Encoder) -> bool:
    """An untrained model prefers whatever has fewer tokens, which says nothing about the spelling."""
    (total,) = likelihood([text], [1])
    return total / (len(text) - 1) > 1 - log(encoder.adapter.head.out_features)
