"""The training loop."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from patchlens import PatchlensError
from patchlens_models import checkpoints
from patchlens_models.borrowed import faster, overriding
from patchlens_models.steps import last_logits

Data = dict[str, tuple[Tensor, Tensor]]


class Diverged(PatchlensError):
    def __init__(self, epoch: int) -> None:
        super().__init__(
            f"The training diverged: by epoch {epoch} its numbers were no longer finite. "
            "Lower -P learning_rate or -P weight_decay, and run it again."
        )


def loss_in_float64(logits: Tensor, labels: Tensor) -> Tensor:
    """In float32, cross-entropy below 1e-7 rounds away, and training that has reached it spikes."""
    return cross_entropy(logits.double(), labels)


def loss_in_float32(logits: Tensor, labels: Tensor) -> Tensor:
    """For a device that may lack float64: log(1 + the odds against the label), in which small odds survive."""
    labels = labels[:, None]
    others = logits.scatter(1, labels, torch.finfo(logits.dtype).min).logsumexp(1, keepdim=True)
    return softplus(others - logits.gather(1, labels)).mean()


class Descent:
    """A model in training, with its optimizer and curves."""

    def __init__(self, recipe: dict[str, Any], data: Data, device: str) -> None:
        self.bridge = checkpoints.build(recipe, device)
        self.parameters = list(self.bridge.parameters())
        self.sides = [(last_logits(self.bridge, x.to(device)), y.to(device)) for x, y in data.values()]
        self.on_cuda = self.parameters[0].is_cuda
        self.optimizer = torch.optim.AdamW(
            self.parameters,
            recipe["learning_rate"],
            betas=(0.9, 0.98),
            weight_decay=recipe["weight_decay"],
            fused=True,
            capturable=self.on_cuda,
        )
        self._loss = loss_in_float64 if self.parameters[0].is_cpu or self.on_cuda else loss_in_float32
        self.epoch, self.curves = 0, list[list[float]]()
        self._step: Callable[[], None] = self._eager_step
        self._until_capture = 3 if self.on_cuda and recipe["layers"] == 1 else -1
        self._measure()

    def advance(self, end: int) -> None:
        torch.set_flush_denormal(True)
        try:
            with overriding(faster(self.bridge.original_model, training=True)):
                while self.epoch < end:
                    if self._until_capture == 0:
                        self._capture()
                    self._step()
                    self.epoch, self._until_capture = self.epoch + 1, self._until_capture - 1
                    if self.epoch % 100 == 0:
                        self._flush()
                    if self.epoch % 100 == 0 or self.epoch in (1, 2, 5, 10, 20, 50, end):
                        self._measure()
        finally:
            torch.set_flush_denormal(False)

    def _eager_step(self) -> None:
        logits, labels = self.sides[0]
        self.optimizer.zero_grad()
        with torch.enable_grad():
            self._loss(logits(), labels).backward()
        self.optimizer.step()

    def _capture(self) -> None:
        """Record the step as a CUDA graph, once a few eager steps have made the optimizer's state."""
        self.optimizer.zero_grad()
        device = self.parameters[0].device
        with torch.cuda.device(device):
            graph = torch.cuda.CUDAGraph()
            # torch's own stream for captures stays on the first device that it saw, and records nothing of another's.
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
                self._eager_step()
        self._step = graph.replay

    @torch.no_grad()
    def _flush(self) -> None:
        """Zero what decay has made negligible. Denormals are slow, and `set_flush_denormal` reaches one thread only."""
        for parameter, state in self.optimizer.state.items():
            for tensor, least in ((parameter, 1e-15), (state["exp_avg"], 1e-25), (state["exp_avg_sq"], 1e-35)):
                tensor.masked_fill_(tensor.abs() < least, 0)

    @torch.no_grad()
    def _measure(self) -> None:
        row: list[float] = [self.epoch]
        for function, labels in self.sides:
            logits = function()
            row += [float(self._loss(logits, labels)), int((logits.argmax(-1) == labels).sum()) / len(labels)]
        if not all(map(math.isfinite, row)):
            raise Diverged(self.epoch)
        self.curves.append(row)

    def state(self) -> dict[str, Tensor]:
        tensors = {f"model.{name}": tensor for name, tensor in self.bridge.state_dict().items()}
        for i, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"adam.{i}.{name}": tensor for name, tensor in state.items()}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise Diverged(self.epoch)
        return tensors | {"curves": torch.tensor(self.curves, dtype=torch.float64)}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.bridge.load_state_dict(checkpoints.part(tensors, "model."))
        states = {i: state for i in range(len(self.parameters)) if (state := checkpoints.part(tensors, f"adam.{i}."))}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": states})
        self.curves = tensors["curves"].tolist()
        self.epoch = int(self.curves[-1][0])
        if self._step != self._eager_step:  # The graph refers to the state that was just replaced.
            self._step, self._until_capture = self._eager_step, 3
