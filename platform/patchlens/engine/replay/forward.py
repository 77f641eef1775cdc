"""The replay executor, which computes only what an edit can change.

The base run computes each distinct token once, and keeps its keys and values in the pool. A variant then recomputes
the tokens from its first edit on, and joins the batch at the first layer that it edits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchlens.contracts.adapter import Adapter
from patchlens.engine.passes.plain import grouped
from patchlens.engine.passes.precision import is_half
from patchlens.engine.passes.tap import Tap
from patchlens.engine.plan.plan import NEVER, Ints, Plan
from patchlens.engine.replay.attention import TrieAttention, VariantAttention
from patchlens.engine.replay.pool import Pool
from patchlens.engine.replay.suffixes import Prefixes


@dataclass(frozen=True)
class _Job:
    """Variants that start at the same token, sorted by the layer at which they join. -1 is the embedding."""

    variants: Ints
    joins: Ints
    starts: Ints  # Per example.


@dataclass(frozen=True)
class _Base:
    """The base run of some examples."""

    examples: list[int]
    paths: Ints  # [example, position]: the row in the pool.
    table: Ints  # [example, position]: the row in this pass, or -1.
    residuals: dict[int, Tensor]  # The pass's input to each layer at which a variant joins.


class Keep(NamedTuple):
    """Where to put the keys and values of all of a plan's tokens."""

    prefixes: Prefixes
    first_example: int


class Replay:
    """Runs one plan."""

    def __init__(self, adapter: Adapter, pool: Pool, plan: Plan, batch_tokens: int, keep: Keep | None) -> None:
        self.adapter, self.pool, self.plan, self.batch_tokens, self.keep = adapter, pool, plan, batch_tokens, keep
        self.outputs = plan.outputs(adapter)
        self.keys = max(map(len, plan.tokens))
        self.top = max((layer for read in plan.reads for layer in read.layers), default=0)
        # A function sees all of its positions at once, so no pass may hold only some of them.
        functions = [p for p in (*plan.base, *plan.patches) if callable(p.value) and not plan.token_by_token]
        needed = [read.positions for read in plan.reads] + [patch.positions for patch in functions]
        self.ends = np.array([max(max(at, default=-1) for at in own) + 1 for own in zip(*needed, strict=True)])
        if keep:
            self.ends = np.array([len(tokens) for tokens in plan.tokens])
        self.private_from = plan.first_base_edit()
        self.jobs = self._jobs()
        # In half precision, other kernels would give a variant an effect even if its edits changed nothing.
        self.moved: Tensor | None = None
        if plan.n_variants and is_half(adapter.dtype):
            self.moved = torch.zeros(len(plan.prompts), plan.n_variants, dtype=torch.long, device=adapter.device)

    def run(self) -> list[Tensor]:
        for examples, paths, needed in self._batches():
            if needed:
                base = self._run_base(examples, paths, needed)
                for output in self.outputs if self.plan.n_variants else ():
                    output[examples[0] : examples[-1] + 1, 1:] = output[examples[0] : examples[-1] + 1, :1]
                for job in self.jobs:
                    self._run_job(job, base)
            if self.keep:
                self.keep.prefixes.copy_from(self.pool, [self.keep.first_example + e for e in examples], paths)
            private = [path[self.private_from[e] :] for e, path in zip(examples, paths, strict=True)]
            self.pool.release(np.concatenate(private).tolist())
        for output in self.outputs if self.moved is not None else ():
            has_moved = self.moved.bool().view(*self.moved.shape, *[1] * (output.ndim - 2))  # type: ignore[union-attr]
            output[:, 1:] = output[:, 1:].where(has_moved, output[:, :1])
        return self.outputs

    def _jobs(self) -> list[_Job]:
        plan = self.plan
        joins = np.full(plan.n_variants, NEVER)
        starts = np.full((plan.n_variants, len(plan.prompts)), NEVER)
        for patch in plan.patches:
            variants, layers, _ = patch.targets[patch.layers <= self.top].T
            np.minimum.at(joins, variants, layers - (patch.site == "embed"))
            variants = np.unique(variants)
            starts[variants] = np.minimum(starts[variants], patch.first)
        for patch in plan.base:
            if callable(patch.value):
                starts = np.where(starts < NEVER, np.minimum(starts, patch.first), NEVER)
        jobs = []
        for group in map(np.array, grouped(row.tobytes() for row in starts)):
            if (starts[group[0]] < self.ends).any():
                order = group[np.argsort(joins[group], kind="stable")]
                jobs.append(_Job(order, joins[order], starts[group[0]]))
        return jobs

    def _batches(self) -> Iterator[tuple[list[int], list[Ints], dict[int, tuple[int, int]]]]:
        """Runs of examples, with their paths and the pool rows to compute, each as (first example, position)."""
        starts = np.min([self.ends, *(job.starts for job in self.jobs)], axis=0)
        e, count = 0, len(self.ends)
        while e < count:
            self.pool.begin()
            examples: list[int] = []
            paths, held = [], set[int]()
            needed: dict[int, tuple[int, int]] = {}
            while e < count and len(needed) < self.batch_tokens:
                if examples and len(held) + self.ends[e] > self.pool.capacity:
                    break
                path = self.pool.path(self.plan.tokens[e][: self.ends[e]], self.private_from[e])
                wanted = self.pool.depth[path] <= self.top
                wanted[starts[e] :] = True
                for read in self.plan.reads:
                    wanted[list(read.positions[e])] = True
                for position, row in zip(np.flatnonzero(wanted).tolist(), path[wanted].tolist(), strict=True):
                    needed.setdefault(row, (len(examples), position))
                held.update(path.tolist())
                examples.append(e)
                paths.append(path)
                e += 1
            yield examples, paths, needed

    def _run_base(self, examples: list[int], ragged: list[Ints], needed: dict[int, tuple[int, int]]) -> _Base:
        plan, device = self.plan, self.adapter.device
        paths = np.full((len(examples), max(map(len, ragged))), -1)
        for row, path in zip(paths, ragged, strict=True):
            row[: len(path)] = path
        owners, positions = np.array(list(needed.values())).T
        in_pass = np.full(self.pool.capacity + 1, -1)
        in_pass[list(needed)] = np.arange(len(needed))
        table = in_pass[paths]

        tap = Tap(self.adapter, len(needed))
        is_private = np.arange(paths.shape[1]) >= self.private_from[examples, None]
        tap.add_edits(plan, examples, np.where(is_private, table, -1))
        if self.moved is not None:
            tap.add_comparisons(plan, examples, table, self.moved)
        tap.add_reads(plan, examples, table, self.outputs, np.array([-1]))
        attend = TrieAttention(self.pool, tap, paths, owners, positions, device, self.keys)
        tokens = torch.tensor([plan.tokens[examples[i]][p] for i, p in needed.values()], device=device)
        joins = {layer for job in self.jobs for layer in np.unique(job.joins).tolist()}
        read = torch.as_tensor(self._rows_read(examples, table)).to(device)

        x, residuals = self.adapter.embed(tokens, attend.positions, tap), {}
        for layer in range(self.top + 1):
            if layer in joins:
                residuals[layer] = x
            x = self.adapter.block(layer, x, attend.positions, tap, attend, read if layer == self.top else None)
        self.pool.depth[list(needed)] = np.maximum(self.pool.depth[list(needed)], self.top + 1)
        return _Base(examples, paths, table, residuals)

    def _run_job(self, job: _Job, base: _Base) -> None:
        suffixes = (self.ends - job.starts)[base.examples]
        for group in grouped(suffixes.tolist()):
            suffix = int(suffixes[group[0]])
            if suffix <= 0:
                continue
            # Each example in a batch brings its own copy of the keys.
            most = max(1, 8 * self.batch_tokens // base.paths.shape[1])
            per_batch = _even(len(group), min(most, self.batch_tokens // (suffix * len(job.variants))))
            step = _even(len(job.variants), self.batch_tokens // (suffix * per_batch))
            for e in range(0, len(group), per_batch):
                for v in range(0, len(job.variants), step):
                    part = slice(v, v + step)
                    self._run_variants(base, group[e : e + per_batch], suffix, job.variants[part], job.joins[part])

    def _run_variants(self, base: _Base, group: list[int], suffix: int, variants: Ints, joins: Ints) -> None:
        plan, device = self.plan, self.adapter.device
        examples = [base.examples[i] for i in group]
        ends, stride = self.ends[examples], len(group) * suffix
        at = ends[:, None] - suffix + np.arange(suffix)
        table = np.full((len(group), ends.max()), -1)
        np.put_along_axis(table, at, np.arange(stride).reshape(at.shape), 1)

        tap = Tap(self.adapter, stride)
        tap.keeps_keys = False
        tap.add_edits(plan, examples, table, variants, self.moved)
        tap.add_reads(plan, examples, table, self.outputs, variants)
        attend = VariantAttention(self.pool, tap, base.paths[group], ends, suffix, device, self.keys)
        positions = torch.as_tensor(at.ravel()).to(device).repeat(len(variants))
        in_base = torch.as_tensor(np.take_along_axis(base.table[group], at, 1).ravel()).to(device)
        read = (np.arange(len(variants))[:, None] * stride + self._rows_read(examples, table)).ravel()
        rows = torch.as_tensor(read).to(device)

        x = None
        if count := int((joins < 0).sum()):
            tokens = [plan.tokens[e][end - suffix : end] for e, end in zip(examples, ends, strict=True)]
            x = self.adapter.embed(
                torch.tensor(tokens * count, device=device).ravel(), positions[: count * stride], tap
            )
        for layer in range(max(joins[0], 0), self.top + 1):
            if count := int((joins == layer).sum()):
                residual = base.residuals[layer]
                joining = [residual[in_base.to(residual.device)]] * count
                x = torch.cat(joining if x is None else [x, *joining])
            assert x is not None
            x = self.adapter.block(layer, x, positions[: len(x)], tap, attend, rows if layer == self.top else None)

    def _rows_read(self, examples: Sequence[int], table: Ints) -> Ints:
        rows = np.concatenate(
            [table[i, list(read.positions[e])] for read in self.plan.reads for i, e in enumerate(examples)]
        )
        return np.unique(rows[rows >= 0])


def _even(total: int, most: int) -> int:
    """The size of equal batches of at most `most`, or of 1."""
    return -(-total // -(-total // max(1, most)))
