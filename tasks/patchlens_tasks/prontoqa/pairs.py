"""The task `prontoqa-pairs`, for probing whether two words' residuals show how they are related."""

import random
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Self

from pydantic import model_validator

from patchlens import Example, Listed, option
from patchlens_tasks.prontoqa.generator import MAX_SHOTS, Generator
from patchlens_tasks.prontoqa.problem import lay_out, locate

_MAX_PAIRS = 1_000_000
_MAX_SHOTS_IN_ALL = 5_000_000
_ONSETS = [
    "b",
    "bl",
    "br",
    "d",
    "dr",
    "f",
    "fl",
    "g",
    "gl",
    "gr",
    "j",
    "k",
    "kl",
    "l",
    "m",
    "n",
    "p",
    "pl",
    "r",
    "s",
    "sh",
    "sk",
    "sn",
    "t",
    "tr",
    "v",
    "w",
    "y",
    "z",
]
_NOUNS = [
    "".join(parts) for parts in product(_ONSETS, "aeiou", ("mp", "rp", "lp", "nk", "nd", "rg"), ("us", "in", "or"))
]


class ProntoqaPairs(Generator):
    """Pairs of invented nouns in a question, tagged with their `relation`: related, negated or unrelated.

    The spans `first` and `second` are a rule's subject and its predicate. For an unrelated pair, `second` is the
    predicate of a later rule in another ontology. Classes are balanced, and train and test share no noun.
    """

    chunk_size = 512

    n: int = option(900, "Pairs for each number of shots, rounded up to a multiple of 9.", ge=18, le=_MAX_PAIRS)
    shots: Listed[int] = option((0, 1, 2, 3, 4), "The numbers of shots. Each is a subset.")
    test_share: float = option(0.25, "The share of pairs, and of nouns, that are for testing.", ge=0.05, le=0.95)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        counts = set(self.shots)
        if not counts or not 0 <= min(counts) <= max(counts) <= MAX_SHOTS:
            raise ValueError(f"shots must be one or more numbers from 0 to {MAX_SHOTS}")
        if (pairs := self.n * len(counts)) > _MAX_PAIRS:
            raise ValueError(f"n and shots make {pairs:,} pairs, and the limit is {_MAX_PAIRS:,}")
        if (shots := self.n * sum(counts)) > _MAX_SHOTS_IN_ALL:
            raise ValueError(f"n times the sum of shots is {shots:,}, and the limit is {_MAX_SHOTS_IN_ALL:,}")
        return self

    def unused_options(self) -> Mapping[str, str]:
        unused = {"distractors": "the task prontoqa: here, only the shots have any (shot_distractors)"}
        if not any(self.shots):
            of_shots = ("ontology", "hops", "shot_distractors", "negation", "order")
            unused |= dict.fromkeys(of_shots, "shots above 0")
        return unused

    def examples(self) -> Iterator[Example]:
        nouns, count = random.Random(self.seed).sample(_NOUNS, len(_NOUNS)), -(-self.n // 9)
        cut, tested = int(self.test_share * len(nouns)), min(count - 1, max(1, round(self.test_share * count)))
        for shots in dict.fromkeys(self.shots):
            opening = lay_out(self.make_shots(shots))[0] + "### Input:\n"
            for number in range(count):
                split, vocabulary = ("test", nouns[:cut]) if number < tested else ("train", nouns[cut:])
                yield from self._pairs(
                    random.Random(f"{self.seed} {number}"), vocabulary, opening, f"{shots}/{number}", split
                )

    def _pairs(
        self, rng: random.Random, vocabulary: list[str], opening: str, name: str, split: str
    ) -> Iterator[Example]:
        """Two ontologies of three rules each, of which three in all are negated."""
        trees = [(nouns := rng.sample(vocabulary, 8))[:4], nouns[4:]]
        links = [(side, tree[rng.randrange(i)], tree[i]) for side, tree in enumerate(trees) for i in range(1, 4)]
        rng.shuffle(links)
        negated = rng.sample(range(6), 3)
        facts = [self.rule(rng, a, b, True, i in negated) for i, (_, a, b) in enumerate(links)]
        places, prompt = locate(facts, len(opening)), opening + " ".join(facts)
        apart = rng.sample([(i, j) for j in range(6) for i in range(j) if links[i][0] != links[j][0]], 3)
        for i, j in [*((i, i) for i in range(6)), *apart]:
            relation = "unrelated" if i != j else "negated" if i in negated else "related"
            spans = {"first": places[i]["subject"], "second": places[j]["predicate"]}
            shots, _, _ = name.partition("/")
            tags = {"relation": relation, "shots": int(shots)}
            yield Example(
                f"{name}/{i}{j}",
                prompt,
                spans=spans,
                subset=shots,
                problem=name,
                entities=nouns,
                split=split,
                tags=tags,
            )
