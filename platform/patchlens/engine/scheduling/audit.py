"""The audit: a few cells computed again, to tell a broken replay from rounding, and to measure that rounding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from patchlens.contracts.adapter import Adapter
from patchlens.engine.passes.precision import is_half, wider_than
from patchlens.engine.plan.plan import Plan
from patchlens.errors import PatchlensError

# (plan, whether by replay, the dtype to widen it to) -> its outputs, computed afresh.
Rerun = Callable[[Plan, bool, torch.dtype | None], list[Tensor]]

# Distances are root mean squares: of logits, or for activations as a share of their own size.
_AGREEMENT = 1e-4  # Below this, two passes agree. Above it, only wider arithmetic can tell why they do not.
_NOISE_MULTIPLE = 10  # Replay may lie this many times as far from the truth as the plain pass, since noise varies.
_LEAST_NOISE = 0.02  # One cell can round luckily, so no less than this is allowed for.
_MOST_NOISE = 0.25  # Past this, on average, rounding and not the model decides the results.
_NOISE_PROMPTS, _NOISE_TOKENS = 16, 1024  # The most on which the noise of half precision is measured.
_LIKELY_TOKENS = 256  # Results are about these. The logits of tokens that never occur can lie thousands lower.
_LAST_POSITIONS = 8  # The logits of no more positions than these are compared.


class _Cell:
    """One example under one variant or none, computed again in each way that is asked for."""

    def __init__(self, plan: Plan, rerun: Rerun) -> None:
        self.plan, self._rerun = plan, rerun
        self._found: dict[tuple[bool, torch.dtype | None], list[Tensor]] = {}

    def again(self, replay: bool, dtype: torch.dtype | None) -> list[Tensor]:
        if (replay, dtype) not in self._found:
            plan = self.plan
            if not replay:  # It needs no base run beside the variant.
                plan = replace(plan, base=[*plan.base, *plan.patches], patches=(), n_variants=0)
            self._found[replay, dtype] = [output[0, -1] for output in self._rerun(plan, replay, dtype)]
        return self._found[replay, dtype]


class _Gauge:
    """Measures one read of one cell: as activations or, with `unembed`, as the likely tokens' centred logits."""

    def __init__(self, plan: Plan, number: int, unembed: Callable[[Tensor], Tensor] | None) -> None:
        self._number, self._unembed, self._read = number, unembed, plan.reads[number]
        self._keys = len(plan.tokens[0]) if self._read.site == "pattern" else None
        self._likely: Tensor | None = None

    def __call__(self, outputs: Sequence[Tensor]) -> Tensor:
        values = outputs[self._number][:, -self._read.width :][..., : self._keys].float()
        if self._unembed is None:
            return values
        logits = self._unembed(values[:, -_LAST_POSITIONS:])
        if self._likely is None:
            self._likely = logits.topk(min(_LIKELY_TOKENS, logits.shape[-1])).indices
        logits = logits.gather(-1, self._likely)
        return logits - logits.mean(-1, keepdim=True)  # An offset that all share, 1,000 on Pythia, changes no result.

    def distance(self, ours: Tensor, right: Tensor) -> float:
        """NaN, which no bound admits, if either has overflowed."""
        size = ours.numel() ** 0.5 if self._unembed else float(right.norm()) + 1e-6
        return float((ours - right).norm()) / size


class Audit:
    """Checks a run's first plan of each kind: with and without variants, reading logits or activations."""

    def __init__(self, adapter: Adapter, unembed: Callable[[Tensor], Tensor], rerun: Rerun) -> None:
        self.adapter, self._unembed, self._rerun = adapter, unembed, rerun
        self._due: set[tuple[bool, bool]] = set()
        self._errors: dict[bool, float] = {}
        self._noise_is_due = False
        self._is_first = False

    def start(self) -> None:
        self._due = {(variants, logits) for variants in (False, True) for logits in (False, True)}
        self._errors, self._is_first, self._noise_is_due = {}, True, is_half(self.adapter.dtype)

    @property
    def error(self) -> float | None:
        """The largest difference found, in the centred logits or, if none were read, in the activations."""
        return self._errors.get(True, self._errors.get(False))

    def would_repeat(self, plan: Plan) -> bool:
        """Whether a run begins with one pass over one prompt. Its audit would be all of it, so replay can be spared."""
        is_first, self._is_first = self._is_first, False
        return is_first and len(plan.prompts) == 1 and not plan.n_variants

    def check(self, plan: Plan, examples: range, variants: range, outputs: Sequence[Tensor], replay: bool) -> None:
        """Look at a block of a plan, if anything is due."""
        if replay:
            self._check_replay(plan, examples, variants, outputs)
        if self._noise_is_due:
            self._noise_is_due = False
            self._measure_noise(plan)

    def _check_replay(self, plan: Plan, examples: range, variants: range, outputs: Sequence[Tensor]) -> None:
        """Recompute the first example's variant that changed most, and the last example's middle one."""
        last = self.adapter.n_layers - 1
        are_logits = [read.site == "resid_post" and list(read.layers) == [last] for read in plan.reads]
        kind = bool(variants), any(are_logits)
        if kind not in self._due or not outputs or not outputs[0].numel():
            return
        self._due -= {kind, (False, any(are_logits))}  # A variant stands on the base run.
        slots = {len(examples) - 1: len(variants) // 2 + 1 if variants else 0}
        if variants:
            slots[0] = int((outputs[0][0, 1:] - outputs[0][0, :1]).flatten(1).norm(dim=1).argmax()) + 1
        for e, slot in slots.items():
            one = plan.select([examples[e]], variants[slot - 1 : slot] if slot else range(0))
            cell = _Cell(one, self._rerun)
            for number, (read, is_logits) in enumerate(zip(one.reads, are_logits, strict=True)):
                if read.width:
                    gauge = _Gauge(one, number, self._unembed if is_logits else None)
                    error = self._judge(cell, gauge, gauge([output[e, slot] for output in outputs]))
                    self._errors[is_logits] = max(error, self._errors.get(is_logits, 0.0))

    def _judge(self, cell: _Cell, gauge: _Gauge, ours: Tensor) -> float:
        """Refuse a wrong replay. Returns the largest error."""
        wider, plain = wider_than(self.adapter.dtype, self.adapter.device), gauge(cell.again(False, None))
        if gauge.distance(ours, plain) <= _AGREEMENT:
            return _largest(ours, plain)
        truth = gauge(cell.again(False, wider[0])) if wider else plain
        if not gauge.distance(ours, truth) <= max(_NOISE_MULTIPLE * gauge.distance(plain, truth), _LEAST_NOISE):
            raise _failure(ours, plain, f"while rounding moves them by {_largest(plain, truth):.3g}")
        _check_widely(cell, gauge, wider)
        return _largest(ours, truth)

    def _measure_noise(self, plan: Plan) -> None:
        """In half precision: how far rounding moves the unedited model's logits, whatever the run reads."""
        distinct = list({prompt.tokens: prompt for prompt in plan.prompts}.items())
        count = max(1, min(_NOISE_PROMPTS, _NOISE_TOKENS // max(len(tokens) for tokens, _ in distinct)))
        tokens, prompts = zip(*distinct[:: -(-len(distinct) // count)], strict=True)
        sample = Plan(prompts, tokens).reading_logits(self.adapter, [[len(row) - 1] for row in tokens])
        gauge = _Gauge(sample, 0, self._unembed)
        truth, rounded = (gauge([self._rerun(sample, False, dtype)[0][:, 0, 0]]) for dtype in (torch.float32, None))
        self._errors[True] = max(_largest(rounded, truth), self._errors.get(True, 0.0))
        if not fmean(map(gauge.distance, rounded, truth)) <= _MOST_NOISE:
            raise PatchlensError(
                f"In {_name(self.adapter.dtype)}, rounding moves this model's logits by up to {self.error:.3g}, so "
                "its results would be noise. Use -M dtype=float32."
            )


def _check_widely(cell: _Cell, gauge: _Gauge, dtypes: Sequence[torch.dtype]) -> None:
    """Rounding fades as the arithmetic widens, and a fault does not."""
    for dtype in dtypes:
        ours, plain = gauge(cell.again(True, dtype)), gauge(cell.again(False, dtype))
        if gauge.distance(ours, plain) <= _AGREEMENT:
            return
    if dtypes:
        raise _failure(ours, plain, f"even in {_name(dtype)}")


def _failure(ours: Tensor, plain: Tensor, why_not_rounding: str) -> PatchlensError:
    return PatchlensError(
        f"The audit failed: replay and a plain forward pass differ by {_largest(ours, plain):.3g}, "
        f"{why_not_rounding}. Use -M replay=false for plain passes."
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _largest(ours: Tensor, right: Tensor) -> float:
    return float((ours - right).abs().max())
