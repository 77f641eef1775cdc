"""Keys and values of tokens already computed, as a trie, so that shared text runs once."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from patchlens.engine.plan.plan import Ints


class Pool:
    """One row per distinct (text so far, owner). Rows that no recent batch used are given up first."""

    def __init__(self, capacity: int) -> None:
        self._rows: dict[tuple[int, int, object], int] = {}
        self._keys: dict[int, tuple[int, int, object]] = {}
        self._free = list(range(capacity))[::-1]
        self._used = np.zeros(capacity, np.int64)
        self._clock = 0
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self.depth = np.zeros(capacity, np.int64)  # How many layers of each row are there.

    @property
    def capacity(self) -> int:
        return len(self.depth)

    @property
    def layers(self) -> list[int]:
        return list(self._layers)

    def begin(self) -> None:
        """Start a batch. Its rows are safe until the next one starts."""
        self._clock += 1

    def path(self, tokens: Sequence[int], private_from: int) -> Ints:
        """The row of each token. From `private_from` on, rows belong to this path alone."""
        path, row, owner = [], -1, object()
        for token in tokens[:private_from]:
            row = self._rows.get((row, token, None), -1)
            if row < 0:
                break
            path.append(row)
        self._used[path] = self._clock
        self._make_room(len(tokens) - len(path))
        for position in range(len(path), len(tokens)):
            key = path[-1] if path else -1, tokens[position], owner if position >= private_from else None
            path.append(self._free.pop())
            self._rows[key], self._keys[path[-1]] = path[-1], key
        self._used[path] = self._clock
        return np.array(path, np.int64)

    def release(self, rows: Sequence[int]) -> None:
        for row in rows:
            del self._rows[self._keys.pop(row)]
        self.depth[rows] = self._used[rows] = 0
        self._free.extend(rows)

    def _make_room(self, count: int) -> None:
        # A row is used whenever one that follows it is, so giving up whole batches leaves no row without its prefix.
        while len(self._free) < count and (old := self._used[(self._used > 0) & (self._used < self._clock)]).size:
            self.release(np.flatnonzero(self._used == old.min()).tolist())
        if len(self._free) < count:
            extra = max(count, self.capacity // 4)
            self._free[:0] = range(self.capacity + extra - 1, self.capacity - 1, -1)
            self._used, self.depth = np.pad(self._used, (0, extra)), np.pad(self.depth, (0, extra))

    def write(self, layer: int, rows: Tensor, k: Tensor, v: Tensor) -> None:
        """Keep [row, head, d_head] keys and values."""
        held = self._layers.get(layer)
        if held is None or held[0].shape[1] < self.capacity:
            keys, values = (x.new_empty(x.shape[1], self.capacity, x.shape[2]) for x in (k, v))
            for new, old in zip((keys, values), held or (), strict=False):
                new[:, : old.shape[1]] = old
            held = self._layers[layer] = keys, values
        for kept, x in zip(held, (k, v), strict=True):
            kept.index_copy_(1, rows.to(x.device), x.transpose(0, 1))

    def read(self, layer: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of the keys and values, as [head, row, d_head]."""
        keys, values = self._layers[layer]
        rows = rows.to(keys.device)
        return keys.index_select(1, rows), values.index_select(1, rows)
