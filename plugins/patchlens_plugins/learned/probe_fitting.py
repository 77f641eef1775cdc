"""Fits many probes at once. Features are [probe, example, feature], already scaled."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from patchlens import has_float64, linear

HIDDEN_WIDTHS = {"linear": (), "mlp": (128, 64, 32)}
_LARGE_PRODUCT = 2**22  # Multiply-adds.


class Scaling(NamedTuple):
    """To mean 0 and variance 1 in training. What does not vary there has an infinite spread, and so becomes 0."""

    mean: Tensor
    spread: Tensor

    def apply(self, x: Tensor) -> Tensor:
        return (x - self.mean).div_(self.spread).float()


class Layer(NamedTuple):
    weight: Tensor  # [probe, input, output]
    bias: Tensor  # [probe, 1, output]


class Fitted(NamedTuple):
    on_train: Tensor  # [labelling, probe, example]
    on_test: Tensor
    layers: list[Layer]  # For the first labelling.


def feature_scaling(train: Tensor) -> Scaling:
    """A feature that only rounding varies counts as constant."""
    mean, spread = train.mean(-2, keepdim=True), train.std(-2, keepdim=True, correction=0)
    return Scaling(mean, spread.where(spread > 1e-5 * mean.abs() + 1e-12, torch.inf))


def label_scaling(train: Tensor) -> Scaling:
    """For numbers in float64. Unlike features they are exact, so any difference counts, at any offset."""
    offsets = train - train[0]  # The spread of equal numbers is then exactly 0.
    spread = offsets.std(correction=0)
    return Scaling(train[0] + offsets.mean(), spread.where(spread > 0, torch.inf))


def count_weights(features: int, hidden: tuple[int, ...], classes: int) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise((features, *hidden, classes or 1)))


def least_squares(x: Tensor, targets: Tensor, test: Tensor, ridge: float) -> Fitted:
    """Ridge regression for [labelling, example] targets of mean 0."""
    device = x.device if has_float64(x.device) else "cpu"
    x64, y, test64 = (part.to(device).double() for part in (x, targets.T, test))
    dual = x.shape[1] < x.shape[2]
    gram = x64 @ x64.mT if dual else x64.mT @ x64
    gram.diagonal(dim1=1, dim2=2).add_(ridge * x.shape[1])
    weights = (
        x64.mT @ torch.linalg.solve(gram, y.expand(len(x), -1, -1)) if dual else torch.linalg.solve(gram, x64.mT @ y)
    )
    seen, unseen = ((side @ weights).permute(2, 0, 1).float().to(x.device) for side in (x64, test64))
    return Fitted(seen, unseen, [Layer(weights[..., :1], torch.zeros(len(x), 1, 1))])


def descend(
    x: Tensor,
    targets: Tensor,
    test: Tensor,
    *,
    classes: int,
    hidden: tuple[int, ...],
    epochs: int,
    rate: float,
    batch: int,
    seed: int,
) -> Fitted:
    """The same by Adam, for a ReLU network. With `classes`, the targets and predictions are class numbers.

    Every probe starts from the same weights and sees the same batches, so its result does not depend on its group.
    """
    generator, labellings = torch.Generator().manual_seed(seed), len(targets)
    layers = []
    for inputs, outputs in pairwise((x.shape[-1], *hidden, classes or 1)):
        start = (torch.rand(inputs + 1, outputs, generator=generator).to(x.device) * 2 - 1) / inputs**0.5
        layers.append([part.repeat(labellings, len(x), 1, 1).requires_grad_() for part in (start[:-1], start[-1:])])

    # The first layer is most of the work. So its weights are [probe, labelling * output, input], which makes one
    # product of each probe's labellings, and their gradient is found by hand, with the same fast product.
    (wide, first_bias), *rest = layers
    first = wide.detach().permute(1, 0, 3, 2).flatten(1, 2).contiguous()

    def finish(products: Tensor) -> Tensor:
        out: Tensor = products.unflatten(-1, (labellings, -1)).permute(2, 0, 1, 3) + first_bias
        for weight, bias in rest:
            out = out.relu() @ weight + bias
        return out

    optimizer = torch.optim.Adam([first, first_bias, *(part for layer in rest for part in layer)], rate, fused=True)
    with torch.enable_grad():
        for _ in range(epochs):
            for rows in torch.randperm(x.shape[1], generator=generator).to(x.device).split(batch):
                features, wanted = x.index_select(1, rows), targets[:, None, rows].expand(-1, len(x), -1)
                products = _products(features, first).requires_grad_()
                if classes:
                    loss = cross_entropy(finish(products).flatten(0, 2), wanted.flatten(), reduction="sum")
                else:
                    loss = mse_loss(finish(products)[..., 0], wanted, reduction="sum")
                optimizer.zero_grad()
                (loss / len(rows)).backward()
                assert products.grad is not None
                first.grad = _products(products.grad.mT, features.mT)
                optimizer.step()
    with torch.no_grad():
        predictions = (finish(_products(side, first)) for side in (x, test))
        seen, unseen = (out.argmax(-1) if classes else out[..., 0] for out in predictions)
    fitted = [Layer(weight[0], bias[0]) for weight, bias in rest]
    return Fitted(seen, unseen, [Layer(first.unflatten(1, (labellings, -1))[:, 0].mT, first_bias[0]), *fitted])


def _products(x: Tensor, weights: Tensor) -> Tensor:
    """`x @ weights.mT`. On a CPU, large matrices are faster one by one, and small ones in a batch."""
    if not x.is_cpu or x[0].numel() * weights.shape[1] < _LARGE_PRODUCT:
        return x @ weights.mT
    out = x.new_empty(*x.shape[:2], weights.shape[1])
    for probe, (rows, weight) in enumerate(zip(x, weights, strict=True)):
        out[probe] = linear(rows, weight)
    return out


def score(predicted: Tensor, true: Tensor, classes: int, counted: Tensor | None = None) -> Tensor:
    """Each probe's accuracy, or without `classes` its R². `counted` is [probe, example]. NaN if none counts."""
    weights = torch.ones_like(predicted, dtype=torch.float32) if counted is None else counted.float()

    def mean(values: Tensor) -> Tensor:
        return (values * weights).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)

    if classes:
        return mean(predicted == true)[:, 0]
    spread = mean((true - mean(true)).square())
    # The targets have unit variance in training. Far less than that is the rounding of equal numbers.
    return (1 - mean((predicted - true).square()) / spread.where(spread > 1e-10, torch.nan))[:, 0]


def accuracy_error(is_right: Tensor, counted: Tensor, groups: Tensor) -> Tensor:
    """The standard error of each probe's accuracy, by the jackknife that leaves out one group of examples at a time.

    It is the estimate that `intervals` makes in SQL, where no row per probe and example is stored. NaN for one group.
    """
    numbers, index = groups.unique(return_inverse=True)
    empty = torch.zeros(len(is_right), len(numbers), device=is_right.device)
    sizes = empty.index_add(1, index, counted.float())
    hits = empty.index_add(1, index, (is_right & counted).float())
    n, all_hits = sizes.sum(1, keepdim=True), hits.sum(1, keepdim=True)
    moves = (all_hits - hits) / (n - sizes) - all_hits / n
    count = (sizes > 0).sum(1)
    return (moves.square().sum(1) * (count - 1) / count).sqrt()
