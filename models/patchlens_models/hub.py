"""Loads Hugging Face models."""

import os
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import field_serializer

from patchlens import Adapter, ModelSource, PatchlensError, Registry, option, verify
from patchlens_models.hub_files import commit_of, explained, revision_of

Dtype = Literal["float32", "bfloat16", "float16"]


class HuggingFace(ModelSource):
    """Any causal language model of Hugging Face: give its id or folder as the model, or in Python the model itself."""

    name = "huggingface"
    fallback = True

    dtype: Dtype = option("float32", "The dtype of the weights.")
    revision: str | None = option(None, "A branch, tag or commit on the Hub.")
    weights: Literal["pretrained", "random"] = option("pretrained", "Random weights serve for timing, or as a control.")
    tokenizer: Any = option(None, "Another model's tokenizer, by id or folder. In Python, also the object.")
    chat: bool = option(False, "Put each prompt in the chat template, as the user's turn.")
    device_map: str | None = option(None, "`auto` spreads the layers over several GPUs.")
    replay: bool = option(True, "Off, every pass is a plain forward pass.")
    trust_remote_code: bool = option(False, "Run Python code that comes with the model.")

    @field_serializer("tokenizer")
    def _name_tokenizer(self, tokenizer: Any) -> object:
        return getattr(tokenizer, "name_or_path", tokenizer)

    @classmethod
    def claims(cls, target: object) -> bool:
        return isinstance(target, str) or hasattr(target, "get_output_embeddings")

    def _location(self, target: str) -> str:
        if target == self.name:
            raise PatchlensError("Give the model's Hugging Face id or folder, such as openai-community/gpt2.")
        return os.path.expanduser(target)

    def resolve(self, target: object, device: str, registry: Registry) -> dict[str, Any]:
        revision = revision_of(self._location(str(target)), self.revision)
        tokenizer = revision_of(self.tokenizer) if isinstance(self.tokenizer, str) else None
        return {"revision": revision, "tokenizer": tokenizer, "families": registry.all("family")}

    def load(self, target: object, device: str, registry: Registry) -> Adapter:
        from transformers.utils import logging

        from patchlens_models.hf_layouts import adapt

        logging.disable_progress_bar()
        model: Any = target
        if isinstance(target, str):
            with explained(self._location(target)):
                model = self._read(self._location(target), device).eval()
        elif ignored := self.model_fields_set - {"tokenizer", "chat", "replay"}:
            raise PatchlensError(f"A model that is already loaded cannot take the option {min(ignored)}.")
        adapter = adapt(model, registry.all("family"))
        if model is target:  # Its owner may have changed it.
            verify(adapter, lens_only=True)
        adapter.tokenizer, adapter.chat = self._tokenizer(model.name_or_path), self.chat
        adapter.replay_limit *= self.replay
        if self.chat and not getattr(adapter.tokenizer, "chat_template", None):
            raise PatchlensError("-M chat=true needs a tokenizer with a chat template, and this model's has none.")
        return adapter

    def _pinned(self, location: str) -> str | None:
        """The very commit that identifies the run, even if its branch has moved since."""
        return None if os.path.isdir(location) else commit_of(location, self.revision)

    def _config(self, location: str) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(
            location, revision=self._pinned(location), trust_remote_code=self.trust_remote_code
        )

    def _read(self, location: str, device: str) -> Any:
        from transformers import AutoModelForCausalLM

        shared = {"dtype": getattr(torch, self.dtype), "trust_remote_code": self.trust_remote_code}
        if self.weights == "random":
            with torch.random.fork_rng(), torch.device(device):
                torch.manual_seed(0)
                return AutoModelForCausalLM.from_config(self._config(location), **shared)
        model, report = AutoModelForCausalLM.from_pretrained(
            location,
            revision=self._pinned(location),
            device_map=self.device_map or device,
            weights_only=True,
            output_loading_info=True,
            **shared,
        )
        if report["missing_keys"]:
            raise PatchlensError(
                f"{location} lacks weights that would be left random, such as {min(report['missing_keys'])}."
            )
        return model

    def _tokenizer(self, location: str) -> Any:
        from transformers import AutoTokenizer

        if not isinstance(self.tokenizer, str | None):
            return self.tokenizer
        if not self.tokenizer and os.path.isdir(location):
            location = location if any(Path(location).glob("tokenizer*")) or any(Path(location).glob("vocab*")) else ""
        if not (name := self.tokenizer or location):
            return None
        with explained(name):
            revision = None if self.tokenizer else self._pinned(name)
            return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=self.trust_remote_code)


class Llama2(HuggingFace):
    """meta-llama/Llama-2-7b-hf, which is gated. With `weights=random` it needs no access, and borrows a tokenizer."""

    name = "llama2-7b"
    fallback = False

    dtype: Dtype = option("bfloat16", "The dtype of the weights.")

    @classmethod
    def claims(cls, target: object) -> bool:
        return False

    def model_post_init(self, _: object) -> None:
        if self.weights == "random" and self.tokenizer is None:
            self.tokenizer = "HuggingFaceTB/SmolLM2-135M"

    def _location(self, target: str) -> str:
        return "meta-llama/Llama-2-7b-hf"

    def resolve(self, target: object, device: str, registry: Registry) -> dict[str, Any]:
        if self.weights == "random":
            return {"revision": f"random on {torch.device(device).type}", "tokenizer": revision_of(self.tokenizer)}
        return super().resolve(target, device, registry)

    def _config(self, location: str) -> Any:
        from transformers import LlamaConfig

        # LlamaConfig's defaults are this model's shape.
        return LlamaConfig(
            vocab_size=max(32000, len(self._tokenizer(""))), max_position_embeddings=4096, rms_norm_eps=1e-5
        )
