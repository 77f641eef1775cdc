"""Modular arithmetic as tokens: a b =."""

import random
from collections.abc import Iterator
from itertools import product
from typing import Literal

from patchlens import Example, option
from patchlens_tasks.tables import TableTask


class Modular(TableTask):
    """a - b or a + b, modulo p. The spans are `a`, `b` and `equals`, and the corrupt input changes a."""

    p: int = option(113, "The modulus.", ge=2, le=1000)
    operation: Literal["subtraction", "addition"] = option("subtraction", "What is computed.")

    def dimensions(self) -> tuple[int, int, int]:
        return self.p + 1, self.p, 3

    def examples(self) -> Iterator[Example]:
        p, sign = self.p, 1 if self.operation == "addition" else -1
        pairs, rng = list(product(range(p), repeat=2)), random.Random(self.seed)
        shifts = [rng.randrange(1, p) for _ in pairs]
        spans = {"a": (0, 1), "b": (1, 2), "equals": (2, 3)}
        for i, split in self._chosen(pairs):
            (a, b), other = pairs[i], (pairs[i][0] + shifts[i]) % p
            answer, wrong = (a + sign * b) % p, (other + sign * b) % p
            tags = {"a": a, "b": b, "split": split}
            yield Example(str(i), (a, b, p), answer, wrong, (other, b, p), spans, split=split, tags=tags)
