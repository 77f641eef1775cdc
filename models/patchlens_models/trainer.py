"""Full-batch training of a small TransformerLens model."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from filelock import FileLock
from pydantic import model_validator

from patchlens import PatchlensError, Results, Row, Run, Task, Trainer, View, option, required
from patchlens_models import checkpoints
from patchlens_models.descent import Data, Descent, Diverged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_EPOCHS, MAX_LAYERS, MAX_WIDTH = 10_000_000, 256, 8192
_MAX_CHECKPOINTS = 10_000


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

    epochs: int = option(5000, "Epochs in all.", ge=0, le=MAX_EPOCHS)
    layers: int = option(1, "The model's depth.", ge=1, le=MAX_LAYERS)
    width: int = option(128, "The residual width. The MLP is four times as wide.", ge=4, le=MAX_WIDTH, multiple_of=4)
    learning_rate: float = option(1e-3, "AdamW's step size. Its betas are 0.9 and 0.98.", gt=0)
    weight_decay: float = option(1.0, "AdamW's weight decay.", ge=0)
    seed: int = option(999, "Seed of the initial weights.", ge=0, lt=2**64)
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

    @model_validator(mode="after")
    def _few_enough_checkpoints(self) -> Self:
        if self.epochs > _MAX_CHECKPOINTS * self.checkpoint_every:
            raise ValueError(
                f"this would write {self.epochs // self.checkpoint_every:,} checkpoints, and the limit is "
                f"{_MAX_CHECKPOINTS:,}. Raise checkpoint_every"
            )
        return self

    def _marks(self) -> list[int]:
        return [*range(0, self.epochs, self.checkpoint_every), self.epochs]

    def stages(self) -> int:
        return len(self._marks())

    def recipe(self, task: Task) -> dict[str, Any]:
        """All that decides the weights at a given epoch."""
        return self._recipe(task, _data(task))

    def _recipe(self, task: Task, data: Data) -> dict[str, Any]:
        digest = hashlib.sha256(b"".join(x.numpy().tobytes() for pair in data.values() for x in pair)).hexdigest()
        options = self.model_dump(exclude={"epochs", "checkpoint_every"})
        return options | {"task": task.name, "data": digest, "dimensions": list(task.dimensions() or ())}

    def is_trained(self, task: Task, out: Path) -> bool:
        return _continues(out, self.recipe(task)) and self.epochs in checkpoints.epochs_in(out)

    def train(self, task: Task, out: Path, device: str) -> Iterator[Results]:
        from patchlens_models.training_memory import check_fits

        data = _data(task)
        recipe = self._recipe(task, data)
        check_fits(recipe, data, device)
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / ".lock"):
            if not _continues(out, recipe):
                checkpoints.set_aside(out)
                (out / checkpoints.FAILED).touch()  # Set beforehand, since a process that is killed cannot set it.
                checkpoints.write_recipe(out, recipe)
            try:
                yield from self._stages(recipe, data, out, device)
            except Diverged:
                (out / checkpoints.FAILED).touch()
                raise
            except torch.OutOfMemoryError:
                raise PatchlensError(
                    f"The training ran out of memory on {device}. Choose a smaller -P width or fewer -T rows."
                ) from None

    def _stages(self, recipe: dict[str, Any], data: Data, out: Path, device: str) -> Iterator[Results]:
        training = None
        for start, end in pairwise([-1, *self._marks()]):
            if end not in (saved := checkpoints.epochs_in(out)):
                training = training or Descent(recipe, data, device)
                latest = max((epoch for epoch in saved if epoch < end), default=0)
                if latest > training.epoch:
                    training.restore(checkpoints.read(out, latest))
                training.advance(end)
                checkpoints.write(out, end, training.state())
            curves = checkpoints.read(out, end)["curves"]
            if not curves.isfinite().all():
                raise Diverged(end)
            if end > 0 or self.epochs == 0:
                (out / checkpoints.FAILED).unlink(missing_ok=True)
            yield [Training.columns(**dict(zip(Training.model_fields, curves[curves[:, 0] > start].T, strict=True)))]

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import panels

        curves = run.frame().filter(run.frame()["epoch"] > 0).sort("epoch")
        for panel, measure in zip(panels(figure, 2, (4.2, 3.2)), ("loss", "accuracy"), strict=True):
            for split in ("train", "test"):
                panel.plot(curves["epoch"], curves[f"{split}_{measure}"], label=split)
            panel.set(xscale="log", yscale="log" if measure == "loss" else "linear", xlabel="epoch", ylabel=measure)
            panel.legend()


def _continues(out: Path, recipe: dict[str, Any]) -> bool:
    """Whether the folder holds a training with this recipe. If not, it must be empty, or hold one that failed."""
    if not (out / checkpoints.RECIPE).is_file():
        if out.exists() and (not out.is_dir() or any(not path.name.startswith(".") for path in out.iterdir())):
            raise PatchlensError(f"{out} holds other files. Train into a new folder.")
        return False
    stored = checkpoints.read_recipe(out)
    changed = [key for key in recipe if stored.get(key) != recipe[key]]
    if changed and not checkpoints.has_failed(out):
        raise PatchlensError(f"{out} holds a model trained with other {', '.join(changed)}. Use a new folder.")
    return not changed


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
