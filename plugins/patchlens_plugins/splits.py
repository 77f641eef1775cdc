"""Splits into train and test that cannot leak."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence

from patchlens import Example, PatchlensError


def split_examples(examples: Sequence[Example], test_share: float, seed: int) -> dict[str, str]:
    """Each example's side. Examples joined by a prompt, a problem or an entity are on the same one."""
    leader = list(range(len(examples)))

    def find(i: int) -> int:
        while leader[i] != i:
            leader[i] = i = leader[leader[i]]
        return i

    first: dict[Hashable, int] = {}
    is_given = all(example.split for example in examples)
    for i, example in enumerate(examples):
        prompt = example.prompt.strip() if isinstance(example.prompt, str) else tuple(example.prompt)
        ties = [("prompt", prompt), *(("entity", name) for name in example.entities)]
        for tie in ties + [("problem", example.problem)] * (example.problem is not None):
            other = first.setdefault(tie, i)
            if is_given and examples[other].split != example.split:
                raise PatchlensError(
                    f"The task's split leaks: {examples[other].id!r} and {example.id!r} have the same {tie[0]}."
                )
            leader[find(i)] = find(other)
    if is_given:
        return {example.id: str(example.split) for example in examples}
    if any(example.split for example in examples):
        raise PatchlensError("Some examples have a split, train or test, and others have none. Give all or none.")
    groups = defaultdict(list)
    for i, example in enumerate(examples):
        groups[find(i)].append(example.id)
    sides, tested = dict[str, str](), 0
    for group in random.Random(seed).sample(list(groups.values()), len(groups)):
        is_test = tested < test_share * len(examples) and len(group) < len(examples) - tested
        sides |= dict.fromkeys(group, "test" if is_test else "train")
        tested += len(group) * is_test
    return sides
