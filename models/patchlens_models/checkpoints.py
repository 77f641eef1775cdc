"""A trained model's folder: `patchlens.json` with the recipe, and one safetensors file per checkpoint.

A checkpoint holds the weights (`model.*`), AdamW's state (`adam.*`) and the curves so far (`curves`).
The empty file `.failed` marks a training that diverged, or that has yet to reach its first trained checkpoint.
"""

import json
import shutil
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from patchlens import PatchlensError

RECIPE = "patchlens.json"
FAILED = ".failed"


def path_of(folder: Path, epoch: int) -> Path:
    return folder / f"epoch-{epoch:07d}.safetensors"


def epochs_in(folder: Path) -> list[int]:
    return sorted(int(path.stem.removeprefix("epoch-")) for path in folder.glob("epoch-[0-9]*.safetensors"))


def has_failed(folder: Path) -> bool:
    return (folder / FAILED).exists() or not epochs_in(folder)


def set_aside(folder: Path) -> None:
    """Make way for another training. Whatever a failed one had learned stays, as a model in `failed-N`."""
    epochs = epochs_in(folder)
    if epochs == [0]:
        path_of(folder, 0).unlink()
    elif epochs:
        kept = next(path for number in count(1) if not (path := folder / f"failed-{number}").exists())
        kept.mkdir()
        shutil.copyfile(folder / RECIPE, kept / RECIPE)
        for epoch in epochs:
            path_of(folder, epoch).rename(path_of(kept, epoch))


def read_recipe(folder: Path) -> dict[str, Any]:
    try:
        recipe: dict[str, Any] = json.loads((folder / RECIPE).read_text())
    except ValueError as error:
        raise PatchlensError(f"{folder / RECIPE} is damaged: {error}") from None
    return recipe


def write_recipe(folder: Path, recipe: dict[str, Any]) -> None:
    draft = folder / f".{RECIPE}"
    draft.write_text(json.dumps(recipe, indent=2))
    draft.replace(folder / RECIPE)


def build(recipe: dict[str, Any], device: str) -> Any:
    """The paper's configuration, with the recipe's depth, width and vocabulary."""
    from transformer_lens.model_bridge import TransformerBridge

    (vocabulary, outputs, context), width = recipe["dimensions"], recipe["width"]
    config = {"n_layers": recipe["layers"], "n_heads": 4, "d_model": width, "d_head": width // 4, "d_mlp": 4 * width}
    config |= {"act_fn": "relu", "normalization_type": None, "init_weights": True, "seed": recipe["seed"]}
    config |= {"d_vocab": vocabulary, "d_vocab_out": outputs, "n_ctx": context}
    with torch.random.fork_rng(devices=[]):
        return TransformerBridge.boot_native(config, device="cpu").to(device, print_details=False)


def read(folder: Path, epoch: int) -> dict[str, Tensor]:
    try:
        return load_file(path_of(folder, epoch))
    except SafetensorError as error:
        raise PatchlensError(f"{path_of(folder, epoch)} is damaged: {error}") from None


def part(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def write(folder: Path, epoch: int, tensors: dict[str, Tensor]) -> None:
    draft = folder / ".draft.safetensors"
    try:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, draft)
    except SafetensorError as error:
        raise PatchlensError(f"Could not write a checkpoint to {folder}: {error}") from None
    draft.replace(path_of(folder, epoch))


def load_model(folder: Path, epoch: int, device: str) -> Any:
    bridge = build(read_recipe(folder), device)
    bridge.load_state_dict(part(read(folder, epoch), "model."))
    return bridge.eval()
