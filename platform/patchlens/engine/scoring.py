"""Metrics over the final residual, a few examples and variants at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from patchlens.contracts.metric import Metric, Output
from patchlens.engine.edits import Read
from patchlens.engine.prompts import Prompt, Tokens
from patchlens.errors import PatchlensError

if TYPE_CHECKING:
    from patchlens.engine.model import Model


def answer_read(model: Model, prompts: Sequence[Prompt], metric: Metric) -> tuple[Read, list[Tokens]]:
    """Where the metric reads the final residual, and the tokens that must follow each prompt for that."""
    more = [prompt.answer_tokens[:-1] if metric.whole_answer else () for prompt in prompts]
    at = [range(len(p.tokens) - 1, len(p.tokens) + len(tokens)) for p, tokens in zip(prompts, more, strict=True)]
    return Read("resid_post", at, [model.n_layers - 1]), more


def score(model: Model, prompts: Sequence[Prompt], metric: Metric, final: Tensor) -> Tensor:
    """[example, variant], from the final residual [example, variant, position, d_model] at `answer_read`."""

    @cache
    def clean() -> Tensor:
        twins = [prompt.clean for prompt in prompts]
        read, more = answer_read(model, twins, metric)
        return model.read_many(twins, [read], more=more)[0].values

    total = final.new_zeros(final.shape[:2])
    rows = model.rows_at_once
    step = max(1, rows // final.shape[1])
    variant_step = -(-final.shape[1] // -(-final.shape[1] // rows))
    for back in range(-final.shape[2], 0):
        tokens = [(p.answer_tokens if metric.whole_answer else p.answer_tokens[:1]) or (None,) for p in prompts]
        present = [e for e in range(len(prompts)) if len(tokens[e]) >= -back]
        for start in range(0, len(present), step):
            part = present[start : start + step]
            for v in range(0, final.shape[1], variant_step):
                residual = final[part, v : v + variant_step, back]
                output = Output(
                    model,
                    [prompts[e] for e in part],
                    residual,
                    [tokens[e][back] for e in part],
                    lambda part=part, back=back: clean()[part, :, back],  # type: ignore[misc]
                )
                value = metric.compute(output)
                if value.shape != residual.shape[:2]:
                    raise PatchlensError(f"The metric {metric.name} must return [example, variant], not {value.shape}.")
                total[part, v : v + variant_step] += value.to(torch.float32)
    return total
