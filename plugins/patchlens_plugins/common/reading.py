"""Reads that would be too large at once."""

from collections.abc import Callable, Iterator, Sequence
from math import prod

from torch import Tensor

from patchlens import Edit, Model, Prompt, Read

_FLOATS_AT_ONCE = 2**24


def read_in_parts(
    model: Model,
    prompts: Sequence[Prompt],
    positions: Sequence[Sequence[int]],
    sites: Sequence[str],
    edits: Callable[[Model, Sequence[Prompt]], list[Edit]],
    layers: Sequence[int] = (),
) -> Iterator[tuple[list[int], list[Sequence[int]], list[Tensor]]]:
    """Yield examples, the same number of positions for each, and per site their [example, layer, position, ...]."""
    keys = max(len(prompt.tokens) for prompt in prompts)
    floats = sum(
        len(model.layers(s, layers)) * prod(model.site(s).shape) * (keys if s == "pattern" else 1) for s in sites
    )
    most = max(1, _FLOATS_AT_ONCE // floats)
    parts = [(e, at[start : start + most]) for e, at in enumerate(positions) for start in range(0, len(at), most)]
    parts.sort(key=lambda part: -len(part[1]))
    while parts:
        count = max(1, most // len(parts[0][1]))
        batch, parts = parts[:count], parts[count:]
        chosen, at = [prompts[e] for e, _ in batch], [indices for _, indices in batch]
        found = model.read_many(
            chosen, [Read(site, at, model.layers(site, layers)) for site in sites], edits(model, chosen)
        )
        start = 0
        for end in range(1, len(batch) + 1):
            if end == len(batch) or len(at[end]) != len(at[start]):
                values = [one.values[start:end, :, -len(at[start]) :] for one in found]
                yield [e for e, _ in batch[start:end]], at[start:end], values
                start = end
