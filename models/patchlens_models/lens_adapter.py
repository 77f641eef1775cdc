"""TransformerLens models, through their hook points."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from patchlens import Adapter, Tap, standard_sites
from patchlens_models.alterations import Alterations
from patchlens_models.borrowed import faster, overriding
from patchlens_models.derived import AttentionOutput

_HOOKS = {
    "resid_pre": "hook_resid_pre",
    **{name: f"attn.hook_{name}" for name in ("q", "k", "v", "z", "pattern")},
    "attn_out": "hook_attn_out",
    "mlp_post": "mlp.hook_post",
    "mlp_out": "hook_mlp_out",
    "resid_post": "hook_resid_post",
}
# What attention and the MLP receive. A model without rotations hands `hook_q` and `hook_k` to its attention.
_RECEIVED = {"q": "attn.hook_rot_q", "k": "attn.hook_rot_k", "resid_mid": "hook_resid_mid"}


class LensAdapter(Adapter):
    def __init__(self, bridge: Any) -> None:
        config = bridge.cfg
        self.module, self.bridge, self.tokenizer = bridge, bridge, bridge.tokenizer
        self.n_layers, self.context, self.vocabulary = config.n_layers, config.n_ctx, config.d_vocab
        self.final_norm, self.head = bridge.ln_final.original_component, bridge.unembed.original_component
        self.logit_cap = config.output_logits_soft_cap if (config.output_logits_soft_cap or 0) > 0 else None
        self._causal = config.attention_dir == "causal"
        kv_heads = config.n_key_value_heads or config.n_heads
        self.sites = standard_sites(config.d_model, config.n_heads, kv_heads, config.d_head, config.d_mlp or 0)
        for site, hook in _HOOKS.items():
            if f"blocks.0.{hook}" not in bridge.hook_dict or (config.attn_only and site.startswith("mlp")):
                del self.sites[site]
        if getattr(config, "parallel_attn_mlp", False):
            del self.sites["resid_mid"]
        self._alterations = Alterations(self)

    def refresh(self) -> object:
        return self._alterations.refresh(self)

    def weights(self) -> Mapping[str, Tensor]:
        return {**self.bridge.state_dict(), "W_E": self.bridge.W_E, "W_U": self.head.weight}

    def attention_bias(self, layer: int, z: Tensor) -> Tensor:
        bias: Tensor | None = self.bridge.blocks[layer].attn.b_O
        return super().attention_bias(layer, z) if bias is None else bias.detach().to(z).expand(*z.shape[:-2], -1)

    @contextmanager
    def observing(self) -> Iterator[Mapping[str, list[Tensor]]]:
        seen: dict[str, list[Tensor]] = {}

        def note(site: str, x: Tensor, hook: object) -> None:
            seen.setdefault(site, []).append(x if site == "resid_mid" else x[:, :1])  # Position 0 is not rotated.

        names = {f"blocks.{layer}.{hook}": site for layer in range(self.n_layers) for site, hook in _RECEIVED.items()}
        hooks = [(name, partial(note, site)) for name, site in names.items() if name in self.bridge.hook_dict]
        with self.bridge.hooks(fwd_hooks=hooks):
            yield seen

    def active(self) -> AbstractContextManager[object]:
        return overriding(faster(self.bridge) + faster(self.bridge.original_model))

    def forward(self, tokens: Tensor, tap: Tap) -> Tensor:
        changes: dict[str, Callable[[Tensor], Tensor]] = {}
        if tap.wants("embed", 0):
            changes["hook_embed"] = partial(tap, "embed", 0)
        for layer in range(self.n_layers):
            output = AttentionOutput(tap, layer, partial(self._out_weight, layer))
            derived: dict[str, Callable[[Tensor], Tensor]]
            derived = {"resid_pre": output.keep_residual, "z": output.keep_z, "attn_out": output}
            for site, hook in _HOOKS.items():
                name = f"blocks.{layer}.{hook}"
                if output.wanted and site in derived:
                    changes[name] = derived[site]
                elif tap.wants(site, layer):
                    changes[name] = (
                        partial(self._pattern, tap, layer) if site == "pattern" else partial(tap, site, layer)
                    )
        hooks = [(name, lambda x, hook, change=change: change(x)) for name, change in changes.items()]
        with self.bridge.hooks(fwd_hooks=hooks):
            logits: Tensor = self.bridge(tokens)
        return logits

    def _out_weight(self, layer: int, _: Tensor) -> Tensor:
        weight: Tensor = self.bridge.blocks[layer].attn.W_O
        return weight

    def _pattern(self, tap: Tap, layer: int, pattern: Tensor) -> Tensor:
        pattern = tap("pattern", layer, pattern.transpose(1, 2)).transpose(1, 2)
        return pattern.tril() if self._causal else pattern
