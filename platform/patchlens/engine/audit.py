"""The audit: a few cells computed again, to tell a broken replay from rounding, and to measure that rounding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from patchlens.contracts.adapter import Adapter
from patchlens.engine.plan import Plan
from patchlens.engine.precision import is_half, wider_than
from patchlens.errors import PatchlensError

# (plan, whether by replay, the dtype to widen it to) -> its outputs, computed afresh.
Rerun = Callable[[Plan, bool, torch.dtype | None], list[Tensor]]

# Differences are root mean squares, as a share of the values' own. Logits are centred first.
_AGREEMENT = 1e-4  # Below this, two passes agree. Above it, only wider arithmetic can tell why they do not.
_NOISE_MULTIPLE = 10  # Replay may lie this many times as far from the truth as the plain pass, since noise varies.
_MOST_NOISE = 0.15  # Past this, rounding and not the model decides the results.
_LAST_POSITIONS = 8  # The logits of no more positions than these are compared.


@dataclass(frozen=True)
class _Cell:
    """One example under one variant or none: its plan, and for each read what the run computed."""

    plan: Plan
    computed: list[Tensor]


class Audit:
    """Checks a run's first plan of each kind: with and without variants, reading logits or activations."""

    def __init__(self, adapter: Adapter, unembed: Callable[[Tensor], Tensor], rerun: Rerun) -> None:
        self.adapter, self._unembed, self._rerun = adapter, unembed, rerun
        self._due: set[tuple[bool, bool]] = set()
        self._errors: dict[bool, float] = {}
        self._is_first = False

    def start(self) -> None:
        self._due = {(variants, logits) for variants in (False, True) for logits in (False, True)}
        self._errors, self._is_first = {}, True

    @property
    def error(self) -> float | None:
        """The largest difference found, in the centred logits or, if none were read, in the activations."""
        return self._errors.get(True, self._errors.get(False))

    def would_repeat(self, plan: Plan) -> bool:
        """Whether a run begins with one pass over one prompt. Its audit would be all of it, so replay can be spared."""
        is_first, self._is_first = self._is_first, False
        return is_first and len(plan.prompts) == 1 and not plan.n_variants and not plan.steps

    def check(self, plan: Plan, examples: range, variants: range, outputs: Sequence[Tensor], replay: bool) -> None:
        """Recompute the first example's variant that changed most, and the last example's middle one."""
        last = self.adapter.n_layers - 1
        are_logits = [read.site == "resid_post" and list(read.layers) == [last] for read in plan.reads]
        kind = bool(variants), any(are_logits)
        if kind not in self._due or not outputs or not outputs[0].numel():
            return
        if not replay and not is_half(self.adapter.dtype):
            return
        self._due -= {kind, (False, any(are_logits))}  # A variant stands on the base run.
        slots = {len(examples) - 1: len(variants) // 2 + 1 if variants else 0}
        if variants:
            slots[0] = int((outputs[0][0, 1:] - outputs[0][0, :1]).flatten(1).norm(dim=1).argmax()) + 1
        for e, slot in slots.items():
            one = plan.select([examples[e]], variants[slot - 1 : slot] if slot else range(0))
            self._judge(_Cell(one, [output[e, slot] for output in outputs]), are_logits, replay)

    def _judge(self, cell: _Cell, are_logits: Sequence[bool], replay: bool) -> None:
        dtype, plan = self.adapter.dtype, cell.plan
        as_one_pass = replace(plan, base=[*plan.base, *plan.patches], patches=(), n_variants=0)
        wider = wider_than(dtype, self.adapter.device)

        @cache
        def again(by_replay: bool, wide: torch.dtype | None) -> list[Tensor]:
            outputs = self._rerun(plan if by_replay else as_one_pass, by_replay, wide)
            return [output[0, -1] for output in outputs]

        for number, (read, is_logits) in enumerate(zip(plan.reads, are_logits, strict=True)):
            if not read.width:
                continue
            keys = len(plan.tokens[0]) if read.site == "pattern" else None

            def seen(values: Sequence[Tensor]) -> Tensor:
                return self._reported(values[number][:, -read.width :][..., :keys], is_logits)  # noqa: B023

            ours = seen(cell.computed)
            plain = seen(again(False, None)) if replay else ours
            agrees, truth = _apart(ours, plain) <= _AGREEMENT, plain
            if wider and (not agrees or is_half(dtype)):
                truth = seen(again(False, wider[0]))
            noise = _apart(plain, truth)
            if not agrees and not (
                _apart(ours, truth) <= _NOISE_MULTIPLE * max(noise, 10 * _AGREEMENT)
                and (not wider or any(_apart(*(seen(again(r, w)) for r in (True, False))) <= _AGREEMENT for w in wider))
            ):
                raise PatchlensError(
                    f"The audit failed: replay and a plain forward pass differ by {_largest(ours, plain):.3g}, which "
                    f"rounding ({_largest(plain, truth):.3g}) does not explain. Use -M replay=false for plain passes."
                )
            if is_half(dtype) and noise > _MOST_NOISE:
                what = "logits" if is_logits else read.site
                raise PatchlensError(
                    f"In {str(dtype).removeprefix('torch.')}, rounding moves this model's {what} by up to "
                    f"{_largest(plain, truth):.3g}, and typically by {noise:.0%} of their spread. Its results would "
                    "be noise. Use -M dtype=float32."
                )
            self._errors[is_logits] = max(_largest(ours, truth), self._errors.get(is_logits, 0.0))

    def _reported(self, values: Tensor, is_logits: bool) -> Tensor:
        """What results are made of. An offset that all logits share, 1,000 on Pythia, changes none of them."""
        if not is_logits:
            return values.float()
        logits = self._unembed(values[:, -_LAST_POSITIONS:])
        return logits - logits.mean(-1, keepdim=True)


def _apart(ours: Tensor, right: Tensor) -> float:
    """NaN, which no bound admits, if either has overflowed."""
    return float((ours - right).norm() / (right.norm() + 1e-6))


def _largest(ours: Tensor, right: Tensor) -> float:
    return float((ours - right).abs().max())


def tolerance(dtype: torch.dtype) -> float:
    return {torch.bfloat16: 0.15, torch.float16: 0.03}.get(dtype, 3e-4)
