"""Loads Hugging Face models."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import field_serializer

from patchlens import Adapter, ModelSource, PatchlensError, Registry, option
from patchlens_models.finetunes import with_adapter
from patchlens_models.hub_files import Files, explained
from patchlens_models.random_weights import random_model

Dtype = Literal["float32", "bfloat16", "float16"]


def end_tokens_of(model: Any) -> tuple[int, ...] | None:
    """The tokens at which the model's own `generate` stops, if it names any."""
    ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return None if ends is None else tuple(torch.as_tensor(ends).flatten().tolist())


class HuggingFace(ModelSource):
    """Any causal language model of Hugging Face, or a LoRA of one: its id or folder, or in Python the model itself."""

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

    def unused_options(self) -> Mapping[str, str]:
        return {"device_map": "weights=pretrained"} if self.weights == "random" else {}

    def _files(self, target: str) -> Files:
        if target == self.name:
            raise PatchlensError("Give the model's Hugging Face id or folder, such as openai-community/gpt2.")
        return Files.find(target, self.revision)

    def resolve(self, target: object, device: str, registry: Registry) -> dict[str, Any]:
        files = self._files(str(target))
        tokenizer = Files.find(self.tokenizer) if isinstance(self.tokenizer, str) else None
        sources = [source for source in (files, files.base(), tokenizer) if source]
        is_unknowable = self.trust_remote_code and any(source.borrows_code() for source in sources)
        return {
            "files" if is_unknowable else "revision": files.revision(),
            "tokenizer": tokenizer and tokenizer.revision(),
            "families": registry.all("family"),
        }

    def load(self, target: object, device: str, registry: Registry) -> Adapter:
        from transformers.utils import logging

        from patchlens_models.hf_layouts import adapt

        logging.disable_progress_bar()
        model: Any = target
        if isinstance(target, str):
            with explained(target):
                model = self._read(target, device).eval()
        elif ignored := self.model_fields_set - {"tokenizer", "chat", "replay"}:
            raise PatchlensError(f"A model that is already loaded cannot take the option {min(ignored)}.")
        adapter = adapt(model, registry.all("family"))
        adapter.tokenizer, adapter.chat = self._tokenizer(target), self.chat
        adapter.end_tokens = end_tokens_of(adapter.module)
        adapter.replay_limit *= self.replay
        if self.chat and not getattr(adapter.tokenizer, "chat_template", None):
            raise PatchlensError("-M chat=true needs a tokenizer with a chat template, and this model's has none.")
        return adapter

    def _config(self, target: str) -> Any:
        from transformers import AutoConfig

        files = self._files(target)
        files = files.base() or files
        return AutoConfig.from_pretrained(files.name, revision=files.commit, trust_remote_code=self.trust_remote_code)

    def _read(self, target: str, device: str) -> Any:
        from transformers import AutoModelForCausalLM

        shared = {"dtype": getattr(torch, self.dtype), "trust_remote_code": self.trust_remote_code}
        if self.weights == "random":
            return random_model(self._config(target), device, **shared)
        files = self._files(target)
        whole = files.base() or files
        model, report = AutoModelForCausalLM.from_pretrained(
            whole.name,
            revision=whole.commit,
            device_map=self.device_map or device,
            weights_only=True,
            output_loading_info=True,
            **shared,
        )
        if report["missing_keys"]:
            raise PatchlensError(
                f"{whole.name} lacks weights that would be left random, such as {min(report['missing_keys'])}."
            )
        return model if whole is files else with_adapter(model, files.name, files.commit)

    def _tokenizer(self, target: Any) -> Any:
        from transformers import AutoTokenizer

        if not isinstance(self.tokenizer, str | None):
            return self.tokenizer
        files = Files.find(self.tokenizer) if self.tokenizer else self._own_tokenizer(target)
        if files is None:
            return None
        with explained(files.name):
            return AutoTokenizer.from_pretrained(
                files.name, revision=files.commit, trust_remote_code=self.trust_remote_code
            )

    def _own_tokenizer(self, target: Any) -> Files | None:
        """Where the model's tokenizer is. An adapter that brings none has that of its base model."""
        if not isinstance(target, str) and not target.name_or_path:
            return None
        files = self._files(target if isinstance(target, str) else target.name_or_path)
        if not files.has_tokenizer():
            files = files.base() or files
        return files if files.commit or files.has_tokenizer() else None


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

    def unused_options(self) -> Mapping[str, str]:
        return dict.fromkeys(("device_map", "revision"), "weights=pretrained") if self.weights == "random" else {}

    def _files(self, target: str) -> Files:
        return super()._files("meta-llama/Llama-2-7b-hf" if target == self.name else target)

    def resolve(self, target: object, device: str, registry: Registry) -> dict[str, Any]:
        if self.weights == "pretrained":
            return super().resolve(target, device, registry)
        tokenizer = Files.find(self.tokenizer).revision() if isinstance(self.tokenizer, str) else None
        return {"revision": "random", "tokenizer": tokenizer}

    def _config(self, target: str) -> Any:
        from transformers import LlamaConfig

        # LlamaConfig's defaults are this model's shape.
        return LlamaConfig(
            vocab_size=max(32000, len(self._tokenizer(target))), max_position_embeddings=4096, rms_norm_eps=1e-5
        )
