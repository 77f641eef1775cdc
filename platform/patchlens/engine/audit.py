"""The audit: a few of replay's cells, computed again by plain forward passes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from patchlens.contracts.adapter import Adapter
from patchlens.engine.plan import Plan
from patchlens.errors import PatchlensError


def tolerance(dtype: torch.dtype) -> float:
    """How far two right answers may differ, as a share of the logits' size."""
    return {torch.bfloat16: 0.15, torch.float16: 0.03}.get(dtype, 3e-4)


class Audit:
    """Checks a run's first plan of each kind: with and without variants, reading logits or activations."""

    def __init__(self, adapter: Adapter, unembed: Callable[[Tensor], Tensor]) -> None:
        self.adapter, self._unembed = adapter, unembed
        self._due: set[tuple[bool, bool]] = set()
        self._errors: dict[bool, float] = {}
        self._is_first = False

    def start(self) -> None:
        self._due = {(variants, logits) for variants in (False, True) for logits in (False, True)}
        self._errors, self._is_first = {}, True

    @property
    def error(self) -> float | None:
        """The largest difference found, in the logits or, if none were read, in the activations."""
        return self._errors.get(True, self._errors.get(False))

    def would_repeat(self, plan: Plan) -> bool:
        """Whether a run begins with one pass over one prompt. Its audit would be all of it, so replay can be spared."""
        is_first, self._is_first = self._is_first, False
        return is_first and len(plan.prompts) == 1 and not plan.n_variants and not plan.steps

    def check(
        self,
        plan: Plan,
        examples: range,
        variants: range,
        outputs: Sequence[Tensor],
        run_plain: Callable[[Plan], list[Tensor]],
    ) -> None:
        """Recompute the first example's variant that changed most, and the last example's middle one."""
        last = self.adapter.n_layers - 1
        logits = [read.site == "resid_post" and list(read.layers) == [last] for read in plan.reads]
        if (bool(variants), any(logits)) not in self._due or not outputs[0].numel():
            return
        self._due -= {(bool(variants), any(logits)), (False, any(logits))}  # A variant stands on the base run.
        slots = {len(examples) - 1: len(variants) // 2 + 1 if variants else 0}
        if variants:
            slots[0] = int((outputs[0][0, 1:] - outputs[0][0, :1]).flatten(1).norm(dim=1).argmax()) + 1
        for e, slot in slots.items():
            one = plan.select([examples[e]], variants[slot - 1 : slot] if slot else range(0))
            one = replace(one, base=[*one.base, *one.patches], patches=(), n_variants=0)
            for is_logits, ours, plain in zip(logits, outputs, run_plain(one), strict=True):
                if plain.numel():
                    self._compare(ours[e, slot, :, -plain.shape[3] :][..., : plain.shape[-1]], plain[0, 0], is_logits)

    def _compare(self, ours: Tensor, plain: Tensor, is_logits: bool) -> None:
        if is_logits:
            ours, plain = self._unembed(torch.stack([ours[:, -8:], plain[:, -8:]]))
        check_finite([ours, plain])
        error, allowed = float((ours - plain).abs().max()), tolerance(self.adapter.dtype)
        self._errors[is_logits] = max(error, self._errors.get(is_logits, 0.0))
        if is_logits:
            wrong = error > allowed * float(plain.abs().max())
        else:  # Sharp attention magnifies rounding in single entries, so activations are compared as a whole.
            wrong = float((ours - plain).norm()) > allowed**0.5 * float(plain.norm()) + 1e-6
        if wrong:
            raise PatchlensError(
                f"The audit failed: replay and a plain forward pass differ by {error:.3g}, which is more than "
                f"{self.adapter.dtype} rounding explains. Use -M dtype=float32, or -M replay=false for plain passes."
            )


def check_finite(tensors: Sequence[Tensor]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise PatchlensError("The model's activations overflowed. Check the edits, or use -M dtype=float32.")
