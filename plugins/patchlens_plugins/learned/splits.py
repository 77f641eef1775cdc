"""Splits into train and test that cannot leak."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from patchlens import Example, PatchlensError

# Something that two examples may have in common, and then may not be parted: what a message calls it, and its value.
Tie = tuple[str, Hashable]
_OWN_TIES = ("prompt", "problem", "entity")


@dataclass(frozen=True)
class Split:
    """By example id: its side, train or test, and the number of its group of related examples."""

    sides: dict[str, str]
    groups: dict[str, int]


def split_examples(
    examples: Sequence[Example], test_share: float, seed: int, ties: Sequence[Iterable[Tie]] = (), advice: str = ""
) -> Split:
    """Examples joined by a prompt, a problem, an entity or one of their further `ties` are on the same side.

    If the examples name their own sides, those are checked instead. `advice` ends the message if further ties cross.
    """
    is_given = has_own_split(examples)
    leader = list(range(len(examples)))

    def find(i: int) -> int:
        while leader[i] != i:
            leader[i] = leader[leader[i]]
            i = leader[i]
        return i

    first: dict[Tie, int] = {}
    for i, example in enumerate(examples):
        for tie in [*_own_ties(example), *(ties[i] if ties else ())]:
            other = first.setdefault(tie, i)
            if is_given and examples[other].split != example.split:
                message = f"The task's split leaks: {examples[other].id!r} and {example.id!r} have the same {tie[0]}."
                raise PatchlensError(message if tie[0] in _OWN_TIES else f"{message} {advice}")
            leader[find(i)] = find(other)
    groups = {example.id: find(i) for i, example in enumerate(examples)}
    if is_given:
        return Split({example.id: str(example.split) for example in examples}, groups)
    return Split(_draw_sides(examples, groups, test_share, seed), groups)


def has_own_split(examples: Sequence[Example]) -> bool:
    for example in examples:
        if example.split and example.split not in ("train", "test"):
            raise PatchlensError(f"Example {example.id!r} has the split {example.split!r}. It must be train or test.")
    count = sum(bool(example.split) for example in examples)
    if 0 < count < len(examples):
        raise PatchlensError("Some examples have a split, train or test, and others have none. Give all or none.")
    return count > 0


def _own_ties(example: Example) -> list[Tie]:
    prompt = example.prompt.strip() if isinstance(example.prompt, str) else tuple(example.prompt)
    ties: list[Tie] = [("prompt", prompt), *(("entity", name) for name in example.entities)]
    return ties if example.problem is None else [*ties, ("problem", example.problem)]


def _draw_sides(examples: Sequence[Example], groups: dict[str, int], test_share: float, seed: int) -> dict[str, str]:
    """Take whole groups for testing, in random order, until each subset has its share. None loses all its examples."""
    members = defaultdict(list)
    for example in examples:
        members[groups[example.id]].append(example)
    sizes = Counter(example.subset for example in examples)
    tested = Counter[str | None]()
    sides: dict[str, str] = {}
    for group in random.Random(seed).sample(list(members.values()), len(members)):
        added = Counter(example.subset for example in group)
        is_wanted = any(tested[subset] < test_share * sizes[subset] for subset in added)
        leaves_some = all(tested[subset] + added[subset] < sizes[subset] for subset in added)
        is_test = is_wanted and leaves_some
        if is_test:
            tested += added
        sides |= {example.id: "test" if is_test else "train" for example in group}
    return sides
