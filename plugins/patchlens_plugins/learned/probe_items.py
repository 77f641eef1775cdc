"""Finds the examples that are one item in other wrapping, such as a noun in six templates.

A probe can learn an item's label by heart only if the item keeps its label. So an item shows as a run of tokens that
few examples have, all with one label. Each example is known by one such run alone: the one that most examples have.
Ties by all of them would join any natural text into one group.
"""

from collections.abc import Sequence
from itertools import chain, takewhile

import numpy as np
from numpy.typing import NDArray

from patchlens_plugins.learned.probe_labels import Labels
from patchlens_plugins.learned.splits import COMMON_SHARE

Numbers = NDArray[np.int64]
Flags = NDArray[np.bool_]
NO_KEY = -1
_LONGEST_RUN = 8
_SAME_NUMBER = 0.25  # Numbers agree if they are within this many standard deviations.


def item_keys(texts: Sequence[Sequence[int]], labels: Labels) -> Numbers:
    """For each text of token ids, the number of the run that it is known by, or NO_KEY."""
    # What all begin with, such as solved examples, is often most of the text, and no part of an item.
    opening = len(list(takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))))
    lengths = np.array([len(text) - opening for text in texts])
    tokens = np.fromiter(chain.from_iterable(text[opening:] for text in texts), np.int64)
    owners, ends = np.repeat(np.arange(len(texts)), lengths), lengths.cumsum()
    keys, best = np.full(len(texts), NO_KEY), np.ones(len(texts), np.int64)

    # Each run is at its `last` token, and grows by one token per round. Equal runs have the same number.
    last, runs, numbered = np.arange(len(tokens)), tokens, 0
    for _ in range(_LONGEST_RUN):
        if not len(last):
            break
        runs = np.unique(runs, return_inverse=True)[1]
        run, example = np.divmod(np.unique(runs * len(texts) + owners[last]), len(texts))
        sizes, agrees = np.bincount(run), labels_agree(run, example, labels)
        is_item = agrees[run] & ~is_common(run, example, labels)[run]
        # One number orders the runs by size, and those of one size in a way that is the same for all examples.
        ranks = np.zeros(len(texts), np.int64)
        np.maximum.at(ranks, example[is_item], (sizes[run] * len(sizes) + run)[is_item])
        size, choice = np.divmod(ranks, len(sizes))
        keys, best = np.where(size > best, numbered + choice, keys), np.maximum(size, best)
        numbered += len(sizes)

        # A run whose labels agree need not grow: no more examples would have the longer one.
        grows = ~agrees[runs] & (last + 1 < ends[owners[last]])
        last = last[grows] + 1
        runs = runs[grows] * (tokens.max() + 1) + tokens[last]
    return keys


def labels_agree(key: Numbers, example: Numbers, labels: Labels) -> Flags:
    """For each key, whether the examples that have it have one label. `key` and `example` list who has which."""
    values = labels.values.numpy().astype(float)
    low, high = np.full(key.max() + 1, np.inf), np.full(key.max() + 1, -np.inf)
    np.minimum.at(low, key, values[example])
    np.maximum.at(high, key, values[example])
    agree: Flags = high - low <= (0 if labels.classes else _SAME_NUMBER * values.std())
    return agree


def is_common(key: Numbers, example: Numbers, labels: Labels) -> Flags:
    """For each key, whether it is wrapping, or else what a class consists of. To hold that out would hide the class."""
    common = np.bincount(key) > COMMON_SHARE * len(labels.values)
    if labels.classes:
        classes = labels.values.numpy()
        pairs, counts = np.unique(key * labels.classes + classes[example], return_counts=True)
        keys, of_class = np.divmod(pairs, labels.classes)
        common[keys[counts > np.bincount(classes)[of_class] / 2]] = True
    return common


def without_common(keys: Numbers, labels: Labels) -> Numbers:
    """One key per example, with NO_KEY in place of the common ones."""
    return np.where(is_common(keys, np.arange(len(keys)), labels)[keys], NO_KEY, keys)


def count_decided(keys: Numbers, labels: Labels) -> int:
    """How many examples share their key with others, all of one label."""
    (example,) = np.nonzero(keys != NO_KEY)
    if not len(example):
        return 0
    sizes = np.bincount(keys[example])
    return int(sizes[labels_agree(keys[example], example, labels) & (sizes > 1)].sum())
