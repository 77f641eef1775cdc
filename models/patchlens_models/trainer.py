"""Full-batch training of a small TransformerLens model."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from filelock import FileLock

from patchlens import PatchlensError, Results, Row, Run, Task, Trainer, View, option, required
from patchlens_models import checkpoints
from patchlens_models.descent import Data, Descent

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
                    training = training or Descent(recipe, _data(task), device)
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
