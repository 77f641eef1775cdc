"""Repeated random tokens, on which induction heads show."""

import random
from collections.abc import Iterator
from typing import Self

from pydantic import model_validator

from patchlens import Example, Task, option

_MAX_TOKENS = 10_000_000


class Induction(Task):
    """Random token ids, and then all but the last of them again. The corrupt prompt has another first half.

    The spans are `first`, `second`, `source` (the answer in the first half) and `previous` (the token before the last).
    """

    n: int = option(64, "The number of prompts.", ge=1, le=1_000_000)
    length: int = option(25, "Tokens in the first half.", ge=3, le=10_000)
    lowest: int = option(1000, "The smallest token id.", ge=0)
    highest: int = option(20_000, "The largest token id.", ge=0, le=10_000_000)
    seed: int = option(0, "Seed of the prompts.")

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.n * self.length > _MAX_TOKENS:
            raise ValueError(f"n times length is {self.n * self.length:,}, and the limit is {_MAX_TOKENS:,}")
        if self.highest - self.lowest + 1 < 2 * self.length:
            raise ValueError(f"a length of {self.length} needs {2 * self.length} token ids between lowest and highest")
        return self

    def examples(self) -> Iterator[Example]:
        rng, size, ids = random.Random(self.seed), self.length, range(self.lowest, self.highest + 1)
        spans = {"first": (0, size), "second": (size, 2 * size - 1), "source": (size - 1, size)}
        spans["previous"] = 2 * size - 3, 2 * size - 2
        for number in range(self.n):
            tokens = rng.sample(ids, 2 * size)
            first, other = tokens[:size], tokens[size:]
            yield Example(str(number), first + first[:-1], first[-1], other[-1], other + first[:-1], spans)
