"""The weights that a module really applies, which for a LoRA or a quantised layer are not its `weight`.

They are found by running the module on unit vectors. That holds for every kind of adapter, however many are active,
and it changes nothing in the module.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from patchlens_models.borrowed import faster, overriding
from patchlens_models.offloading import is_offloaded, weight_of

# Long unit vectors keep a large bias from rounding the weights away in half precision. A power of two scales exactly.
_LENGTH = 256


def is_plain(module: Any) -> bool:
    """Whether the module's `weight` is what it applies. A weight that is offloaded to disk is not there to be read."""
    return type(module) in (nn.Linear, Conv1D) and not is_offloaded(module)


def _innermost(module: nn.Module) -> Any:
    """The layer that an adapter wraps, which comes before the adapter's own layers."""
    return next((part for part in module.modules() if isinstance(part, nn.Linear | Conv1D | nn.Embedding)), module)


def in_features(module: nn.Module) -> int:
    layer = _innermost(module)
    return int(layer.nx if isinstance(layer, Conv1D) else layer.in_features)


@torch.no_grad()
def apply(module: nn.Module, x: Tensor) -> Tensor:
    """The module on [row, ...], without dropout and without the hooks of a pass that may be under way."""
    with overriding(faster(module)):
        out: Tensor = module.forward(x[None])[0]
    return out


def bias_of(module: Any, like: Tensor) -> Tensor:
    """A projection's bias, or zeros. `like` is an input of the module, for its dtype and device."""
    if not is_plain(module):
        return apply(module, like.new_zeros(1, in_features(module)))[0]
    if module.bias is None:
        return like.new_zeros(module.out_features)
    bias: Tensor = module.bias.detach()
    return bias


def matrix_of(module: Any, like: Tensor) -> Tensor:
    """A projection's weight as [in, out]. GPT-2's Conv1D already keeps it so."""
    if is_plain(module):
        weight: Tensor = module.weight.detach()
        return weight if isinstance(module, Conv1D) else weight.T
    units = torch.eye(in_features(module), dtype=like.dtype, device=like.device) * _LENGTH
    return (apply(module, units) - bias_of(module, like)) / _LENGTH


def input_for(module: nn.Module, dtype: torch.dtype) -> Tensor:
    """Stands for an input of the module where no pass is under way."""
    device = next(module.parameters()).device
    return torch.empty(0, dtype=dtype, device="cpu" if device.type == "meta" else device)


class MergedHead:
    """An unembedding of any make as a plain `nn.Linear`, which follows the module when its adapters change."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._probe = torch.randn(1, in_features(module), generator=torch.Generator().manual_seed(0))
        self._known: tuple[Tensor, nn.Linear] | None = None  # The module's answer to the probe, and what it was then.

    def current(self, dtype: torch.dtype) -> nn.Linear:
        like = input_for(self._module, dtype)
        answer = apply(self._module, self._probe.to(like))
        known = self._known
        if known and (known[0].dtype, known[0].device) == (answer.dtype, answer.device) and known[0].equal(answer):
            return known[1]
        weight = matrix_of(self._module, like).T.contiguous()
        head = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        head.weight = nn.Parameter(weight, requires_grad=False)
        head.bias = nn.Parameter(bias_of(self._module, like), requires_grad=False)
        self._known = answer, head
        return head


class Weights(Mapping[str, Tensor]):
    """A model's weights under the names that the merged, unquantised model has. Each is made when it is asked for."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._makers: dict[str, Callable[[], Tensor]] = {name: p.detach for name, p in model.named_parameters()}
        modules = {"W_E": model.get_input_embeddings(), "W_U": model.get_output_embeddings()}
        for name, module in model.named_modules():
            if is_offloaded(module):
                own = dict(module.named_parameters(recurse=False))
                self._makers |= {f"{name}.{part}": partial(weight_of, module, part) for part in own}
            # The attributes are those of an adapter, of a layer that was trained whole, and of a 4-bit layer.
            is_wrapped = any(hasattr(module, mark) for mark in ("base_layer", "original_module", "quant_state"))
            if is_wrapped and hasattr(module, "weight"):
                modules[f"{name}.weight"] = module
        self._makers |= {name: partial(_merged_weight, module, dtype) for name, module in modules.items()}

    def __getitem__(self, name: str) -> Tensor:
        return self._makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


def _merged_weight(module: Any, dtype: torch.dtype) -> Tensor:
    layer, like = _innermost(module), input_for(module, dtype)
    if isinstance(layer, nn.Linear | Conv1D):
        matrix = matrix_of(module, like)
        return matrix if isinstance(layer, Conv1D) else matrix.T
    if layer is module:
        return weight_of(module, "weight")
    rows = apply(module, torch.arange(layer.num_embeddings, device=like.device))
    scale: Tensor | float = getattr(layer, "embed_scale", 1.0)  # Gemma's embedding multiplies its rows.
    return (rows / scale).to(rows.dtype)
