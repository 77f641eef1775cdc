"""How much the engine holds at once. Every batch and block gets its size from here."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod

import torch

from patchlens.contracts.adapter import Adapter
from patchlens.errors import PatchlensError

_CPU_BYTES = 2**29  # A CPU has more, but larger batches only fall out of its cache.
_CPU_TOKENS = 2048
_ACCELERATOR_TOKENS = 32768
_SMALLEST_SHARE = 2**-15
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "not enough memory")  # As CUDA, MPS, Linux and Windows say it.


def free_bytes(device: torch.device) -> int | None:
    """What torch may still allocate on an accelerator. None for a CPU."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return None


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error).lower() for words in _OUT_OF_MEMORY)


@contextmanager
def explaining_memory(doing: str, advice: str) -> Iterator[None]:
    """For work that cannot be cut smaller: running out of memory becomes an error that says what to do."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        # The allocator's own words say how much was asked for, and how much there is.
        raise PatchlensError(f"Out of memory while {doing}. {advice}\n{error}".strip()) from error


class Budget:
    """For one model: half the free memory of its fullest device, or a fixed amount on a CPU."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._devices = {parameter.device for parameter in adapter.module.parameters()}
        self._share = 1.0
        self.most_tokens: int | None = None  # Set it to cap a batch.

    def halve(self) -> bool:
        """After running out of memory. False if batches cannot get any smaller."""
        self._share /= 2
        return self._share >= _SMALLEST_SHARE

    def restore(self) -> None:
        """What was too large for one call says nothing about the next."""
        self._share = 1.0

    def refusal(self) -> PatchlensError:
        """For an example that does not fit by itself. Call it once the failed attempt's tensors are gone."""
        free = {device: found for device in self._devices if (found := free_bytes(device)) is not None}
        limit = ""
        if free:
            fullest = min(free, key=free.__getitem__)
            limit = f": the limit is the {free[fullest] / 2**30:.1f} GiB that are free on {fullest}"
        return PatchlensError(
            f"Out of memory, even with one example at a time{limit}. Use shorter prompts, -M dtype=bfloat16, "
            "or -M device_map=auto on several GPUs."
        )

    @property
    def bytes(self) -> int:
        """For what one batch keeps until it is done: a graph for gradients, or the keys of what it generates."""
        free = [found // 2 for found in map(free_bytes, self._devices) if found is not None]
        return int(min(free, default=_CPU_BYTES) * self._share)

    @property
    def floats(self) -> int:
        """How many float32 numbers a block of results may hold."""
        return max(1, min(self.bytes // 16, 2**27))

    @property
    def logit_rows(self) -> int:
        """How many vectors to unembed at a time."""
        floats = 2**23 if self.adapter.device.type == "cpu" else 2**26
        return max(1, floats // self.adapter.head.out_features)

    def floats_of(self, site: str, keys: int) -> int:
        """The size of a site at one token and layer."""
        return prod(self.adapter.sites[site].shape) * (keys if site == "pattern" else 1)

    def batch_tokens(self, sites: Iterable[str], keys: int) -> int:
        """How many tokens go through a layer at once, in a pass that taps some sites."""
        if self.adapter.device.type == "cpu":
            tokens = int(_CPU_TOKENS * self._share)
        else:
            live = {"resid_pre", "pattern", "mlp_post", *sites} & self.adapter.sites.keys()
            floats = 6 * sum(self.floats_of(site, keys) for site in live) + self.adapter.n_layers * self._width
            tokens = min(self.bytes // (floats * self.adapter.dtype.itemsize), _ACCELERATOR_TOKENS)
        return max(1, min(tokens, self.most_tokens or tokens))

    def key_bytes(self, tokens: int) -> int:
        """The keys and values of some tokens, at every layer."""
        width = self.floats_of("k", 1) if "k" in self.adapter.sites else self._width
        return tokens * self.adapter.n_layers * 2 * width * self.adapter.dtype.itemsize

    def graph_bytes(self, tokens: int, sites: Iterable[str], keys: int) -> int:
        """What a backward pass over some tokens needs, with the activations and gradients of some sites."""
        neurons = self.floats_of("mlp_post", 1) if "mlp_post" in self.adapter.sites else 4 * self._width
        saved = (10 * self._width + 3 * neurons) * self.adapter.dtype.itemsize
        return tokens * self.adapter.n_layers * (saved + 16 * sum(self.floats_of(site, keys) for site in sites))

    @property
    def _width(self) -> int:
        return self.adapter.head.in_features
