"""Attention for tokens laid out flat, whose earlier keys and values lie in the pool."""

from dataclasses import dataclass
from functools import cache, partial
from math import ceil, sqrt

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from patchlens.engine.passes.kernels import linear
from patchlens.engine.passes.precision import attention_dtype
from patchlens.engine.passes.tap import Tap
from patchlens.engine.plan.plan import Ints
from patchlens.engine.replay.pool import Pool

_TILE_QUERIES = {"cpu": 192, "accelerator": 2048}
_CACHED_SCORES = 2**19  # Scores that fit in a processor's cache.


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else torch.tanh(scores / softcap) * softcap


@dataclass(frozen=True)
class _Tile:
    queries: slice
    keys: Tensor  # Rows of the pool.
    distance: Tensor  # [query, key]: how far back the key lies, or -1 if it is not in the query's text.
    columns: Ints  # [owner, position]: the position's place among the keys.
    owners: Ints  # [query]: its row of `columns`.


def _tile_queries(paths: Ints, queries: int, device: torch.device) -> int:
    """A tile scores each query against the keys of all its queries. That waste is weighed against a tile's own cost."""
    if device.type != "cpu":
        return _TILE_QUERIES["accelerator"]
    keys_per_query = max(1.0, (len(np.unique(paths)) - paths.shape[1]) / queries)
    return min(_TILE_QUERIES["cpu"], ceil(sqrt((4000 + 20 * paths.shape[1]) / keys_per_query)))


class TrieAttention:
    """For tokens of the base run. Each attends to the rows on its own path, which its neighbours mostly share."""

    def __init__(
        self, pool: Pool, tap: Tap, paths: Ints, owners: Ints, positions: Ints, device: torch.device, keys: int
    ) -> None:
        self.pool, self.tap, self.keys = pool, tap, keys
        self.rows = torch.as_tensor(paths[owners, positions]).to(device)
        self.positions = torch.as_tensor(positions).to(device)
        self.tiles = []
        step = self.step = _tile_queries(paths, len(owners), device)
        for start in range(0, len(owners), step):
            part = slice(start, start + step)
            examples, local = np.unique(owners[part], return_inverse=True)
            reach = np.zeros(len(examples), np.int64)
            np.maximum.at(reach, local, positions[part])
            inside = np.arange(paths.shape[1]) <= reach[:, None]
            rows, places = np.unique(paths[examples][inside], return_inverse=True)
            which, where = np.nonzero(inside)
            at = np.full((len(examples), len(rows)), 2**30, np.int32)
            at[which, places] = where
            columns = np.full(inside.shape, len(rows))
            columns[inside] = places
            distance = torch.as_tensor(positions[part, None].astype(np.int32) - at[local]).to(device)
            self.tiles.append(_Tile(part, torch.as_tensor(rows).to(device), distance, columns, local))
        self._masks: dict[tuple[int, int | None, torch.dtype], Tensor] = {}

    def _mask(self, number: int, window: int | None, like: Tensor) -> Tensor:
        key = number, window, like.dtype
        if key not in self._masks:
            distance = self.tiles[number].distance
            hidden = (distance < 0) | (distance >= (window or 2**30))
            self._masks[key] = torch.zeros_like(hidden, dtype=like.dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[key].to(like.device)

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        self.pool.write(layer, self.rows, k, v)
        patterns = partial(self._patterns, layer, q, scale, window, softcap)
        edited = None
        if self.tap.changes("pattern", layer):
            edited = self.tap("pattern", layer, patterns(torch.arange(len(q))))
        else:
            self.tap.peek("pattern", layer, len(q), patterns)
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
        if q.is_cpu or edited is not None or softcap is not None:  # A GPU's fused kernel is wide inside.
            q = q.to(attention_dtype(q))
        for number, tile in enumerate(self.tiles):
            keys, values = (x.to(q.dtype) for x in self.pool.read(layer, tile.keys))
            queries, mask = q[tile.queries].transpose(0, 1), self._mask(number, window, q)
            if edited is not None:
                z = _mix(self._by_key(tile, edited[tile.queries]), values)
            elif softcap is None:
                z = _fused(queries, keys, values, mask, scale)
            else:
                z = _mix(_pattern(queries, keys, mask, scale, softcap), values)
            out[tile.queries] = z.transpose(0, 1)
        return out

    def _patterns(
        self, layer: int, q: Tensor, scale: float, window: int | None, softcap: float | None, rows: Tensor
    ) -> Tensor:
        """Some tokens' patterns, as [row, head, key position]."""
        q = q.to(attention_dtype(q))
        shown, wanted = q.new_zeros(len(rows), q.shape[1], self.keys), rows.numpy(force=True)
        for number in np.unique(wanted // self.step).tolist():
            tile, (which,) = self.tiles[number], np.nonzero(wanted // self.step == number)
            local, (keys, _) = wanted[which] % self.step, self.pool.read(layer, tile.keys)
            queries, mask = q[wanted[which]].transpose(0, 1), self._mask(number, window, q)[local]
            pattern = pad(_pattern(queries, keys.to(q.dtype), mask, scale, softcap), (0, 1))
            columns = torch.as_tensor(tile.columns[tile.owners[local]]).to(q.device).expand(q.shape[1], -1, -1)
            shown[which, :, : columns.shape[-1]] = pattern.gather(-1, columns).transpose(0, 1)
        return shown

    def _by_key(self, tile: _Tile, shown: Tensor) -> Tensor:
        """A tile's patterns as the tap saw them, back to [head, query, key], with no attention to later tokens."""
        columns = torch.as_tensor(tile.columns[tile.owners]).to(shown.device).expand(shown.shape[1], -1, -1)
        positions = self.positions[tile.queries, None].to(shown.device)
        ahead = torch.arange(columns.shape[-1], device=shown.device) > positions
        edited = shown[..., : columns.shape[-1]].transpose(0, 1).masked_fill(ahead, 0)
        return edited.new_zeros(*edited.shape[:2], len(tile.keys) + 1).scatter_(-1, columns, edited)[..., :-1]


def _fused(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """All are [head, token, d_head]. With a mask, CUDA fuses attention only if there is one query head per key head."""
    if queries.is_cpu:
        return scaled_dot_product_attention(
            queries[None], keys[None], values[None], mask, scale=scale, enable_gqa=True
        )[0]
    folded, mask = queries.reshape(len(keys), -1, queries.shape[-1]), mask.repeat(len(queries) // len(keys), 1)
    z = scaled_dot_product_attention(folded[None], keys[None], values[None], mask, scale=scale)
    return z.reshape(*queries.shape[:2], -1)


def _pattern(queries: Tensor, keys: Tensor, mask: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = (queries * scale).reshape(len(keys), -1, queries.shape[-1]) @ keys.mT
    return capped(scores.view(*queries.shape[:2], -1), softcap).add_(mask).softmax(-1)


def _mix(pattern: Tensor, values: Tensor) -> Tensor:
    return (pattern.reshape(len(values), -1, pattern.shape[-1]) @ values).view(*pattern.shape[:2], -1)


class VariantAttention:
    """For [variant, example, suffix] tokens. All variants of an example attend to one copy of its prefix.

    Prefixes are padded at the front, so that a variant's own tokens are always the last columns of its scores.
    """

    def __init__(
        self, pool: Pool, tap: Tap, paths: Ints, ends: Ints, suffix: int, device: torch.device, keys: int
    ) -> None:
        self.pool, self.tap, self.suffix, self.keys = pool, tap, suffix, keys
        longest = int(ends.max())
        self.width = longest if longest < 128 else -(-longest // 32) * 32  # oneDNN builds a kernel per shape.
        at = np.arange(self.width) - (self.width - ends)[:, None]
        self.padding = self.width - int(ends.min())
        self.rows = torch.as_tensor(np.take_along_axis(paths, at.clip(0), 1).ravel()).to(device)
        self.at = torch.as_tensor(at).to(device)  # [example, column]: the key's position, negative for padding.

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        at, suffix, groups, size = self.at.to(q.device), self.suffix, k.shape[1], q.shape[-1]
        examples, per_group = len(at), q.shape[1] // groups
        variants, slabs = len(q) // (examples * suffix), groups * examples

        def by_slab(x: Tensor) -> Tensor:
            """[key head * example, variant, token * query head, d_head]."""
            x = x.view(variants, examples, suffix, groups, -1, size).permute(3, 1, 0, 2, 4, 5)
            return x.reshape(slabs, variants, -1, size)

        dtype, wide = q.dtype, attention_dtype(q)
        q, k, v = by_slab(q.to(wide) * scale), by_slab(k.to(wide)), by_slab(v.to(wide))
        keys, values = (x.to(wide).view(slabs, self.width, size) for x in self.pool.read(layer, self.rows))
        values[:, -suffix:] = 0
        own = capped((q * k).sum(-1, keepdim=True) if suffix == 1 else q @ k.mT, softcap)
        own = own.add_(_causal(suffix, per_group, q.dtype, q.device)).flatten(1, 2)
        queries = q.flatten(1, 2)

        windowed = window is not None and window < self.width
        hidden = (at < 0)[:, None, : self.padding]
        if window is not None and windowed:
            too_far = (at < 0)[:, None] | (at[:, -suffix:, None] - at[:, None] >= window)
            hidden = too_far.repeat_interleave(per_group, 1).repeat(1, variants, 1)
        hidden = hidden.repeat(groups, 1, 1)

        def pattern_of(scores: Tensor, own: Tensor, hidden: Tensor) -> Tensor:
            scores = capped(scores, softcap)
            scores[..., -suffix:] = own
            scores[..., : hidden.shape[-1]].masked_fill_(hidden, -torch.inf)
            return scores.softmax(-1)

        tapped = self.tap.wants("pattern", layer)
        if q.is_cpu and not (tapped or windowed) and queries.shape[1] * self.width >= 2**15:
            out, step = torch.empty_like(queries), max(64, _CACHED_SCORES // self.width)
            for slab in range(slabs):
                for start in range(0, queries.shape[1], step):
                    part = slab, slice(start, start + step)
                    pattern = pattern_of(linear(queries[part], keys[slab]), own[part], hidden[slab])
                    out[part], own[part] = linear(pattern, values[slab].T), pattern[:, -suffix:]
        else:
            pattern = pattern_of(queries @ keys.mT, own, hidden)
            if tapped:
                pattern = self._show(layer, pattern.view(groups, examples, variants, suffix, per_group, -1), at)
            out, own = pattern @ values, pattern[..., -suffix:]
        out, own = out.view(q.shape), own.unflatten(1, (variants, -1))
        out = out.addcmul_(own, v) if suffix == 1 else out.add_(own @ v)
        out = out.view(groups, examples, variants, suffix, per_group, size).permute(2, 1, 3, 0, 4, 5)
        return out.to(dtype).reshape(-1, groups * per_group, size)

    def _show(self, layer: int, pattern: Tensor, at: Tensor) -> Tensor:
        """Pass the pattern through the tap as [token, head, key position]."""
        ordered = pattern.permute(2, 1, 3, 0, 4, 5).flatten(3, 4)
        columns = at.where(at >= 0, self.keys)[:, None, None].expand_as(ordered)
        shown = ordered.new_zeros(*ordered.shape[:-1], self.keys + 1).scatter_(-1, columns, ordered)
        shown = self.tap("pattern", layer, shown[..., :-1])
        if self.tap.changes("pattern", layer):
            ahead = at[:, None] > at[:, -self.suffix :, None]
            ordered = pad(shown, (0, 1)).gather(-1, columns).masked_fill(ahead[:, :, None], 0)
            pattern = ordered.unflatten(3, (len(pattern), -1)).permute(3, 1, 0, 2, 4, 5)
        return pattern.reshape(pattern.shape[0] * pattern.shape[1], -1, self.width)


@cache
def _causal(suffix: int, per_group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((suffix, suffix), -torch.inf, dtype=dtype, device=device).triu(1).repeat_interleave(per_group, 0)
