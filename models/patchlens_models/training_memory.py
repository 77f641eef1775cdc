"""Refuses a training that cannot fit, before it takes the memory."""

from typing import Any

import psutil  # type: ignore[import-untyped]
import torch

from patchlens import PatchlensError
from patchlens_models.descent import Data
from patchlens_models.steps import table_size

_USABLE_SHARE = 0.8
_HEADS = 4


def check_fits(recipe: dict[str, Any], data: Data, device: str) -> None:
    needed, limit = bytes_needed(recipe, data), _USABLE_SHARE * _memory_of(torch.device(device))
    if needed > limit:
        raise PatchlensError(
            f"This training needs about {needed / 2**30:,.1f} GiB, and the limit on {device} is {limit / 2**30:,.1f} "
            f"GiB ({_USABLE_SHARE:.0%} of its memory). Choose a smaller -P width or -P layers, or fewer -T rows."
        )


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return torch.mps.recommended_max_memory() if device.type == "mps" else int(psutil.virtual_memory().total)


def bytes_needed(recipe: dict[str, Any], data: Data) -> int:
    """An estimate of the peak: the model's state, and the larger of a step and a measurement on the test rows."""
    (vocabulary, outputs, context), width, layers = recipe["dimensions"], recipe["width"], recipe["layers"]
    parameters = 12 * layers * width**2 + (vocabulary + outputs + context) * width
    passes = []
    for split, (tokens, _) in data.items():
        rows, length = tokens.shape
        if cells := table_size(tokens, layers):
            per_row = 10 * width + 3 * _HEADS * cells
        else:
            kept_layers = layers if split == "train" else 0  # For the backward pass.
            per_row = length * ((1 + kept_layers) * (18 * width + 2 * _HEADS * length) + outputs)
        passes.append(rows * (per_row + 6 * outputs))  # The loss takes copies of the last logits in float64.
    copies = 4  # The weights, their gradients, and AdamW's two moments.
    return int(torch.float32.itemsize * (copies * parameters + max(passes)))
