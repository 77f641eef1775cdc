"""Where TransformerLens models come from: a name, the user's own object, or patchlens's training."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from patchlens import (
    Adapter,
    ModelSource,
    PatchlensError,
    Registry,
    cache_folder,
    digest_files,
    option,
    progress,
    verify,
)
from patchlens_models import checkpoints
from patchlens_models.hub import Dtype, end_tokens_of
from patchlens_models.hub_files import Files, explained
from patchlens_models.lens_adapter import LensAdapter
from patchlens_models.trainer import MAX_EPOCHS, MAX_LAYERS, MAX_WIDTH, Toy

_PREFIX = "tl:"


class TransformerLens(ModelSource):
    """Any TransformerBridge: `tl:` and a Hugging Face id, or in Python the object. It runs on the plain executor."""

    dtype: Dtype = option("float32", "The dtype of the weights.")

    @classmethod
    def claims(cls, target: object) -> bool:
        if isinstance(target, str):
            return target.startswith(_PREFIX)
        return any(kind.__name__ == "TransformerBridge" for kind in type(target).__mro__)

    def _id(self, target: object) -> str:
        if not self.claims(target):
            raise PatchlensError("Name a TransformerLens model as tl:ID, such as tl:openai-community/gpt2.")
        return str(target).removeprefix(_PREFIX)

    def resolve(self, target: object, device: str, registry: Registry) -> dict[str, Any]:
        return {"revision": Files.find(self._id(target)).revision()}

    def load(self, target: object, device: str, registry: Registry) -> Adapter:
        from transformer_lens.model_bridge import TransformerBridge

        bridge: Any = target
        if isinstance(target, str):
            files = Files.find(self._id(target))
            if files.path("adapter_config.json"):
                raise PatchlensError(f"TransformerLens cannot load an adapter. Name it without {_PREFIX}")
            with explained(files.name):
                bridge = TransformerBridge.boot_transformers(
                    files.name,
                    revision=files.commit,
                    device=device,
                    dtype=getattr(torch, self.dtype),
                    trust_remote_code=False,
                )
        elif self.model_fields_set:
            raise PatchlensError(f"A model that is already loaded cannot take the option {min(self.model_fields_set)}.")
        adapter = LensAdapter(bridge)
        adapter.end_tokens = end_tokens_of(bridge.original_model)
        return verify(adapter)


class Checkpoint(ModelSource):
    """A model that `patchlens train` wrote: give its folder as the model."""

    epoch: int | None = option(None, "Which checkpoint. Default: the latest.")

    @classmethod
    def claims(cls, target: object) -> bool:
        return isinstance(target, str) and (Path(target).expanduser() / checkpoints.RECIPE).is_file()

    def _find(self, target: object) -> tuple[Path, int]:
        folder = Path(str(target)).expanduser()
        epochs = checkpoints.epochs_in(folder)
        if not epochs or self.epoch not in (None, *epochs):
            listed = ", ".join(map(str, epochs)) or "none: name a folder that `patchlens train` wrote"
            raise PatchlensError(
                f"{folder} has no checkpoint{'' if self.epoch is None else f' {self.epoch}'}. It has {listed}."
            )
        return folder, epochs[-1] if self.epoch is None else self.epoch

    def resolve(self, target: object, device: str, registry: Registry) -> dict[str, Any]:
        return _resolve(*self._find(target))

    def load(self, target: object, device: str, registry: Registry) -> Adapter:
        return _load(*self._find(target), device)


class Knapsack(ModelSource):
    """The knapsack paper's model, trained on the task `knapsack` when first used, and then cached."""

    epochs: int = option(5000, "How long it is trained.", ge=0, le=MAX_EPOCHS)
    layers: int = option(1, "Its depth.", ge=1, le=MAX_LAYERS)
    width: int = option(128, "Its residual width.", ge=4, le=MAX_WIDTH, multiple_of=4)

    def _trained(self, device: str, registry: Registry) -> Path:
        trainer, task = Toy(epochs=self.epochs, layers=self.layers, width=self.width), registry.task("knapsack")
        folder = cache_folder() / f"knapsack-{hashlib.sha256(repr(trainer.recipe(task)).encode()).hexdigest()[:12]}"
        if not trainer.is_trained(task, folder):
            with progress("train knapsack", trainer.stages()) as advance:
                for _ in trainer.train(task, folder, device):
                    advance(1)
        return folder

    def resolve(self, target: object, device: str, registry: Registry) -> dict[str, Any]:
        return _resolve(self._trained(device, registry), self.epochs)

    def load(self, target: object, device: str, registry: Registry) -> Adapter:
        return _load(self._trained(device, registry), self.epochs, device)


def _load(folder: Path, epoch: int, device: str) -> Adapter:
    adapter = LensAdapter(checkpoints.load_model(folder, epoch, device))
    vocabulary, outputs, context = checkpoints.read_recipe(folder)["dimensions"]
    adapter.dimensions = vocabulary, outputs, context
    return adapter


def _resolve(folder: Path, epoch: int) -> dict[str, Any]:
    return {"revision": digest_files([folder / checkpoints.RECIPE, checkpoints.path_of(folder, epoch)])}
