"""Finds the layout that fits a Hugging Face model."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from patchlens import Adapter, Family, PatchlensError, verify
from patchlens_models.finetunes import unwrapped
from patchlens_models.hf_adapter import HuggingFaceAdapter
from patchlens_models.offloading import device_of, is_offloaded, resident

# The attention functions that patchlens's own can stand in for.
_USUAL_ATTENTION = ("eager", "sdpa", "flash_attention", "flex_attention", "kernels-community/", "paged|")


class _OffloadedAdapter(HuggingFaceAdapter):
    """The lens reads the weights of the final norm and the unembedding, so those two are kept at hand."""

    def __init__(self, model: Any, family: Family | None) -> None:
        super().__init__(model, family)
        self.final_norm = resident(self.final_norm)
        if type(self._head) is torch.nn.Linear:
            self._head, self._merged_head = resident(self._head), None

    @property
    def device(self) -> torch.device:
        return device_of(self.embedding)


def _adapter(model: Any, family: Family | None) -> HuggingFaceAdapter:
    kind = _OffloadedAdapter if any(map(is_offloaded, model.modules())) else HuggingFaceAdapter
    return kind(model, family)


def adapt(model: Any, families: Mapping[str, Family]) -> Adapter:
    """A model of a known family has its sites checked in one pass. Any other gets the layout that fits it best."""
    model = unwrapped(getattr(model, "_orig_mod", model))  # A compiled model would be compiled again for every edit.
    _check_servable(model)
    config = model.config.get_text_config()
    if not (config._attn_implementation or "eager").startswith(_USUAL_ATTENTION):
        return _best_fit(model, [])
    attends_ahead = getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True)
    if config.model_type in families and not attends_ahead:
        try:
            adapter = _adapter(model, families[config.model_type])
        except AttributeError:  # Its owner has replaced a part.
            return _best_fit(model, [])
        return adapter if _is_only_a_shape(model) else verify(adapter, quick=True)
    return _best_fit(model, families.values() if getattr(model, "_supports_attention_backend", False) else [])


def _check_servable(model: Any) -> None:
    if model.get_output_embeddings() is None:
        raise PatchlensError(f"{type(model).__name__} has no unembedding. Load it with AutoModelForCausalLM.")
    if any(type(module).__name__ == "Linear8bitLt" for module in model.modules()):
        raise PatchlensError(
            "An 8-bit model cannot be run, since it rounds each prompt's activations in a way that depends on the "
            "rest of the batch. Use its 4-bit or unquantised checkpoint, or in Python `model.dequantize()`."
        )


def _is_only_a_shape(model: Any) -> bool:
    return not hasattr(model, "hf_device_map") and all(parameter.is_meta for parameter in model.parameters())


def _best_fit(model: Any, families: Iterable[Family]) -> Adapter:
    """The layout that keeps most sites after one pass, and that then stands up to every check."""
    layouts = {replace(family, name=""): family for family in families}
    fits, reasons = [], []
    for family in [*layouts.values(), None]:
        try:
            fits.append(verify(_adapter(model, family), quick=True))
        except (AttributeError, StopIteration, PatchlensError) as error:
            reasons.append(str(error) or "Its layers or final norm were not found.")
    config = model.config.get_text_config()
    for adapter in sorted(fits, key=lambda fit: -len(fit.sites)):
        try:
            verify(adapter)
        except PatchlensError as error:
            reasons.append(str(error))
            continue
        # The checks' prompts are too short to show that replay keeps to this architecture's window.
        windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
        adapter.replay_limit = min(
            [adapter.replay_limit, *(size for size in windows if isinstance(size, int) and size)]
        )
        return adapter
    raise PatchlensError(f"The model type {config.model_type!r} is not supported. {reasons[-1]} A plugin can add it.")
