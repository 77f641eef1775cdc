"""Built-in models: Hugging Face, TransformerLens, and toy models with their trainer."""

from patchlens import Family, ModelSource, Trainer, hookimpl
from patchlens_models.families import FAMILIES
from patchlens_models.hub import HuggingFace, Llama2
from patchlens_models.lens_sources import Checkpoint, Knapsack, TransformerLens
from patchlens_models.trainer import Toy


@hookimpl
def patchlens_models() -> list[type[ModelSource]]:
    return [HuggingFace, Llama2, TransformerLens, Checkpoint, Knapsack]


@hookimpl
def patchlens_families() -> list[Family]:
    return FAMILIES


@hookimpl
def patchlens_trainers() -> list[type[Trainer]]:
    return [Toy]
