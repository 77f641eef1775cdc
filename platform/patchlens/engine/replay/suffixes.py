"""Passes over the end of each example, whose earlier tokens are only keys and values.

Gradients flow through such a pass, and generation makes one for each new token.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from patchlens.contracts.adapter import Adapter
from patchlens.engine.passes.precision import attention_dtype
from patchlens.engine.passes.tap import Tap
from patchlens.engine.plan.plan import Ints, Plan
from patchlens.engine.replay.attention import capped
from patchlens.engine.replay.pool import Pool


class Prefixes:
    """Each example's keys and values, as [example, key head, position, d_head], with room for `width` positions."""

    def __init__(self, lengths: Sequence[int], width: int) -> None:
        self.lengths, self.width = np.array(lengths), width
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def of_layer(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """`k` and `v` are any [token, head, d_head] of that layer."""
        if layer not in self._layers:
            keys, values = (x.new_zeros(len(self.lengths), x.shape[1], self.width, x.shape[2]) for x in (k, v))
            self._layers[layer] = keys, values
        return self._layers[layer]

    def copy_from(self, pool: Pool, examples: Sequence[int], paths: Sequence[Ints]) -> None:
        owners = torch.as_tensor(np.repeat(examples, [len(path) for path in paths]))
        positions = torch.as_tensor(np.concatenate([np.arange(len(path)) for path in paths]))
        rows = torch.as_tensor(np.concatenate(paths))
        for layer in pool.layers if len(rows) else ():
            k, v = (x.transpose(0, 1) for x in pool.read(layer, rows))
            for kept, x in zip(self.of_layer(layer, k, v), (k, v), strict=True):
                kept[owners.to(x.device), :, positions.to(x.device)] = x

    def keep_only(self, examples: Sequence[int]) -> None:
        self.lengths, chosen = self.lengths[list(examples)], torch.tensor(examples)
        for layer, (keys, values) in self._layers.items():
            self._layers[layer] = keys[chosen.to(keys.device)], values[chosen.to(keys.device)]


class SuffixPass:
    """The tokens of a plan that follow its examples' prefixes, laid out flat. Set up `tap`, and then `run` it."""

    def __init__(self, adapter: Adapter, plan: Plan, prefixes: Prefixes) -> None:
        self.adapter, self.plan, self.prefixes = adapter, plan, prefixes
        self.ends = np.array([len(tokens) for tokens in plan.tokens])
        columns = np.arange(self.ends.max())
        is_inside = (columns >= prefixes.lengths[:, None]) & (columns < self.ends[:, None])
        self._owners, self._positions = np.nonzero(is_inside)
        self.table = np.where(is_inside, is_inside.cumsum().reshape(is_inside.shape) - 1, -1)  # Each token's row.
        self.tap = Tap(adapter, len(self._owners))
        self.tap.add_edits(plan, range(len(self.ends)), self.table)

    def run(self, needed: Tensor | None = None) -> Tensor:
        """The final residual, [token, d_model]. Only its `needed` rows are right, if those are given."""
        adapter, starts = self.adapter, self.prefixes.lengths
        flat = [token for tokens, start in zip(self.plan.tokens, starts, strict=True) for token in tokens[start:]]
        attend = _SuffixAttention(self.prefixes, self.tap, self._owners, self._positions, adapter.device)
        x = adapter.embed(torch.tensor(flat, device=adapter.device), attend.positions, self.tap)
        for layer in range(adapter.n_layers):
            rows = needed if layer == adapter.n_layers - 1 else None
            x = adapter.block(layer, x, attend.positions, self.tap, attend, rows)
        self.prefixes.lengths = self.ends
        return x


class _SuffixAttention:
    """Only here are the examples padded to one length: their queries at the back, and so are their keys."""

    def __init__(self, prefixes: Prefixes, tap: Tap, owners: Ints, positions: Ints, device: torch.device) -> None:
        self.prefixes, self.tap = prefixes, tap
        slots = positions - prefixes.lengths[owners]
        self.keys, self.queries = int(positions.max()) + 1, int(slots.max()) + 1
        # A query that is only padding stands at position 0, so that it has a key to attend to.
        query_positions = np.zeros((len(prefixes.lengths), self.queries), np.int64)
        query_positions[owners, slots] = positions
        self.owners, self.slots, self.positions, self.query_positions = (
            torch.as_tensor(x).to(device) for x in (owners, slots, positions, query_positions)
        )

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        owners, slots, positions = (x.to(q.device) for x in (self.owners, self.slots, self.positions))
        is_explicit = softcap is not None or self.tap.wants("pattern", layer)
        dtype = attention_dtype(q) if q.is_cpu or is_explicit else q.dtype  # A GPU's fused kernel is wide inside.
        keys, values = (
            _with_own(kept, own, owners, positions)[:, :, : self.keys].to(dtype)
            for kept, own in zip(self.prefixes.of_layer(layer, k, v), (k, v), strict=True)
        )
        examples, groups, per_group = len(keys), k.shape[1], q.shape[1] // k.shape[1]

        def by_key_head(flat: Tensor) -> Tensor:
            """[token, head, any] to [example, key head, query head in its group * query, any]."""
            padded = flat.new_zeros(examples, q.shape[1], self.queries, flat.shape[-1])
            padded[owners, :, slots] = flat
            return padded.view(examples, groups, per_group * self.queries, -1)

        def by_token(padded: Tensor) -> Tensor:
            return padded.reshape(examples, q.shape[1], self.queries, -1)[owners, :, slots]

        columns = torch.arange(self.keys, device=q.device)
        distance = self.query_positions.to(q.device)[:, None, :, None].repeat(1, 1, per_group, 1) - columns
        is_visible = (distance >= 0) & (distance < (window or self.keys))
        queries = by_key_head(q.to(dtype))
        if not is_explicit:
            return by_token(scaled_dot_product_attention(queries, keys, values, is_visible, scale=scale)).to(q.dtype)
        pattern = capped(queries @ keys.mT * scale, softcap).masked_fill(~is_visible, -torch.inf).softmax(-1)
        shown = self.tap("pattern", layer, by_token(pattern))
        shown = shown.masked_fill(columns > positions[:, None, None], 0)
        return by_token(by_key_head(shown) @ values).to(q.dtype)


def _with_own(kept: Tensor, own: Tensor, owners: Tensor, positions: Tensor) -> Tensor:
    """The prefixes' keys or values, and after them the pass's own. Without gradients, those stay for the next pass."""
    whole = kept.clone() if torch.is_grad_enabled() else kept
    whole[owners, :, positions] = own
    return whole
