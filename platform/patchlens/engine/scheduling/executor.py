"""Chooses the executor for a plan, and fits the plan in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchlens.contracts.adapter import Adapter
from patchlens.engine.edits import Activations
from patchlens.engine.passes.plain import run_plain
from patchlens.engine.passes.precision import Widened, is_half
from patchlens.engine.plan.plan import Lookup, Patch, Plan, Source
from patchlens.engine.replay.forward import Replay
from patchlens.engine.replay.pool import Pool
from patchlens.engine.scheduling.audit import Audit
from patchlens.errors import PatchlensError

# Part of every run's identity. Raise it with any change that alters results by more than rounding.
NUMERICS = 2

_BLOCK_FLOATS = 2**25  # Values and reads held at once.
_CPU_TOKENS = 2048  # Larger batches fall out of the processor's cache.
_POOL_TOKENS = 4096


class Executor:
    def __init__(self, adapter: Adapter, unembed: Callable[[Tensor], Tensor]) -> None:
        self.adapter, self._unembed = adapter, unembed
        self.audit = Audit(adapter, unembed, self._rerun)
        self.batch_tokens: int | None = None  # Set after running out of memory.
        self.pool: Pool | None = None

    def blocks(self, plan: Plan) -> Iterator[tuple[range, range, list[Tensor]]]:
        """Run a plan in blocks of examples and variants. Yields each block's `Plan.outputs`."""
        is_spared = self.audit.would_repeat(plan)
        replay = max(map(len, plan.tokens)) <= self.adapter.replay_limit and not is_spared
        whole, plan = plan, plan.trimmed() if replay else plan
        values, reads = plan.floats(self.adapter)
        count, limit = len(plan.prompts), _BLOCK_FLOATS * (1 if self.adapter.device.type == "cpu" else 4)
        step = max(1, limit // max(1, values + reads * (1 + plan.n_variants)))
        variant_step = max(1, limit // max(1, reads))
        for e in range(0, count, step):
            for v in range(0, max(1, plan.n_variants), variant_step):
                examples, variants = range(e, min(e + step, count)), range(v, min(v + variant_step, plan.n_variants))
                is_all = (len(examples), len(variants)) == (count, plan.n_variants)
                block = plan if is_all else plan.select(examples, variants)
                outputs = self._run_fitted(block, replay)
                if not _is_finite(outputs):
                    raise self._overflow(whole.select(examples, variants), replay)
                self.audit.check(whole, examples, variants, outputs, replay)
                yield examples, variants, outputs

    def _rerun(self, plan: Plan, replay: bool, dtype: torch.dtype | None = None) -> list[Tensor]:
        """A plan by itself, sharing nothing with earlier ones, and in wider arithmetic if a dtype is given."""
        alone = Executor(self.adapter, self._unembed)
        alone.batch_tokens = self.batch_tokens
        with Widened(dtype) if dtype else nullcontext():
            return alone._run_fitted(plan.trimmed() if replay else plan, replay)

    def _overflow(self, plan: Plan, replay: bool) -> PatchlensError:
        """One example's infinity spoils those batched with it, so each is tried alone."""
        self.pool = None
        ids = [p.id for e, p in enumerate(plan.prompts) if not _is_finite(self._rerun(plan.select([e]), replay))]
        return overflowed(ids or [prompt.id for prompt in plan.prompts], self.adapter.dtype)

    def _run_fitted(self, plan: Plan, replay: bool) -> list[Tensor]:
        while True:
            tokens = self.batch_tokens or self._tokens_that_fit(plan)
            try:
                with self.adapter.active(), torch.no_grad():
                    return self._run(plan, replay, tokens)
            except (MemoryError, RuntimeError) as error:
                self.pool = None
                if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
                    raise
                if tokens == 1:
                    raise PatchlensError(
                        "Out of memory, even with one example at a time. Use shorter prompts, -M dtype=bfloat16, "
                        "or -M device_map=auto on several GPUs."
                    ) from error
            except BaseException:
                self.pool = None
                raise
            self.batch_tokens = tokens // 2
            torch.cuda.empty_cache()

    def _run(self, plan: Plan, replay: bool, tokens: int) -> list[Tensor]:
        plan = self._with_values(plan, lambda other: self._run(other, replay, tokens), replay)
        if not replay:
            return run_plain(self.adapter, plan, tokens)
        self.pool = self.pool or Pool(max(2, min(_POOL_TOKENS, 2 * tokens)))
        return Replay(self.adapter, self.pool, plan, tokens).run()

    def with_values(self, plan: Plan) -> Plan:
        """The plan with what it takes from other prompts filled in by plain passes."""
        return self._with_values(plan, lambda other: self._run_fitted(other, False), False)

    def _with_values(self, plan: Plan, run: Callable[[Plan], list[Tensor]], replay: bool) -> Plan:
        """Read what edits take from other prompts: one pass per list of prompts."""
        patches = [*plan.base, *plan.patches]
        wanted: dict[int, dict[Any, list[int]]] = {}
        for i, patch in enumerate(patches):
            if isinstance(patch.value, Source):
                place = patch.site, tuple(map(tuple, patch.value.positions))
                wanted.setdefault(patch.value.key, {}).setdefault(place, []).append(i)
        for places in wanted.values():
            prompts = patches[next(iter(places.values()))[0]].value.prompts
            reads = [
                Lookup(site, np.unique(np.concatenate([patches[i].targets[:, 1] for i in users])).tolist(), positions)
                for (site, positions), users in places.items()
            ]
            other = Plan(prompts, [prompt.tokens for prompt in prompts], (), (), 0, reads)
            too_long = replay and max(map(len, other.tokens)) > self.adapter.replay_limit
            outputs = self._run_fitted(other, False) if too_long else run(other)
            for read, users, output in zip(reads, places.values(), outputs, strict=True):
                for i in users:
                    value = Activations(output[:, 0], read.site, read.layers, read.positions)
                    patches[i] = replace(patches[i], value=value)
        return replace(plan, base=patches[: len(plan.base)], patches=patches[len(plan.base) :])

    def _tokens_that_fit(self, plan: Plan) -> int:
        device = self.adapter.device
        if device.type != "cuda":
            return _CPU_TOKENS
        free, total = torch.cuda.mem_get_info(device)
        allowed = min(
            free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device)
        )
        parts: list[Patch | Lookup] = [*plan.base, *plan.patches, *plan.reads]
        sites = {"resid_pre", "pattern", "mlp_post", *(part.site for part in parts)} & self.adapter.sites.keys()
        floats = sum(int(np.prod(plan.shape(self.adapter, site))) for site in sites)
        per_token = (6 * floats + self.adapter.n_layers * self.adapter.head.in_features) * self.adapter.dtype.itemsize
        return int(np.clip((allowed - torch.cuda.memory_allocated(device)) / 2 // per_token, 64, 32768))


def _is_finite(tensors: Iterable[Tensor]) -> bool:
    return all(bool(x.sum().isfinite()) or bool(x.isfinite().all()) for x in tensors)  # The sum is much the quicker.


def overflowed(ids: Sequence[str], dtype: torch.dtype) -> PatchlensError:
    named = ", ".join(map(repr, ids[:32])) + (", ..." if len(ids) > 32 else "")
    advice = "use -M dtype=float32" if is_half(dtype) else "the model's weights"
    return PatchlensError(
        f"The activations overflowed in example{'s' * (len(ids) > 1)} {named}, so no result of theirs was kept. "
        f"Check the edits, or {advice}."
    )
