"""Probes as saved tensors. The scaling is folded in, so a probe takes activations as the model has them."""

from collections.abc import Iterator, Sequence
from urllib.parse import quote

from torch import Tensor

from patchlens import Saved
from patchlens_plugins.learned.probe_features import Place
from patchlens_plugins.learned.probe_fitting import Layer, Scaling


def probe_name(subset: str | None, tag: str, probe: str, place: Place) -> str:
    """Such as `region/linear/3`, or in full `SUBSET/TAG/PROBE/LAYER.HEAD@TOKEN`."""
    head = "" if place.head is None else f".{place.head}"
    token = "" if place.token_index is None else f"@{place.token_index}"
    words = [_escaped(word) for word in (subset, tag, probe) if word is not None]
    return "/".join([*words, f"{place.layer}{head}{token}"])


def _escaped(word: str) -> str:
    """A colon would end the run's name in `RUN:name`, and a slash could make two names one."""
    return "".join(quote(letter, safe="") if letter in "%/:" else letter for letter in word)


def saved_probes(
    names: Sequence[str], layers: Sequence[Layer], features: Scaling, labels: Scaling | None
) -> Iterator[Saved]:
    """`NAME/weight` and `NAME/bias` as in `torch.nn.Linear`, or for an MLP `NAME/weight0` and so on.

    With `labels`, the output is a number in the label's own unit. Its bias is in float64, for labels such as times.
    """
    weights, biases = [_wide(layer.weight) for layer in layers], [_wide(layer.bias) for layer in layers]
    weights[0] = weights[0] / _wide(features.spread).mT
    biases[0] = biases[0] - _wide(features.mean) @ weights[0]
    if labels:
        unit = labels.spread.nan_to_num(posinf=0)  # Infinite if all labels in training are equal.
        weights[-1], biases[-1] = weights[-1] * unit, biases[-1] * unit + labels.mean
    for depth, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        number = depth if len(layers) > 1 else ""
        bias = bias if labels and depth == len(layers) - 1 else bias.float()
        for name, own_weight, own_bias in zip(names, weight.float().mT, bias[:, 0], strict=True):
            yield Saved(f"{name}/weight{number}", own_weight)
            yield Saved(f"{name}/bias{number}", own_bias)


def _wide(x: Tensor) -> Tensor:
    return x.detach().cpu().double()
