"""Full-batch training of a small TransformerLens model."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from filelock import FileLock
from torch import Tensor
from torch.nn.functional import cross_entropy

from patchlens import PatchlensError, Results, Row, Run, Task, Trainer, View, option, required
from patchlens_models import checkpoints
from patchlens_models.borrowed import faster, overriding
from patchlens_models.steps import last_logits

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Data = dict[str, tuple[Tensor, Tensor]]


class Training(Row):
    """Loss and accuracy through training: at epochs 0, 1, 2, 5, 10, 20 and 50, every 100th, and each checkpoint."""

    epoch: int = required("Steps taken. Each is one pass over the training rows.")
    train_loss: float = required("Cross-entropy on the training rows.")
    train_accuracy: float = required("Share of training rows that are right.")
    test_loss: float = required("Cross-entropy on the held-out rows.")
    test_accuracy: float = required("Share of held-out rows that are right.")


class Toy(Trainer):
    """AdamW on the whole training set at once, for a transformer with 4 heads, ReLU and no norms.

    The defaults are the usual set-up for grokking.
    """

    epochs: int = option(5000, "Epochs in all.", ge=0)
    layers: int = option(1, "The model's depth.", ge=1)
    width: int = option(128, "The residual width. The MLP is four times as wide.", ge=4, multiple_of=4)
    learning_rate: float = option(1e-3, "AdamW's step size. Its betas are 0.9 and 0.98.", gt=0)
    weight_decay: float = option(1.0, "AdamW's weight decay.", ge=0)
    seed: int = option(999, "Seed of the initial weights.", ge=0)
    checkpoint_every: int = option(1000, "Epochs between checkpoints.", ge=1)

    tables = (Training,)
    views = (
        View(
            "training_summary",
            "Where each training run ended.",
            """SELECT *, max(test_accuracy) OVER (PARTITION BY run_id) AS best_test_accuracy FROM training
            QUALIFY epoch = max(epoch) OVER (PARTITION BY run_id)""",
        ),
    )
    headline = "SELECT * EXCLUDE (run_id) FROM training_summary WHERE run_id = $run"

    def _marks(self) -> list[int]:
        return [*range(0, self.epochs, self.checkpoint_every), self.epochs]

    def stages(self) -> int:
        return len(self._marks())

    def recipe(self, task: Task) -> dict[str, Any]:
        """All that decides the weights at a given epoch."""
        data = hashlib.sha256(b"".join(x.numpy().tobytes() for pair in _data(task).values() for x in pair)).hexdigest()
        options = self.model_dump(exclude={"epochs", "checkpoint_every"})
        return options | {"task": task.name, "data": data, "dimensions": list(task.dimensions() or ())}

    def is_trained(self, task: Task, out: Path) -> bool:
        recipe = self.recipe(task)
        if (out / checkpoints.RECIPE).is_file():
            stored = checkpoints.read_recipe(out)
            if changed := [key for key in recipe if stored.get(key) != recipe[key]]:
                raise PatchlensError(f"{out} holds a model trained with other {', '.join(changed)}. Use a new folder.")
        elif out.exists() and (not out.is_dir() or any(not path.name.startswith(".") for path in out.iterdir())):
            raise PatchlensError(f"{out} holds other files. Train into a new folder.")
        return self.epochs in checkpoints.epochs_in(out)

    def train(self, task: Task, out: Path, device: str) -> Iterator[Results]:
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / ".lock"):
            self.is_trained(task, out)
            checkpoints.write_recipe(out, recipe := self.recipe(task))
            training = None
            for start, end in pairwise([-1, *self._marks()]):
                if end not in (saved := checkpoints.epochs_in(out)):
                    training = training or Session(recipe, _data(task), device)
                    latest = max((epoch for epoch in saved if epoch < end), default=0)
                    if latest > training.epoch:
                        training.restore(checkpoints.read(out, latest))
                    training.advance(end)
                    checkpoints.write(out, end, training.state())
                curves = checkpoints.read(out, end)["curves"]
                yield [
                    Training.columns(**dict(zip(Training.model_fields, curves[curves[:, 0] > start].T, strict=True)))
                ]

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import panels

        curves = run.frame().filter(run.frame()["epoch"] > 0).sort("epoch")
        for panel, measure in zip(panels(figure, 2, (4.2, 3.2)), ("loss", "accuracy"), strict=True):
            for split in ("train", "test"):
                panel.plot(curves["epoch"], curves[f"{split}_{measure}"], label=split)
            panel.set(xscale="log", yscale="log" if measure == "loss" else "linear", xlabel="epoch", ylabel=measure)
            panel.legend()


def _data(task: Task) -> Data:
    examples = list(task.examples())
    sides = {split: [example for example in examples if example.split == split] for split in ("train", "test")}
    if task.dimensions() is None or not all(sides.values()) or len({len(example.prompt) for example in examples}) > 1:
        raise PatchlensError(
            f"The task {task.name} cannot be trained on. That needs token ids of one length, examples of both splits, "
            "and `dimensions`, as knapsack and modular have."
        )
    return {
        split: (torch.tensor([example.prompt for example in side]), torch.tensor([example.answer for example in side]))
        for split, side in sides.items()
    }


class Session:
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
            # In float32, losses below 1e-7 round away, and training that has reached them spikes.
            cross_entropy(logits().double(), labels).backward()
        self.optimizer.step()

    def _capture(self) -> None:
        """Record the step as a CUDA graph, once a few eager steps have made the optimizer's state."""
        self.optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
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
            logits = function().double()
            row += [float(cross_entropy(logits, labels)), float((logits.argmax(-1) == labels).double().mean())]
        self.curves.append(row)

    def state(self) -> dict[str, Tensor]:
        tensors = {f"model.{name}": tensor for name, tensor in self.bridge.state_dict().items()}
        for i, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"adam.{i}.{name}": tensor for name, tensor in state.items()}
        return tensors | {"curves": torch.tensor(self.curves, dtype=torch.float64)}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.bridge.load_state_dict(checkpoints.part(tensors, "model."))
        states = {i: state for i in range(len(self.parameters)) if (state := checkpoints.part(tensors, f"adam.{i}."))}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": states})
        self.curves = tensors["curves"].tolist()
        self.epoch = int(self.curves[-1][0])
        if self._step != self._eager_step:  # The graph refers to the state that was just replaced.
            self._step, self._until_capture = self._eager_step, 3
