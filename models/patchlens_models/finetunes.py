"""Fine-tunes made with `peft`.

Adapters run as they are, and are never merged. Merging would change a user's model, round a small update away in half
precision, and leak an update of the embedding into an unembedding that is tied to it.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from patchlens import PatchlensError

# The kinds that only change what some layers compute for each token.
_SERVED = {"LORA", "ADALORA", "LOHA", "LOKR", "IA3", "OFT", "BOFT", "VERA", "LN_TUNING", "TRAINABLE_TOKENS"}


def check_served(config: Any) -> None:
    """Refuse an adapter whose work is not done by the layers alone."""
    kind = config.peft_type.value
    if config.is_prompt_learning:
        raise PatchlensError(
            f"A {kind} adapter cannot be run, since it adds virtual tokens that have no position in the prompt. "
            "Run its base model, or a LoRA fine-tune."
        )
    if getattr(config, "alora_invocation_tokens", None):
        raise PatchlensError(
            "An activated LoRA cannot be run, since it applies only after certain tokens. Run its base model."
        )
    if kind not in _SERVED:
        raise PatchlensError(f"A {kind} adapter cannot be run. If it can be merged, use `model.merge_and_unload()`.")
    if config.task_type not in (None, "CAUSAL_LM"):
        task = getattr(config.task_type, "value", config.task_type)
        raise PatchlensError(f"This adapter was trained for {task}, and patchlens runs causal language models.")


def unwrapped(model: Any) -> Any:
    """The transformers model, with any adapters' layers in it."""
    from transformers import PreTrainedModel

    configs = getattr(model, "peft_config", None)
    if not configs:
        return model
    for config in configs.values():
        check_served(config)
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def with_adapter(base: Any, location: str, revision: str | None) -> Any:
    """The base model with the adapter of a folder or Hub id in it."""
    from peft import PeftConfig, PeftModel, load_peft_weights

    config = PeftConfig.from_pretrained(location, revision=revision)
    check_served(config)
    config.inference_mode = True
    _fit_vocabulary(base, load_peft_weights(location, device="cpu", revision=revision))
    model = PeftModel(base, config)
    report = model.load_adapter(location, "default", revision=revision, torch_device="cpu")
    if misfits := [*report.missing_keys, *report.unexpected_keys]:
        raise PatchlensError(
            f"The adapter {location} does not fit its base model: only one of them has the weight {min(misfits)}."
        )
    return model.get_base_model()


def _fit_vocabulary(base: Any, saved: Mapping[str, Tensor]) -> None:
    """A fine-tune that added tokens brings its own, longer embedding."""
    embedding = base.get_input_embeddings()
    path = next(name for name, module in base.named_modules() if module is embedding)
    for name, weight in saved.items():
        if name.endswith((f"{path}.weight", f"{path}.base_layer.weight")) and len(weight) != embedding.num_embeddings:
            base.resize_token_embeddings(len(weight), mean_resizing=False)
