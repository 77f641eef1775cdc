"""Chooses the executor for a plan, and cuts the plan into blocks that fit the budget."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from patchlens.contracts.adapter import Adapter
from patchlens.engine.budget import Budget, is_out_of_memory
from patchlens.engine.passes.lens import Lens
from patchlens.engine.passes.plain import run_plain
from patchlens.engine.passes.precision import Widened, is_half
from patchlens.engine.plan.plan import Plan
from patchlens.engine.plan.sources import with_values
from patchlens.engine.replay.forward import Keep, Replay
from patchlens.engine.replay.pool import Pool
from patchlens.engine.replay.suffixes import Prefixes
from patchlens.engine.scheduling.audit import Audit
from patchlens.errors import PatchlensError

# Part of every run's identity. Raise it with any change that alters results by more than rounding.
NUMERICS = 2

T = TypeVar("T")
_POOL_TOKENS = 4096
# A pass puts hooks on the modules, so threads take turns. The key is a module that every wrapper of a model shares.
_turns: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


class Executor:
    """Runs plans on one model, and holds what they share: the pool of computed text, the budget and the audit."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.budget = adapter, Budget(adapter)
        self.lens = Lens(adapter, self.budget)
        self.audit = Audit(adapter, self.lens.unembed, self._rerun)
        self.turn = _turns.setdefault(adapter.final_norm, threading.RLock())
        self.pool: Pool | None = None
        self._sharers, self._calls, self._state = 0, 0, object()
        self._settings = object()
        self._find_parts()

    def _find_parts(self) -> None:
        module = self.adapter.module
        self._parameters = list(module.parameters())
        self._hook_tables = [t for m in module.modules() for t in (m._forward_hooks, m._forward_pre_hooks)]

    def refresh(self) -> None:
        """Catch up with whatever the user has done to the model since the last call."""
        with self.turn:
            if not self._calls and (settings := self.adapter.refresh()) != self._settings:
                self._settings = settings
                self._find_parts()
                self._forget()

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """Within this block, what one plan computed is kept for the next, unless a weight or a hook changes."""
        with self.turn:
            weights = [(p.data_ptr(), p._version, p.requires_grad) for p in self._parameters]
            state = weights, [(*hooks,) for hooks in self._hook_tables]
            if state != self._state:
                self._forget()
            self._sharers, self._state, self.lens.keeps_weight = self._sharers + 1, state, True
        try:
            yield
        finally:
            with self.turn:
                self._sharers -= 1
                if not self._sharers:
                    self.lens.keeps_weight = False
                    self._forget()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Held for one call. No other thread runs the model meanwhile."""
        with self.turn, self.sharing():
            self._calls += 1
            try:
                yield
            finally:
                self._calls -= 1
                if not self._calls:  # A metric may make a call within a call.
                    self.budget.restore()

    def _forget(self) -> None:
        self.pool = None
        self.lens.forget()

    def can_replay(self, plan: Plan) -> bool:
        return max(map(len, plan.tokens)) <= self.adapter.replay_limit

    def blocks(self, plan: Plan, prefixes: Prefixes | None = None) -> Iterator[tuple[range, range, list[Tensor]]]:
        """Run a plan in blocks of examples and variants. Yields each block's `Plan.outputs`.

        With `prefixes`, the plan must be fit for replay, and the keys and values of all its tokens are kept there.
        """
        is_spared = self.audit.would_repeat(plan) and prefixes is None
        replay = self.can_replay(plan) and not is_spared
        whole, plan = plan, plan.trimmed() if replay else plan
        values, reads = plan.floats(self.adapter)
        count, limit = len(plan.prompts), self.budget.floats
        step = max(1, limit // max(1, values + reads * (1 + plan.n_variants)))
        variant_step = max(1, limit // max(1, reads))
        for e in range(0, count, step):
            for v in range(0, max(1, plan.n_variants), variant_step):
                examples, variants = range(e, min(e + step, count)), range(v, min(v + variant_step, plan.n_variants))
                is_all = (len(examples), len(variants)) == (count, plan.n_variants)
                block = plan if is_all else plan.select(examples, variants)
                keep = Keep(prefixes, first_example=e) if prefixes else None
                outputs = self.fitted(partial(self._run_passes, block, replay, keep))
                if not is_finite(outputs):
                    raise self._overflow(whole.select(examples, variants), replay)
                self.audit.check(whole, examples, variants, outputs, replay)
                yield examples, variants, outputs

    def batches(
        self, examples: Sequence[int], needs: Callable[[Sequence[int]], int], work: Callable[[list[int]], T]
    ) -> Iterator[tuple[list[int], T]]:
        """Work on the examples in order. A batch is as large as the budget allows, given the bytes that it `needs`."""
        waiting = list(examples)

        def next_batch() -> tuple[list[int], T]:
            room, fits, too_many = self.budget.bytes, 1, len(waiting) + 1
            while too_many - fits > 1:
                middle = (fits + too_many) // 2
                fits, too_many = (middle, too_many) if needs(waiting[:middle]) <= room else (fits, middle)
            count = -(-len(waiting) // -(-len(waiting) // fits))  # Batches of equal size leave no small one over.
            return waiting[:count], work(waiting[:count])

        while waiting:
            with self.in_use():
                batch, result = self.fitted(next_batch)
            del waiting[: len(batch)]
            yield batch, result
            del result

    def fitted(self, work: Callable[[], T]) -> T:
        """Try again with half the budget whenever memory runs out."""
        while True:
            try:
                return work()
            except BaseException as error:
                self.pool = None  # It may hold rows that were never filled.
                if not is_out_of_memory(error):
                    raise
            if not self.budget.halve():
                raise self.budget.refusal()
            torch.cuda.empty_cache()

    def with_values(self, plan: Plan, replay: bool) -> Plan:
        """The plan with what it takes from other prompts filled in."""
        return with_values(plan, lambda other: self._run_passes(other, replay and self.can_replay(other)))

    def _run_passes(self, plan: Plan, replay: bool, keep: Keep | None = None) -> list[Tensor]:
        plan = self.with_values(plan, replay)
        tokens = self.budget.batch_tokens(plan.sites(), max(map(len, plan.tokens)))
        with self.adapter.active(), torch.no_grad():
            if not replay:
                return run_plain(self.adapter, plan, tokens)
            self.pool = self.pool or Pool(max(2, min(_POOL_TOKENS, 2 * tokens)))
            return Replay(self.adapter, self.pool, plan, tokens, keep).run()

    def _rerun(self, plan: Plan, replay: bool, dtype: torch.dtype | None = None) -> list[Tensor]:
        """A plan by itself, sharing nothing with earlier ones, and in wider arithmetic if a dtype is given."""
        plan, pool = plan.trimmed() if replay else plan, self.pool

        def alone() -> list[Tensor]:
            self.pool = None
            with Widened(dtype) if dtype else nullcontext():
                return self._run_passes(plan, replay)

        try:
            return self.fitted(alone)
        finally:
            self.pool = pool

    def _overflow(self, plan: Plan, replay: bool) -> PatchlensError:
        """One example's infinity spoils those batched with it, so each is tried alone."""
        self.pool = None
        ids = [p.id for e, p in enumerate(plan.prompts) if not is_finite(self._rerun(plan.select([e]), replay))]
        return overflowed(ids or [prompt.id for prompt in plan.prompts], self.adapter.dtype)


def is_finite(tensors: Iterable[Tensor]) -> bool:
    return all(bool(x.sum().isfinite()) or bool(x.isfinite().all()) for x in tensors)  # The sum is much the quicker.


def check_each_finite(plan: Plan, tensors: Sequence[Tensor], dtype: torch.dtype) -> None:
    """For [example, ...] tensors of examples that could not spoil one another."""
    if not is_finite(tensors):
        are_finite = [is_finite(x[e] for x in tensors) for e in range(len(plan.prompts))]
        raise overflowed([prompt.id for prompt, fine in zip(plan.prompts, are_finite, strict=True) if not fine], dtype)


def overflowed(ids: Sequence[str], dtype: torch.dtype) -> PatchlensError:
    named = ", ".join(map(repr, ids[:32])) + (", ..." if len(ids) > 32 else "")
    advice = "use -M dtype=float32" if is_half(dtype) else "the model's weights"
    return PatchlensError(
        f"The activations overflowed in example{'s' * (len(ids) > 1)} {named}, so no result of theirs was kept. "
        f"Check the edits, or {advice}."
    )
