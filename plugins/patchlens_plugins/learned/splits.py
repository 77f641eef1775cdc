"""Splits into train and test that cannot leak."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from patchlens import Example, PatchlensError

# Something that two examples may have in common, and then may not be parted: what a message calls it, and its value.
Tie = tuple[str, Hashable]
_OWN_TIES = ("prompt", "problem", "entity")
# What more than this share of a subset's examples have in common is their template, such as a final "is".
COMMON_SHARE = 1 / 8
# A likeness that decides the label of this share of the examples is no accident.
_FIRM_SHARE = 0.9
_GLUED_SHARE = 1 / 4


@dataclass(frozen=True)
class Likeness:
    """A way in which examples may be alike, and which a probe could learn by heart."""

    name: str  # What a message calls it.
    keys: list[Hashable]  # By example. Those with the same key are alike. None is like no other.
    decided: int  # How many examples are like others, all of which have their label.

    @property
    def is_firm(self) -> bool:
        return self.decided >= _FIRM_SHARE * len(self.keys)


@dataclass(frozen=True)
class Split:
    """By example id: its side, train or test, and the number of its group of related examples."""

    sides: dict[str, str]
    groups: dict[str, int]


def split_examples(
    examples: Sequence[Example],
    test_share: float,
    seed: int,
    ties: Sequence[Iterable[Tie]] = (),
    likenesses: Iterable[Likeness] = (),
    advice: str = "",
) -> Split:
    """Examples joined by a prompt, a problem, an entity or one of their further `ties` are on the same side.

    So are those joined by a likeness, unless that would make groups too large to split. If the examples name their own
    sides, those are checked instead. `advice` ends the message if further ties or likenesses stop the run.
    """
    is_given = has_own_split(examples)

    def joined(groups: list[int], by_example: Iterable[Iterable[Tie]]) -> list[int]:
        """Each example's group after these ties. A group's number is that of one of its examples, its leader."""
        leader, first = list(groups), dict[Tie, int]()

        def find(i: int) -> int:
            while leader[i] != i:
                leader[i] = leader[leader[i]]
                i = leader[i]
            return i

        for i, own in enumerate(by_example):
            for tie in own:
                other = first.setdefault(tie, i)
                if is_given and examples[other].split != examples[i].split:
                    leak = f"The task's split leaks: {examples[other].id!r} and {examples[i].id!r} have the same"
                    raise PatchlensError(f"{leak} {tie[0]}." + ("" if tie[0] in _OWN_TIES else f" {advice}"))
                leader[find(i)] = find(other)
        return [find(i) for i in range(len(leader))]

    groups = joined(joined(list(range(len(examples))), map(_own_ties, examples)), ties)
    for likeness in sorted(likenesses, key=lambda likeness: -likeness.decided):
        if is_given and not likeness.is_firm:
            continue
        wider = joined(groups, ([] if key is None else [(likeness.name, key)] for key in likeness.keys))
        if is_given or not _is_glued(examples, groups, wider):
            groups = wider
        elif likeness.is_firm:
            raise PatchlensError(
                f"Examples with the same {likeness.name} have the same label, so a probe could learn it by heart. But "
                "they are related in other ways too, and no split keeps all related examples together. Probe one "
                f"label per run, or give the task a split of its own. {advice}"
            )
    by_id = {example.id: group for example, group in zip(examples, groups, strict=True)}
    if is_given:
        return Split({example.id: str(example.split) for example in examples}, by_id)
    return Split(_draw_sides(examples, by_id, test_share, seed), by_id)


def _is_glued(examples: Sequence[Example], before: list[int], after: list[int]) -> bool:
    """Whether a new group has so much of a subset that it leaves little to split."""
    subsets = [example.subset for example in examples]
    sizes = Counter(subsets)
    old, new = Counter(zip(before, subsets, strict=True)), Counter(zip(after, subsets, strict=True))
    return any(
        new[after[i], subset] > max(_GLUED_SHARE * sizes[subset], old[before[i], subset])
        for i, subset in enumerate(subsets)
    )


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
