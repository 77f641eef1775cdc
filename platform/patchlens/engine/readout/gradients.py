"""Gradients of a metric, from plain passes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from patchlens.contracts.metric import Metric
from patchlens.engine.edits import Edit
from patchlens.engine.passes.plain import grouped, prepare_pass
from patchlens.engine.passes.tap import Finished, Key
from patchlens.engine.plan.compiler import compile_plan, layers_of
from patchlens.engine.plan.plan import Plan
from patchlens.engine.readout.scoring import Scoring, as_scored, score, scorings
from patchlens.engine.scheduling.executor import Executor, overflowed
from patchlens.engine.text.prompts import Prompt
from patchlens.errors import PatchlensError

if TYPE_CHECKING:
    from patchlens.engine.model import Model

_TRACED_TOKENS = 512


@dataclass(frozen=True)
class Trace:
    """One pass over prompts of equal length, with its autograd graph.

    `activations` and `gradients` map (site, layer) to [example, position, *site.shape].
    """

    examples: list[int]  # Indices into the prompts that were traced.
    metric: Tensor
    activations: dict[Key, Tensor]
    gradients: dict[Key, Tensor]


def trace(
    model: Model,
    executor: Executor,
    prompts: Sequence[Prompt],
    sites: Sequence[str],
    metric: Metric,
    edits: Sequence[Edit],
) -> Iterator[Trace]:
    adapter = executor.adapter
    scoring, *others = scorings(as_scored(model, prompts, metric), metric)
    if others:
        raise PatchlensError(f"Here the metric {metric.name} takes several passes, so it cannot be traced.")
    read, more = scoring.read(model, prompts)
    whole = compile_plan(adapter, prompts, edits, (), [read], more=more, seed=model.seed)
    keys = [(site, layer) for site in sites for layer in layers_of(adapter, site)]
    for group in grouped(zip(map(len, whole.tokens), map(len, more), map(len, scoring.steps), strict=True)):
        step = max(1, _TRACED_TOKENS // len(whole.tokens[group[0]]))
        for start in range(0, len(group), step):
            examples = group[start : start + step]
            with model.in_use():
                traced = _one_pass(model, executor, whole.select(examples), scoring.select(examples), keys, metric)
            yield Trace(examples, *traced)


def _one_pass(
    model: Model, executor: Executor, plan: Plan, scoring: Scoring, keys: Sequence[Key], metric: Metric
) -> tuple[Tensor, dict[Key, Tensor], dict[Key, Tensor]]:
    """The metric, the activations and their gradients, for prompts of one length."""
    adapter, examples, base = executor.adapter, range(len(plan.prompts)), np.array([-1])
    plan, final = executor.with_values(plan), ("resid_post", adapter.n_layers - 1)
    tokens, table, tap = prepare_pass(adapter, plan, examples, base)
    tap.watched = dict.fromkeys([*keys, final])
    tap.add_reads(plan, examples, table, plan.outputs(adapter), base)
    tap.stop_early = True
    with torch.enable_grad():
        with adapter.active(), suppress(Finished):
            adapter.forward(tokens, tap)
        seen = {key: x for key, x in tap.watched.items() if x is not None}
        value = score(model, scoring, metric, seen[final][:, None, -plan.reads[0].width :].float())[:, 0]
        if not value.requires_grad:
            raise PatchlensError(f"The metric {metric.name} has no gradient. Use another, such as logprob.")
        found = torch.autograd.grad(value.sum(), list(seen.values()), retain_graph=True, materialize_grads=True)
    sums = torch.stack(
        [x.detach().flatten(1).sum(1, dtype=torch.float32).to(adapter.device) for x in (seen[final], *found)]
    )
    if spoiled := (~sums.isfinite().all(0)).nonzero().flatten().tolist():
        raise overflowed([plan.prompts[e].id for e in spoiled], adapter.dtype)
    return value.detach(), seen, dict(zip(seen, found, strict=True))
