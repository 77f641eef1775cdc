"""Finds the layout that fits a Hugging Face model."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from patchlens import Adapter, Family, PatchlensError, verify
from patchlens_models.hf_adapter import HuggingFaceAdapter


def adapt(model: Any, families: Mapping[str, Family]) -> Adapter:
    """A known family is trusted. Any other model gets the known layout under which most checks pass, or is refused."""
    config = model.config.get_text_config()
    if not isinstance(model.get_output_embeddings(), nn.Linear):
        raise PatchlensError(f"{type(model).__name__} has no unembedding. Load it with AutoModelForCausalLM.")
    if config.model_type in families and not getattr(config, "use_bidirectional_attention", False):
        return HuggingFaceAdapter(model, families[config.model_type])
    found, reasons = [], []
    for family in [*(families.values() if getattr(model, "_supports_attention_backend", False) else ()), None]:
        try:
            adapter = HuggingFaceAdapter(model, family)
            offered = len(adapter.sites)
            found.append(verify(adapter))
            if len(adapter.sites) == offered and adapter.replay_limit:
                break
        except (AttributeError, StopIteration, PatchlensError) as error:
            reasons.append(str(error) or "Its layers or final norm were not found.")
    if not found:
        raise PatchlensError(
            f"The model type {config.model_type!r} is not supported. {reasons[-1]} A plugin can add it."
        )
    return max(found, key=lambda adapter: (len(adapter.sites), adapter.replay_limit))
