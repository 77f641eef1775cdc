"""The one pass from which the checks of an adapter take their numbers, and how closely those must agree."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from patchlens.contracts.adapter import Adapter
from patchlens.engine.budget import is_out_of_memory
from patchlens.engine.passes.precision import Widened, is_half
from patchlens.engine.passes.tap import Tap

_TOLERANCE = 3e-4  # In float32, as a share of each vector's length.


class Sample:
    """Every site on two random prompts, which share their first token alone.

    A model in half precision is run in float32, so that rounding can hide as little as it does there.
    """

    logits: Tensor
    observed: Mapping[str, Sequence[Tensor]]

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        generator = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(adapter.vocabulary, (2, min(adapter.context, 7)), generator=generator)
        self.tokens[1, 0] = self.tokens[0, 0]
        self.tolerance = max(_TOLERANCE, 30 * _rounding_of_products(adapter.device))
        self.activations: dict[tuple[str, int], Tensor | None] = {}
        self.errors: dict[str, str] = {}  # Of the sites that cannot be read.
        self._widened = is_half(adapter.dtype)

    def take(self) -> None:
        """Run the pass. It raises only if the model cannot run at all."""
        sites = list(self.adapter.sites)
        if not self._error_with(sites):
            return
        if self._widened and self._error_with([]):  # Some kernels exist in half precision alone.
            self._widened = False
            self.tolerance = max(self.tolerance, 8 * torch.finfo(self.adapter.dtype).eps)
        self._run([])
        self.errors = {site: error for site in sites if (error := self._error_with([site]))}
        self._run(site for site in sites if site not in self.errors)

    def precision(self) -> AbstractContextManager[object]:
        return Widened(torch.float32) if self._widened else nullcontext()

    def layers(self, site: str) -> list[Tensor | None]:
        return [x for (name, _), x in self.activations.items() if name == site]

    def __getitem__(self, site: str) -> Tensor:
        """[layer, example, position, *site.shape]."""
        return self.stacked(x for x in self.layers(site) if x is not None)

    def stacked(self, layers: Iterable[Tensor]) -> Tensor:
        return torch.stack([x.float().to(self.adapter.device) for x in layers])

    def differs(self, ours: Tensor, theirs: Tensor) -> str | None:
        """How the worst vector along the last axis is off, if by more than rounding."""
        if ours.shape != theirs.shape:
            return f"the shapes are {list(ours.shape)} and {list(theirs.shape)}"
        theirs = theirs.float().to(ours.device)
        error, length = (ours - theirs).norm(dim=-1), theirs.norm(dim=-1)
        wrong = ~(error <= self.tolerance * length) & length.isfinite()
        return f"differs by {float((error / length)[wrong].max()):.2%}" if wrong.any() else None

    def _error_with(self, sites: Iterable[str]) -> str | None:
        try:
            self._run(sites)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"{type(error).__name__}: {error}"
        return None

    def _run(self, sites: Iterable[str]) -> None:
        adapter, tap = self.adapter, Tap(self.adapter)
        for site in sites:
            tap.watched |= {(site, layer): None for layer in range(1 if site == "embed" else adapter.n_layers)}
        with self.precision(), torch.no_grad(), adapter.active(), adapter.observing() as self.observed:
            self.logits = adapter.forward(self.tokens.to(adapter.device), tap)
        self.activations = tap.watched


def _rounding_of_products(device: torch.device) -> float:
    """The relative error of a float32 matrix product, which torch's settings can make a thousand times larger."""
    x, weight = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    exact = x.double() @ weight.double().T
    found = torch.nn.functional.linear(x.to(device), weight.to(device)).cpu().double()
    return float((found - exact).norm() / exact.norm())
