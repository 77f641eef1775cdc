"""A model with random weights that are the same on every device."""

import os
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# By name, since transformers swaps these functions for its own while it initialises a model.
_FILLS = {"normal_", "uniform_", "kaiming_uniform_", "trunc_normal_"}
_FACTORIES = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like"}
_BLOCK = 2**20  # Numbers per generator. Changing it changes the weights.


def random_model(config: Any, device: str, **settings: Any) -> Any:
    """The model as transformers initialises it, built on its device."""
    from transformers import AutoModelForCausalLM

    with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(os.cpu_count()) as threads:
        torch.default_generator.manual_seed(0)
        with torch.device(device), _DrawnOnTheCpu(threads):
            return AutoModelForCausalLM.from_config(config, **settings)


class _DrawnOnTheCpu(TorchFunctionMode):
    """Each kind of device has a generator of its own, so all numbers come from the CPU's, one weight at a time."""

    def __init__(self, threads: Executor) -> None:
        super().__init__()
        self._threads = threads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in _FILLS:
            tensor, *rest = args or [kwargs.pop("tensor")]
            self._fill(tensor, lambda block, generator: func(block, *rest, **kwargs | {"generator": generator}))
            return tensor
        if name in _FACTORIES:
            device = kwargs.get("device") or (args[0].device if name.endswith("_like") else torch.get_default_device())
            return func(*args, **kwargs | {"device": "cpu"}).to(device)
        return func(*args, **kwargs)

    @torch.no_grad()
    def _fill(self, tensor: Tensor, fill: Callable[[Tensor, torch.Generator], Tensor]) -> None:
        """A generator is serial, so blocks of rows get one each, and are drawn side by side."""
        if tensor.is_meta or not tensor.numel():
            return
        rows = torch.atleast_1d(tensor.detach())
        blocks = rows.split(max(1, _BLOCK // rows[0].numel()))
        seeds = torch.randint(2**62, (len(blocks),), device="cpu").tolist()
        dtype = tensor.dtype

        def draw(shape: torch.Size, seed: int) -> Tensor:
            drawn = torch.empty(shape, dtype=torch.float32, device="cpu")
            return fill(drawn, torch.Generator().manual_seed(seed)).to(dtype)

        for block, drawn in zip(blocks, self._threads.map(draw, [b.shape for b in blocks], seeds), strict=True):
            block.copy_(drawn)
