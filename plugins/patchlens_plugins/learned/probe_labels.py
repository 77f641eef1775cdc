"""A tag's values as a probe's targets. A slip in one cell must not turn numbers into classes, or one class into two."""

import re
import unicodedata
from collections.abc import Sequence
from math import isfinite
from typing import NamedTuple

import torch
from torch import Tensor

from patchlens import Example, PatchlensError

_TRUTH_WORDS = ("true", "false", "yes", "no")
_MISSING = ("n/a", "#n/a", "na", "<na>", "nan", "null")
# Such as 1,5 or 1 000 or 12% or $3, with a typographer's minus too.
_WRITTEN_NUMBER = re.compile(r"[-+\u2212]?[$€£]?\d[\d,.'\s]*[%$€£]?")
_AS_CLASSES = "If it names a class, use -P target=classification."


class Labels(NamedTuple):
    values: Tensor  # One number, or class number, per example.
    classes: int  # 0 for regression.

    def of(self, examples: Sequence[int]) -> "Labels":
        return Labels(self.values[list(examples)], self.classes)


def read_labels(examples: Sequence[Example], tag: str, target: str) -> Labels:
    """`target` is auto, classification or regression."""
    first: dict[str, Example] = {}  # Each distinct value, with the first example that has it.
    texts = []
    for example in examples:
        if example.tags.get(tag) is None:
            known = ", ".join(example.tags) or "none"
            raise PatchlensError(f"Example {example.id!r} has no tag {tag!r}. It has: {known}.")
        texts.append(_spelling(example.tags[tag], target))
        first.setdefault(texts[-1], example)

    def refuse(text: str, why: str) -> PatchlensError:
        return PatchlensError(f"The tag {tag!r} of example {first[text].id!r} is {text!r}, {why}")

    if len(first) == 1:
        raise PatchlensError(f"The tag {tag!r} is {texts[0]!r} in every example, so there is nothing to predict.")
    words = [text for text in first if _number(text) is None]
    if target == "regression" and words:
        raise refuse(words[0], "and regression needs a number, such as 1.5. Correct it, or leave that row out.")
    if target == "auto":
        for word in words:
            if word.casefold() in _MISSING:
                raise refuse(
                    word, f"which looks like a missing value. Fill it in, or leave that row out. {_AS_CLASSES}"
                )
            if _WRITTEN_NUMBER.fullmatch(word):
                raise refuse(word, f"which is no plain number. Write numbers like 1500 or 1.5. {_AS_CLASSES}")
        if 0 < len(words) < len(first):
            raise refuse(words[0], f"while others are numbers. Correct it, or leave that row out. {_AS_CLASSES}")
    if target == "regression" or (target == "auto" and not words and len(first) > 2):
        return Labels(torch.tensor([float(text) for text in texts], dtype=torch.float64), 0)

    spellings: dict[str, str] = {}
    for word in words:
        if (other := spellings.setdefault(word.casefold(), word)) != word:
            raise refuse(word, f"and another is {other!r}. Spell one class one way, or give two classes unlike names.")
    numbers = {text: number for number, text in enumerate(sorted(first, key=str.casefold))}
    return Labels(torch.tensor([numbers[text] for text in texts]), len(numbers))


def _spelling(value: object, target: str) -> str:
    """One spelling for 1 and 1.0, for True and true, and for Yes and yes."""
    text = unicodedata.normalize("NFC", str(value).strip())
    if target == "regression" and text.casefold() in ("true", "false"):
        return "1" if text.casefold() == "true" else "0"
    if text.casefold() in _TRUTH_WORDS:
        return text.casefold()
    number = _number(text)
    return text if number is None else repr(number + 0.0).removesuffix(".0")  # The sum turns -0.0 into 0.0.


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if isfinite(number) else None
