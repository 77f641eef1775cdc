"""0-1 knapsack as tokens: W1..Wn P1..Pn C, answered by the best total price."""

import random
from collections.abc import Iterator, Sequence
from itertools import permutations, product
from typing import Literal, Self

from pydantic import model_validator

from patchlens import Example, option
from patchlens_tasks.tables import TableTask

_MAX_ITEMS = {"exhaustive": 5, "random": 20}
_MAX_VALUE = 100
_RANDOM_ROWS = 10_000


def best_price(weights: Sequence[int], prices: Sequence[int], capacity: int) -> int:
    best = {0: 0}  # The best price for each total weight.
    for weight, price in zip(weights, prices, strict=True):
        for total, value in list(best.items()):
            if total + weight <= capacity and best.get(total + weight, -1) < value + price:
                best[total + weight] = value + price
    return max(best.values())


class Knapsack(TableTask):
    """0-1 knapsack. The spans are W1.., P1.., `weights`, `prices` and `capacity`; the inputs are also tags.

    A problem is a set of items with a capacity, in whatever order the items come.
    """

    n: int = option(4, "The number of items.", ge=2)
    generator: Literal["exhaustive", "random"] = option(
        "exhaustive", "All permutations of 1..n with every capacity, or 10,000 draws of weights and prices up to 100."
    )
    split: Literal["row", "problem"] = option("row", "By row, a test row mostly has a reordered twin in training.")
    corrupt: Literal["capacity", "weight", "price"] = option("capacity", "What the corrupt input changes.")

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.n > _MAX_ITEMS[self.generator]:
            raise ValueError(
                f"n counts items, and its limit is {_MAX_ITEMS['exhaustive']} for the exhaustive set and "
                f"{_MAX_ITEMS['random']} with -T generator=random. To choose the number of examples, "
                f"use -T rows={self.n}"
            )
        return self

    def _limits(self) -> tuple[int, int]:
        """The largest weight or price, and the largest capacity or answer."""
        return (
            (self.n, self.n * (self.n + 1) // 2)
            if self.generator == "exhaustive"
            else (_MAX_VALUE, self.n * _MAX_VALUE)
        )

    def dimensions(self) -> tuple[int, int, int]:
        cap = self._limits()[1] + 1
        return cap + 1, cap, 3 * self.n + 1

    def _inputs(self) -> list[tuple[int, ...]]:
        if self.generator == "exhaustive":
            orders = list(permutations(range(1, self.n + 1)))
            return [(*w, *p, c) for w, p, c in product(orders, orders, range(self._limits()[1] + 1))]
        rng = random.Random(f"inputs {self.seed}")
        draws = [[rng.randint(1, _MAX_VALUE) for _ in range(2 * self.n)] for _ in range(_RANDOM_ROWS)]
        return list(dict.fromkeys((*values, rng.randint(0, sum(values[: self.n]))) for values in draws))

    def _solve(self, row: Sequence[int]) -> int:
        return best_price(row[: self.n], row[self.n : -1], row[-1])

    def _corrupted(self, row: tuple[int, ...], answer: int, number: int) -> tuple[tuple[int, ...], int]:
        """One input changed, so that the answer changes too if any such change does."""
        n, (value, total), rng = self.n, self._limits(), random.Random(self.seed * 2**32 + number)
        places = {"capacity": [2 * n], "weight": range(n), "price": range(n, 2 * n)}[self.corrupt]
        values = range(total + 1) if self.corrupt == "capacity" else range(1, value + 1)
        changes = [(place, new) for place in places for new in values if new != row[place]]
        same = row
        for place, new in rng.sample(changes, min(len(changes), 32)):
            other = (*row[:place], new, *row[place + 1 :])
            if (price := self._solve(other)) != answer and price <= total:
                return other, price
            same = other if price == answer else same
        return same, answer

    def examples(self) -> Iterator[Example]:
        n, inputs = self.n, self._inputs()
        names = [*(f"W{i + 1}" for i in range(n)), *(f"P{i + 1}" for i in range(n)), "capacity"]
        spans = {name: (i, i + 1) for i, name in enumerate(names)} | {"weights": (0, n), "prices": (n, 2 * n)}
        problems = [f"{sorted(zip(row[:n], row[n:-1], strict=True))} {row[-1]}" for row in inputs]
        for i, split in self._chosen(problems if self.split == "problem" else inputs):
            answer = self._solve(inputs[i])
            corrupt, wrong = self._corrupted(inputs[i], answer, i)
            tags = dict(zip(names, inputs[i], strict=True)) | {"best_price": answer, "split": split}
            problem = problems[i] if self.split == "problem" else None
            yield Example(str(i), inputs[i], answer, wrong, corrupt, spans, problem=problem, split=split, tags=tags)
