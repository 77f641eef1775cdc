"""Fills in what edits take from other prompts."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from patchlens.engine.edits import Activations
from patchlens.engine.plan.plan import Lookup, Plan, Source


def with_values(plan: Plan, run: Callable[[Plan], list[Tensor]]) -> Plan:
    """One pass per list of prompts, which reads every place that any patch wants of them."""
    patches = [*plan.base, *plan.patches]
    users: dict[object, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))  # By source, and by place.
    for i, patch in enumerate(patches):
        if isinstance(patch.value, Source):
            place = patch.site, tuple(map(tuple, patch.value.positions))
            users[patch.value.key, bool(patch.value.run.base)][place].append(i)
    for by_place in users.values():
        groups = list(by_place.values())
        reads = []
        for group in groups:
            first, layers = patches[group[0]], np.unique(np.concatenate([patches[i].layers for i in group]))
            reads.append(Lookup(first.site, layers.tolist(), first.value.positions))
        outputs = run(replace(patches[groups[0][0]].value.run, reads=reads))
        for group, read, output in zip(groups, reads, outputs, strict=True):
            value = Activations(output[:, 0], read.site, read.layers, read.positions)
            for i in group:
                patches[i] = replace(patches[i], value=value)
    return replace(plan, base=patches[: len(plan.base)], patches=patches[len(plan.base) :])
