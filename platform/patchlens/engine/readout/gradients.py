"""Gradients of a metric. Through replay they touch only the tokens from the first that is read or edited."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from patchlens.contracts.metric import Metric
from patchlens.engine.edits import Activations, Edit, Read
from patchlens.engine.passes.plain import grouped, prepare_pass
from patchlens.engine.passes.tap import Finished, Key, Tap, cells_of
from patchlens.engine.plan.plan import NEVER, Ints, Lookup, Plan
from patchlens.engine.readout.call import Call
from patchlens.engine.readout.reading import labelled
from patchlens.engine.readout.scoring import Scoring, as_scored, score, scorings
from patchlens.engine.replay.suffixes import Prefixes, SuffixPass
from patchlens.engine.scheduling.executor import check_each_finite
from patchlens.engine.text.prompts import Prompt
from patchlens.errors import PatchlensError

_AFTER_THE_MLP_STARTS = ("mlp_post", "mlp_out", "resid_post")


@dataclass(frozen=True)
class Gradients:
    """For some examples and each read: the activations, and the metric's gradient by them."""

    examples: list[int]  # Indices into the prompts that were given.
    metric: Tensor
    activations: list[Activations]
    gradients: list[Activations]


@dataclass(frozen=True)
class Trace:
    """One plain pass over prompts of equal length, with its autograd graph.

    `activations` and `gradients` map (site, layer) to [example, position, *site.shape].
    """

    examples: list[int]
    metric: Tensor
    activations: dict[Key, Tensor]
    gradients: dict[Key, Tensor]


def gradients(
    call: Call, prompts: Sequence[Prompt], reads: Sequence[Read], metric: Metric, edits: Sequence[Edit]
) -> Iterator[Gradients]:
    job = _Differentiation(call, prompts, reads, metric, edits)
    replay = call.executor.can_replay(job.plan)
    starts = job.first_needed() if replay else np.zeros(len(prompts), np.int64)
    for examples in [job.longest_first] if replay else job.of_equal_length():
        work = partial(job.read_gradients, starts, replay)
        for _, found in call.executor.batches(examples, partial(job.needs, starts), work):
            yield found
            del found  # It would stay in memory while the next batch is computed.


def trace(
    call: Call, prompts: Sequence[Prompt], sites: Sequence[str], metric: Metric, edits: Sequence[Edit]
) -> Iterator[Trace]:
    job = _Differentiation(call, prompts, [Read(site, "all") for site in sites], metric, edits)
    starts = np.zeros(len(prompts), np.int64)
    for examples in job.of_equal_length():
        for _, found in call.executor.batches(examples, partial(job.needs, starts), job.trace):
            yield found
            del found  # Its graph would stay in memory while the next one is made.


class _Differentiation:
    """One request. Its plan's first read is the metric's, and the others are the caller's."""

    def __init__(
        self, call: Call, prompts: Sequence[Prompt], reads: Sequence[Read], metric: Metric, edits: Sequence[Edit]
    ) -> None:
        self.call, self.metric = call, metric
        self.scoring, *others = scorings(as_scored(call, prompts, metric), metric)
        if others:
            raise PatchlensError(f"Here the metric {metric.name} takes several passes, so it has no single gradient.")
        positions, more = self.scoring.positions(prompts)
        self.plan = call.plan(prompts, edits, reads=[call.final_read(positions), *reads], more=more)
        self.lengths = np.array([len(tokens) for tokens in self.plan.tokens])
        self.longest_first: list[int] = np.argsort(-self.lengths, kind="stable").tolist()

    def of_equal_length(self) -> list[list[int]]:
        return grouped(zip(self.lengths.tolist(), (len(prompt.tokens) for prompt in self.plan.prompts), strict=True))

    def first_needed(self) -> Ints:
        """Per example. The tokens before it are constants, which replay may share with other examples."""
        firsts = [[min(at, default=NEVER) for at in read.positions] for read in self.plan.reads]
        return np.minimum(self.plan.first_base_edit(), np.min(firsts, axis=0))  # type: ignore[no-any-return]

    def needs(self, starts: Ints, examples: Sequence[int]) -> int:
        budget, keys = self.call.executor.budget, int(self.lengths[examples[0]])
        tokens, sites = int((self.lengths - starts)[list(examples)].sum()), [read.site for read in self.plan.reads[1:]]
        return budget.graph_bytes(tokens, sites, keys) + 2 * budget.key_bytes(len(examples) * keys)

    def trace(self, examples: list[int]) -> Trace:
        plan = self.call.executor.with_values(self.plan.select(examples), replay=False)
        tap, table = self._plain_pass(plan)
        value, _, found = self._backward(plan, self.scoring.select(examples), tap, table, keep_graph=True)
        check_each_finite(plan, [value, *found.values()], self.call.adapter.dtype)
        return Trace(examples, value, _watched(tap), found)

    def read_gradients(self, starts: Ints, replay: bool, examples: list[int]) -> Gradients:
        executor, whole = self.call.executor, self.plan.select(examples)
        plan = executor.with_values(whole, replay)
        tap, table = self._suffix_pass(plan, starts[examples].tolist()) if replay else self._plain_pass(plan)
        value, final, found = self._backward(plan, self.scoring.select(examples), tap, table, keep_graph=False)
        with torch.no_grad():
            activations, by_read = (
                [labelled(plan, read, self._picked(plan, read, table, tensors))[0] for read in plan.reads[1:]]
                for tensors in (_watched(tap), found)
            )
        check_each_finite(plan, [value, *(one.values for one in by_read)], self.call.adapter.dtype)
        audited = replace(whole, reads=whole.reads[:1])
        executor.audit.check(audited, range(len(examples)), range(0), [final.detach()], replay)
        return Gradients(examples, value, activations, by_read)

    def _plain_pass(self, plan: Plan) -> tuple[Tap, Ints]:
        adapter, examples, base = self.call.adapter, range(len(plan.prompts)), np.array([-1])
        tokens, table, tap = prepare_pass(adapter, plan, examples, base)
        tap.watched = dict.fromkeys(_keys(plan.reads))
        tap.stop_after = "resid_post", adapter.n_layers - 1
        with torch.enable_grad(), adapter.active(), suppress(Finished):
            adapter.forward(tokens, tap)
        return tap, table

    def _suffix_pass(self, plan: Plan, starts: list[int]) -> tuple[Tap, Ints]:
        adapter, top = self.call.adapter, self.call.adapter.n_layers - 1
        prefixes = Prefixes(starts, max(map(len, plan.tokens)))
        before = Plan(plan.prompts, [tokens[:start] for tokens, start in zip(plan.tokens, starts, strict=True)])
        if any(starts):
            list(self.call.executor.blocks(before.reading_logits(adapter, [()] * len(starts)), prefixes))
        suffixes = SuffixPass(adapter, plan, prefixes)
        suffixes.tap.watched = dict.fromkeys(_keys(plan.reads))
        needed = None
        if not any((site, top) in _keys(plan.reads[1:]) for site in _AFTER_THE_MLP_STARTS):
            needed = torch.as_tensor(_cells(plan.reads[0], suffixes.table)[2]).to(adapter.device)
        with torch.enable_grad(), adapter.active():
            suffixes.run(needed)
        return suffixes.tap, suffixes.table

    def _backward(
        self, plan: Plan, scoring: Scoring, tap: Tap, table: Ints, keep_graph: bool
    ) -> tuple[Tensor, Tensor, dict[Key, Tensor]]:
        """The metric, the final residual that it was computed from, and its gradient by all that was watched."""
        watched = _watched(tap)
        with torch.enable_grad():
            final = self._picked(plan, plan.reads[0], table, watched)
            value = score(self.call, scoring, self.metric, final[:, :, 0])[:, 0]
            if not value.requires_grad:
                raise PatchlensError(f"The metric {self.metric.name} has no gradient. Use another, such as logprob.")
            inputs = list(watched.values())
            found = torch.autograd.grad(value.sum(), inputs, retain_graph=keep_graph, materialize_grads=True)
        return value.detach(), final, dict(zip(watched, found, strict=True))

    def _picked(self, plan: Plan, read: Lookup, table: Ints, tensors: dict[Key, Tensor]) -> Tensor:
        """A read's rows of what the pass holds, as [example, 1, layer, position, ...]."""
        adapter = self.call.adapter
        (output,) = replace(plan, reads=[read]).outputs(adapter)
        examples, slots, rows = torch.as_tensor(_cells(read, table)).to(adapter.device)
        for i, layer in enumerate(read.layers):
            flat = tensors[read.site, layer].flatten(0, -1 - len(adapter.sites[read.site].shape))
            output[examples, 0, i, slots] = flat.to(output.device)[rows].float()
        return output


def _keys(reads: Sequence[Lookup]) -> list[Key]:
    return [(read.site, layer) for read in reads for layer in read.layers]


def _watched(tap: Tap) -> dict[Key, Tensor]:
    return {key: x for key, x in tap.watched.items() if x is not None}


def _cells(read: Lookup, table: Ints) -> Ints:
    """Each cell's example, its index from the end of that example's positions, and its row in the pass."""
    return cells_of(read.positions, range(len(table)), table)[:3]
