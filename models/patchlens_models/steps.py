"""The logits that training needs: those of the last token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from patchlens import linear

_MAX_CELLS = 1024


class _Relu(torch.autograd.Function):
    """In place in both directions, since getting fresh memory of this size costs more than the arithmetic."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x.relu_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return torch.ops.aten.threshold_backward.grad_input(grad, *ctx.saved_tensors, 0, grad_input=grad)


def _cells(tokens: Tensor) -> Tensor:
    """A number for each (token, position)."""
    return tokens * tokens.shape[1] + torch.arange(tokens.shape[1], device=tokens.device)


def table_size(tokens: Tensor, layers: int) -> int:
    """How many cells the fast step has for these tokens, or 0 if they take the ordinary forward pass."""
    count = len(_cells(tokens).unique())
    return count if layers == 1 and count <= _MAX_CELLS else 0


def last_logits(bridge: Any, tokens: Tensor) -> Callable[[], Tensor]:
    """A function from the model's current parameters to the [row, output] logits of fixed [row, position] tokens."""
    if not table_size(tokens, bridge.cfg.n_layers):
        return lambda: bridge(tokens)[:, -1]
    length = tokens.shape[1]
    cells, cell_of = _cells(tokens).unique(return_inverse=True)
    return _from_tables(bridge, cells // length, cells % length, cell_of)


def _from_tables(bridge: Any, cell_tokens: Tensor, cell_positions: Tensor, cell_of: Tensor) -> Callable[[], Tensor]:
    """In one layer without norms, a query, key or value depends only on its (token, position): its cell.

    So they are computed once per cell, and a row is a softmax over the cells that it holds.
    """
    block, heads = bridge.blocks[0], bridge.cfg.n_heads
    parts = bridge.embed, bridge.pos_embed, block.attn.q, block.attn.k, block.attn.v, block.attn.o
    embed, pos, q, k, v, o = (part.original_component for part in parts)
    up, down, unembed = (part.original_component for part in (getattr(block.mlp, "in"), block.mlp.out, bridge.unembed))
    last_cells, last_of = cell_of[:, -1].unique(return_inverse=True)
    last = torch.nn.functional.one_hot(last_of).to(embed.weight)
    absent = last.new_full((len(cell_of), len(cell_tokens)), -torch.inf).scatter_(1, cell_of, 0.0)[:, None]

    def logits() -> Tensor:
        table = embed.weight[cell_tokens] + pos.weight[cell_positions]
        final = table[last_cells]
        queries, keys, values = (x.unflatten(1, (heads, -1)) for x in (q(final), k(table), v(table)))
        scores = torch.einsum("lhd,chd->lhc", queries, keys) / keys.shape[-1] ** 0.5
        pattern = ((last @ scores.flatten(1)).unflatten(1, (heads, -1)) + absent).softmax(-1)
        if len(table) <= 2 * values.shape[-1]:  # With few cells, it is cheaper to project them than the rows.
            written = torch.einsum("chd,mhd->mhc", values, o.weight.unflatten(1, (heads, -1)))
            x = linear(pattern.flatten(1), written.flatten(1), o.bias)
        else:
            x = linear((pattern.transpose(0, 1) @ values.transpose(0, 1)).transpose(0, 1).flatten(1), o.weight, o.bias)
        x = x.addmm(last, final)
        hidden = _Relu.apply(linear(x, up.weight, up.bias))  # type: ignore[no-untyped-call]
        return linear(x, unembed.weight, unembed(down.bias)) + linear(hidden, unembed.weight @ down.weight)

    return logits
