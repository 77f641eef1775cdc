"""What the engine needs of a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from patchlens.contracts.options import Plugin

if TYPE_CHECKING:
    from patchlens import Registry, Tap

# (layer, q, k, v, scale, window, softcap) -> z. Tensors are [token, head, d_head], after rotation.
Attend = Callable[[int, Tensor, Tensor, Tensor, float, int | None, float | None], Tensor]


@dataclass(frozen=True)
class Site:
    """An activation's shape at one token. With a `unit`, the first axis counts heads or neurons."""

    shape: tuple[int, ...]
    unit: Literal["head", "neuron"] | None = None


def standard_sites(d_model: int, n_heads: int, n_kv_heads: int, d_head: int, d_mlp: int) -> dict[str, Site]:
    """Every site of an ordinary transformer. The last axis of `pattern` counts keys, so its size varies."""
    stream, query, key = Site((d_model,)), Site((n_heads, d_head), "head"), Site((n_kv_heads, d_head), "head")
    return {
        **dict.fromkeys(("embed", "resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out"), stream),
        "q": query,
        "k": key,
        "v": key,
        "z": query,
        "pattern": Site((n_heads, 1), "head"),
        "result": Site((n_heads, d_model), "head"),
        "mlp_post": Site((d_mlp,), "neuron"),
    }


class Adapter(ABC):
    """A loaded model. The logits are `cap(logit_scale * head(final_norm(resid_post of the last layer)))`."""

    module: nn.Module
    sites: dict[str, Site]
    n_layers: int
    context: int
    vocabulary: int  # Of the input.
    final_norm: nn.Module
    head: nn.Linear
    logit_scale: float = 1.0
    logit_cap: float | None = None
    tokenizer: Any = None  # A fast Hugging Face tokenizer, or None.
    chat: bool = False  # Whether prompts go through the tokenizer's chat template.
    replay_limit: int = 0  # The longest prompt that `embed` and `block` can serve.
    end_tokens: Collection[int] | None = None  # Those that end generation. By default the tokenizer's end token.
    dimensions: tuple[int, int, int] | None = None  # Of the task that a toy model was made for: see `Task.dimensions`.
    withdrawn: Mapping[str, str] = {}  # The sites that `verify` took away, each with the reason.

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.module.parameters()).dtype

    @abstractmethod
    def forward(self, tokens: Tensor, tap: Tap) -> Tensor:
        """Logits for [batch, position] tokens. Each activation that `tap.wants` is replaced by `tap(site, layer, x)`.

        Activations are [batch, position, *site.shape]. `embed` counts as layer 0. The tap may end the pass by raising.
        """

    def weights(self) -> Mapping[str, Tensor]:
        """The weights by name. `W_E` and `W_U` name the embedding and unembedding, with one row per token."""
        return {**dict(self.module.named_parameters()), "W_U": self.head.weight}

    def attention_bias(self, layer: int, z: Tensor) -> Tensor:
        """What `attn_out` holds besides the heads' results, [..., d_model], given float32 z [..., head, d_head].

        It is the output projection's bias, through any norm or scale that follows.
        """
        return z.new_zeros(*z.shape[:-2], *self.sites["resid_post"].shape)

    def observing(self) -> AbstractContextManager[Mapping[str, Sequence[Tensor]]]:
        """For the checks: held around a plain pass, it collects second opinions on some sites, one tensor per layer.

        Each is taken where the model uses it, not where the tap gets it. It may cover only the first positions.
        """
        return nullcontext({})

    def own_logits(self, tokens: Tensor) -> Tensor | None:
        """For the checks: the logits of the model as it runs without patchlens, if that is not what `forward` does."""
        return None

    def refresh(self) -> object:
        """Called before each use, since a user may alter a loaded model. It updates `sites` and `replay_limit`.

        Returns a value that differs from the last one if anything but the weights makes the model compute otherwise.
        """
        return None

    def active(self) -> AbstractContextManager[object]:
        """Held around every pass. Whatever it changes in the model, it puts back."""
        return nullcontext()

    def embed(self, tokens: Tensor, positions: Tensor, tap: Tap) -> Tensor:
        """For replay: the first layer's input [token, d_model], for unrelated tokens at the given positions."""
        raise NotImplementedError

    def block(self, layer: int, x: Tensor, positions: Tensor, tap: Tap, attend: Attend, rows: Tensor | None) -> Tensor:
        """For replay: one layer on [token, d_model], with `attend` as its attention. Only `rows` need be right."""
        raise NotImplementedError


class ModelSource(Plugin):
    """Loads a model. Its fields are the model's options.

    It serves its own `name`, and whatever else `claims` accepts. A source that is a `fallback` is asked last.
    """

    fallback: ClassVar[bool] = False

    @classmethod
    def claims(cls, target: object) -> bool:
        """Whether this source serves `target`: an id or folder as text, or a model that is already loaded."""
        return False

    def resolve(self, target: object, device: str, registry: Registry) -> dict[str, Any]:
        """All that decides the model's numbers besides its options, found without loading weights.

        `revision` must change whenever the weights or tokenizer do; without one, no run is answered from the store.
        """
        return {}

    @abstractmethod
    def load(self, target: object, device: str, registry: Registry) -> Adapter:
        """Load the model, or wrap one that is already loaded."""


@dataclass(frozen=True)
class Family:
    """Where a Hugging Face architecture keeps its parts. The defaults are Llama's.

    `layers` and `final_norm` are paths from the base model, and the other modules are paths from a layer.
    """

    name: str  # The configuration's model_type.
    layers: str = "layers"
    final_norm: str = "norm"
    attention: str = "self_attn"
    # The modules whose outputs are q, k and v before rotation, or one whose output holds all three.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qkv_by_head: bool = False  # A single output is ordered q0 k0 v0 q1 ..., not q0 q1 ... k0 ...
    qk_heads_first: bool = False  # The modules for q and k give [batch, head, position, d_head].
    out: str = "self_attn.o_proj"
    attention_norm: str | None = None  # An RMS norm on the attention's output.
    mlp: str = "mlp"
    mlp_down: str = "mlp.down_proj"
    mlp_norm: str | None = None  # A norm on the MLP's output.
    parallel: str | None = None  # The setting that says whether attention and MLP read the same residual.
    branch_scale: str | None = None  # The setting by which both outputs are multiplied.
    logit_divisor: str | None = None  # The setting by which the logits are divided.
