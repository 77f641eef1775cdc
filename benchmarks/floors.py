"""The arithmetic floor: the multiply-adds that no exact method can skip, at the machine's peak rate."""

from collections import Counter
from functools import cache
from os.path import commonprefix

import torch

import patchlens
from common import timed


@cache
@torch.no_grad()
def peak_rate():
    """FLOP/s of the fastest float32 product that this machine's CPU offers."""
    x, weight = torch.randn(2048, 1024), torch.randn(1024, 1024)
    # Over some seconds, since a shared machine can be at half its speed for a moment.
    return 2 * 2048 * 1024**2 / min(timed(f, x, weight)[0] for _ in range(200) for f in (patchlens.linear, torch.mm))


def differing(prompt):
    """The tokens from the first at which the corrupt prompt differs."""
    return len(prompt.tokens) - len(commonprefix([prompt.tokens, prompt.corrupt.tokens]))


class Floor:
    """Seconds for parts of an analysis on one model."""

    def __init__(self, model):
        (heads, size), width = model.site("z").shape, model.site("resid_pre").shape[0]
        unit, self.top = 2 / peak_rate(), model.n_layers - 1
        weights = unit * sum(p.numel() for p in model.adapter.layers[0].parameters() if p.ndim == 2)
        # For one token in one layer: k and v; q; one key's attention; the output projection and the MLP.
        self.kv, self.q = unit * 2 * width * model.site("k").shape[0] * size, unit * width * heads * size
        self.key, self.rest = unit * 2 * heads * size, weights - self.kv - self.q
        self.logits = unit * model.weight("W_U").numel()

    def _layer(self, keys):
        return self.kv + self.q + keys * self.key + self.rest

    def text(self, prompts):
        """One pass, in which a token that several prompts share counts once, and only the last token is read."""
        rows, seconds = sorted({prompt.tokens for prompt in prompts}), 0.0
        for before, row in zip([(), *rows], rows, strict=False):
            shared = len(commonprefix([before, row]))
            seconds += (len(row) - shared) * (self.top * self._layer((shared + len(row)) / 2) + self.kv)
            seconds += self._layer(len(row)) - self.kv
        return seconds

    def pairs(self, prompts):
        return self.text([*prompts, *(prompt.corrupt for prompt in prompts)])

    def variants(self, prompts, masks, suffix=lambda _: 1, edited=None):
        """One variant for each [layer, head] mask, from the first layer that it edits."""
        joins = Counter(int(mask.any(1).nonzero()[0]) for mask in masks if mask.any())
        return sum(n * self._variant(p, layer, suffix(p), edited) for layer, n in joins.items() for p in prompts)

    def _variant(self, prompt, layer, suffix, edited):
        """An edit of z at a layer, in the first `edited` of a prompt's last `suffix` tokens."""
        if layer == self.top:
            return self.rest
        one = self._layer(len(prompt.tokens) - suffix / 2)
        return (edited or suffix) * self.rest + (self.top - layer - 1) * suffix * one + (suffix - 1) * self.kv + one

    def tokens(self, prompt, count):
        """Further tokens, each through every layer."""
        return count * (self.top + 1) * self._layer(len(prompt.tokens))
