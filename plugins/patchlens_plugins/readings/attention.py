"""Attention patterns, and attention between named spans."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from patchlens import (
    Context,
    Listed,
    Model,
    PatchlensError,
    Prompt,
    Results,
    Row,
    Run,
    View,
    check_cells,
    example_ids,
    option,
    required,
)
from patchlens_plugins.common.intervals import Count, Mean, summary
from patchlens_plugins.interventions.knockout import UnderKnockout

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Mass(Row):
    """Attention from one position or span to another."""

    table = "attention"
    example_id: str
    layer: int
    head: int
    query: str = required("The position or span that attends.")
    key: str = required("The one attended to.")
    mass: float = required("Attention summed over the key's tokens, and averaged over the query's.")


class Weight(Row):
    """Attention from one token to another."""

    table = "attention_patterns"
    example_id: str
    layer: int | None = required("The layer. Null for the mean over all heads.")
    head: int | None
    query_index: int = required("The token that attends.")
    key_index: int = required("The token attended to, which is never a later one.")
    weight: float = required("The attention probability.")


class Attention(UnderKnockout):
    """How much each head attends from some positions to named spans. An example that lacks a span is skipped for it."""

    queries: Listed[str] = option(("last",), "The positions or spans that attend.", min_length=1)
    keys: Listed[str] = option((), "Those attended to. Default: every named span, or else the first and last token.")
    patterns: Literal["none", "mean", "heads"] = option(
        "none", "Also store single weights: averaged over heads, or of each head."
    )
    layers: Listed[int] = option((), "The layers. Default: all.")

    joins_chunks = True
    tables = (Mass, Weight)
    views = (
        View(
            "attention_summary",
            "Each head's mean attention between spans, per subset.",
            summary("attention", "layer, head, query, key", Count("n"), Mean("mean", "mass", stderr="stderr")),
        ),
    )
    headline = (
        "SELECT * EXCLUDE (run_id) FROM attention_summary WHERE run_id = $run ORDER BY mean DESC, layer, head LIMIT 10"
    )

    def prepare(self, context: Context) -> Any:
        for name in (*self.queries, *self.keys):
            prompts = (context.model.tokenize(example, answers=False)[0] for example in context.examples)
            if not any(name in prompt.spans or _tokens(prompt, name) for prompt in prompts):
                context.model.tokenize(context.examples[0], answers=False)[0].positions(name)  # It names the mistake.

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        layers = np.array(model.layers("pattern", self.layers))
        keys = list(dict.fromkeys(self.keys or [name for prompt in prompts for name in prompt.spans] or ["0", "last"]))
        inside = torch.zeros(len(prompts), max(len(prompt.tokens) for prompt in prompts), len(keys))
        for e, prompt in enumerate(prompts):
            for k, key in enumerate(keys):
                inside[e, [i - len(prompt.tokens) for i in _tokens(prompt, key)], k] = 1  # Keys align at their ends.
        stored: set[tuple[int, int]] = set()
        for query in dict.fromkeys(self.queries):
            wanted = [_tokens(prompt, query) for prompt in prompts]
            if self.patterns != "none":
                check_cells(
                    sum(sum(at) + len(at) for at in wanted)
                    * (len(layers) * model.n_heads if self.patterns == "heads" else 1)
                )
            mass = torch.zeros(len(prompts), len(keys), len(layers), model.n_heads)
            for examples, at, (pattern,) in model.stream(prompts, "pattern", wanted, self.layers):
                pattern = pattern.cpu()
                summed = torch.einsum("elht,etk->eklh", pattern.sum(2), inside[examples, -pattern.shape[-1] :])
                mass.index_add_(0, torch.tensor(examples), summed)
                if self.patterns != "none":
                    new = np.array(
                        [[(e, p) not in stored for p in positions] for e, positions in zip(examples, at, strict=True)]
                    )
                    stored.update((e, p) for e, positions in zip(examples, at, strict=True) for p in positions)
                    yield from self._weights([prompts[e] for e in examples], np.array(at), new, layers, pattern)
            counts = torch.tensor([len(at) for at in wanted])
            es, ks = (inside.any(1) & (counts > 0)[:, None]).nonzero().T.numpy()
            yield Mass.columns(
                example_id=example_ids(prompts, 3)[es],
                layer=layers[:, None],
                head=np.arange(model.n_heads),
                query=query,
                key=np.array(keys, dtype=object)[ks, None, None],
                mass=mass[es, ks] / counts[es, None, None],
            )

    def _weights(self, prompts: list[Prompt], at: Any, new: Any, layers: Any, pattern: torch.Tensor) -> Results:
        e, p, key = np.nonzero((np.arange(pattern.shape[-1]) <= at[..., None]) & new[..., None])
        lengths = np.array([len(prompt.tokens) for prompt in prompts])
        weights, by_head = pattern[e, :, p, :, key - lengths[e]], self.patterns == "heads"
        yield Weight.columns(
            example_id=example_ids(prompts, 3)[e],
            layer=layers[:, None] if by_head else None,
            head=np.arange(pattern.shape[3]) if by_head else None,
            query_index=at[e, p, None, None],
            key_index=key[:, None, None],
            weight=weights if by_head else weights.mean((1, 2), keepdim=True),
        )

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import heatmaps

        means = run.frame("attention_summary").rename({"mean": "mass"})
        heatmaps(means, figure, "head", "layer", "mass", "subset", "query", "key")


def _tokens(prompt: Prompt, name: str) -> Any:
    try:
        return prompt.positions(name)
    except PatchlensError:
        return ()
