"""Hugging Face causal language models, run on their own modules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from patchlens import Adapter, Attend, Family, PatchlensError, Site, Tap, standard_sites
from patchlens_models import hf_attention, hf_observer
from patchlens_models.alterations import Alterations
from patchlens_models.borrowed import faster, overriding
from patchlens_models.derived import AttentionOutput, carried_back
from patchlens_models.projections import MergedHead, Weights, bias_of, in_features, input_for, is_plain, matrix_of

Change = Callable[[Tensor], Tensor]


class _Reached(BaseException):
    """Ends a pass at the first layer."""


class HuggingFaceAdapter(Adapter):
    """Without a family, it offers the residual stream alone, and leaves the model's attention as it is."""

    def __init__(self, model: Any, family: Family | None) -> None:
        self.module, self.family = model, family
        config = self.config = model.config.get_text_config()
        self.base = getattr(model.base_model, "language_model", model.base_model)
        self.embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._merged_head = None if is_plain(self._head) else MergedHead(self._head)
        self.n_layers, self.vocabulary = config.num_hidden_layers, len(self.embedding.weight)
        self.context = getattr(config, "max_position_embeddings", None) or 2**20
        self.logit_cap = getattr(config, "final_logit_softcapping", None)
        # By the dtype of a pass, which the audit widens: the positions covered, and each layer's rotations.
        self._rotary: dict[torch.dtype, tuple[int, list[Any]]] = {}
        if family is None:
            self._find_stream()
        else:
            self._find_parts(family)
        if len(set(self.layers)) < self.n_layers:
            raise PatchlensError("This model runs one module as several layers. Give each layer a copy of its own.")
        self._alterations = Alterations(self, type(config))

    def refresh(self) -> object:
        return self._alterations.refresh(self)

    def _find_stream(self) -> None:
        modules, config = list(self.base.modules()), self.config
        self.layers = next(m for m in modules if isinstance(m, nn.ModuleList) and len(m) == self.n_layers)
        inner = set(self.layers.modules())
        self.final_norm = next(m for m in reversed(modules) if "Norm" in type(m).__name__ and m not in inner)
        self.sites = {name: Site((config.hidden_size,)) for name in ("embed", "resid_pre", "resid_post")}
        self.logit_scale = getattr(config, "logit_scale", None) or 1.0

    def _find_parts(self, family: Family) -> None:
        config = self.config
        self.layers, self.final_norm = (
            self.base.get_submodule(family.layers),
            self.base.get_submodule(family.final_norm),
        )
        self.n_layers = min(self.n_layers, len(self.layers))  # Its owner may have removed some.
        paths = (
            family.attention,
            *family.qkv,
            family.out,
            family.mlp,
            family.mlp_down,
            family.attention_norm,
            family.mlp_norm,
        )
        self.parts = [{path: layer.get_submodule(path) for path in paths if path} for layer in self.layers]
        heads = config.num_attention_heads
        self.sites = standard_sites(
            config.hidden_size,
            heads,
            getattr(config, "num_key_value_heads", None) or heads,
            in_features(self.parts[0][family.out]) // heads,
            in_features(self.parts[0][family.mlp_down]),
        )
        self._shapes = {name: site.shape for name, site in self.sites.items()}  # A check may withdraw a site.
        if family.parallel and getattr(config, family.parallel):
            del self.sites["resid_mid"]
        self.branch_scale = getattr(config, family.branch_scale) if family.branch_scale else 1.0
        self.logit_scale = 1 / getattr(config, family.logit_divisor) if family.logit_divisor else 1.0
        self.replay_limit = self.context
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # Past this length, every token's rotation depends on the length.
            self.replay_limit = rope.get("original_max_position_embeddings", 0)
        numbers = [getattr(parts[family.attention], "layer_idx", None) for parts in self.parts]
        if numbers != list(range(len(numbers))):  # The attention function could not tell which layer calls it.
            self.replay_limit = 0
            del self.sites["pattern"]

    @property
    def head(self) -> nn.Linear:  # type: ignore[override]
        return self._merged_head.current(self.dtype) if self._merged_head else self._head

    def weights(self) -> Mapping[str, Tensor]:
        return Weights(self.module, self.dtype)

    def attention_bias(self, layer: int, z: Tensor) -> Tensor:
        assert self.family
        parts = self.parts[layer]
        projection = parts[self.family.out]
        like = input_for(projection, self.dtype)
        z = z.to(like.device)
        bias = bias_of(projection, like).to(z)
        if self.family.attention_norm and bias.any():
            projected = z.flatten(-2) @ matrix_of(projection, like).to(z) + bias
            bias = bias * self._norm_factor(parts[self.family.attention_norm], projected)
        return (bias * self.branch_scale).expand(*z.shape[:-2], -1)

    def observing(self) -> AbstractContextManager[Mapping[str, Sequence[Tensor]]]:
        if self.family is None:
            return super().observing()
        return hf_observer.observing(self.config, [*self.layers], [parts[self.family.mlp] for parts in self.parts])

    def own_logits(self, tokens: Tensor) -> Tensor:
        # Only the eager attention has all of an architecture's arithmetic: the fused ones leave out soft caps.
        eager = [(self.config, "_attn_implementation_internal", "eager")] if self.family else []
        with overriding([*faster(self.module), *eager]):
            logits: Tensor = self.module(input_ids=tokens, use_cache=False).logits
        return logits

    def active(self) -> AbstractContextManager[object]:
        changes = faster(self.module)
        if self.family:
            changes.append((self.config, "_attn_implementation_internal", hf_attention.NAME))
        return overriding(changes)

    def forward(self, tokens: Tensor, tap: Tap) -> Tensor:
        with self._pass(tap, None) as hooks:
            _after(hooks, self.embedding, partial(tap, "embed", 0))
            for layer in range(self.n_layers):
                self._hook_layer(hooks, layer, tap)
            logits: Tensor = self.module(input_ids=tokens, use_cache=False).logits
        return logits

    def embed(self, tokens: Tensor, positions: Tensor, tap: Tap) -> Tensor:
        reached = []

        def stop(x: Tensor) -> Tensor:
            reached.append(x[:, 0])
            raise _Reached

        with self._pass(tap, None) as hooks, suppress(_Reached):
            _after(hooks, self.embedding, partial(tap, "embed", 0))
            _before(hooks, self.layers[0], stop)
            self.base(input_ids=tokens[:, None], position_ids=positions[:, None], use_cache=False)
        needed, dtype = int(positions.max()) + 1, reached[0].dtype
        if dtype not in self._rotary or needed > self._rotary[dtype][0]:
            length = min(self.replay_limit, 2 * needed)
            self._rotary[dtype] = length, self._record_rotary(length)
        return reached[0]

    def block(self, layer: int, x: Tensor, positions: Tensor, tap: Tap, attend: Attend, rows: Tensor | None) -> Tensor:
        assert self.family
        rotary = self._rotary[x.dtype][1][layer]
        given = (
            {"position_embeddings": tuple(table[:, positions.to(table.device)] for table in rotary)} if rotary else {}
        )
        with self._pass(tap, attend) as hooks:
            if rows is not None and len(rows) < len(x) and not tap.wants("mlp_post", layer):
                mlp = self.parts[layer][self.family.mlp]
                _before(hooks, mlp, lambda y: y[:, rows.to(y.device)])
                _after(hooks, mlp, lambda y: y.new_zeros(1, *x.shape).index_copy_(1, rows.to(y.device), y))
            if tap.can_skip_attention(layer) and "result" in self.sites:
                hooks.enter_context(self._without_attention(layer))
            self._hook_layer(hooks, layer, tap)
            out = self.layers[layer](x[None], attention_mask=None, **given)
        return (out[0] if isinstance(out, tuple) else out)[0]  # type: ignore[no-any-return]

    def _without_attention(self, layer: int) -> AbstractContextManager[None]:
        """Only the output projection runs, on a z that the tap replaces. The checks of `result` show that to be all."""
        assert self.family
        parts, family, (heads, size) = self.parts[layer], self.family, self._shapes["z"]

        def project(*arguments: Tensor, hidden_states: Tensor | None = None, **_: object) -> tuple[Tensor, None]:
            x = arguments[0] if hidden_states is None else hidden_states
            return parts[family.out](x.new_zeros(*x.shape[:-1], heads * size)), None

        return overriding([(parts[family.attention], "forward", project)])

    def _record_rotary(self, length: int) -> list[Any]:
        """Note the rotations that the model hands each layer, by running it with layers that do nothing."""
        tables: list[Any] = []

        def note(x: Tensor, *_: object, position_embeddings: object = None, **__: object) -> Tensor:
            tables.append(position_embeddings)
            return x

        positions = torch.arange(length, device=self.device)[:, None]
        with overriding([(layer, "forward", note) for layer in self.layers]):
            self.base(input_ids=torch.zeros_like(positions), position_ids=positions, use_cache=False)
        return [pair and tuple(table.transpose(0, 1) for table in pair) for pair in tables]

    @contextmanager
    def _pass(self, tap: Tap, attend: Attend | None) -> Iterator[ExitStack]:
        with ExitStack() as hooks:
            hooks.callback(hf_attention.current.reset, hf_attention.current.set(hf_attention.Pass(tap, attend)))
            yield hooks

    def _hook_layer(self, hooks: ExitStack, layer: int, tap: Tap) -> None:
        family, block = self.family, self.layers[layer]
        output = AttentionOutput(tap, layer, partial(self._out_weight, layer))
        if tap.wants("resid_pre", layer) or output.wanted:
            _before(hooks, block, output.keep_residual)
        if tap.wants("resid_post", layer):
            _after(hooks, block, partial(tap, "resid_post", layer))
        if family is None:
            return
        parts, scale = self.parts[layer], self.branch_scale
        for i, path in enumerate(family.qkv):
            names = "qkv" if len(family.qkv) == 1 else "qkv"[i]
            if any(tap.wants(name, layer) for name in names):
                _after(hooks, parts[path], partial(self._tap_heads, tap, layer, names))
        if tap.wants("z", layer) or output.wanted:
            _before(hooks, parts[family.out], lambda z: output.keep_z(z.unflatten(-1, self._shapes["z"])).flatten(-2))
        if output.wanted:
            output.factor = scale
            if family.attention_norm and tap.wants("result", layer):
                _before(
                    hooks, parts[family.attention_norm], partial(self._note_norm, output, parts[family.attention_norm])
                )
            _after(hooks, parts[family.attention_norm or family.attention], _scaled(output, scale))
        if tap.wants("mlp_post", layer):
            _before(hooks, parts[family.mlp_down], partial(tap, "mlp_post", layer))
        if tap.wants("mlp_out", layer):
            _after(hooks, parts[family.mlp_norm or family.mlp], _scaled(partial(tap, "mlp_out", layer), scale))

    def _out_weight(self, layer: int, z: Tensor) -> Tensor:
        assert self.family
        return matrix_of(self.parts[layer][self.family.out], z).view(*self._shapes["z"], -1)

    def _note_norm(self, output: AttentionOutput, norm: nn.Module, x: Tensor) -> Tensor:
        output.factor = output.factor * self._norm_factor(norm, x)[..., None, :]
        return x

    def _norm_factor(self, norm: nn.Module, x: Tensor) -> Tensor:
        """An RMS norm multiplies each share of `x` by its gain, over the size of the whole."""
        epsilon, x = self.config.rms_norm_eps, x.to(torch.promote_types(x.dtype, torch.float32))
        gain: Tensor = norm.forward(x.new_ones(x.shape[-1])).detach().to(x) * (1 + epsilon) ** 0.5
        size: Tensor = (x.square().mean(-1, keepdim=True) + epsilon).sqrt()
        return gain / size

    def _tap_heads(self, tap: Tap, layer: int, names: str, x: Tensor) -> Tensor:
        assert self.family
        if names in ("q", "k") and self.family.qk_heads_first:
            return tap(names, layer, x.transpose(1, 2)).transpose(1, 2)
        by_head, size = self.family.qkv_by_head, self._shapes["z"][1]
        heads = x.reshape(*x.shape[:2], -1, 3 * size if by_head else size)
        pieces = heads.chunk(3, -1) if by_head else heads.split([self._shapes[name][0] for name in names], 2)
        tapped = [tap(name, layer, piece) for name, piece in zip(names, pieces, strict=True)]
        return torch.cat(tapped, -1 if by_head else 2).view(x.shape) if any(tap.changes(n, layer) for n in names) else x


def _scaled(change: Change, scale: float) -> Change:
    """A change to a branch's output, made where the model has yet to multiply it by `scale`."""

    def scaled(x: Tensor) -> Tensor:
        added = x * scale
        return carried_back(x, added, change(added), lambda y: y / scale)

    return change if scale == 1 else scaled


def _before(hooks: ExitStack, module: nn.Module, change: Change) -> None:
    hooks.enter_context(module.register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:])))


def _after(hooks: ExitStack, module: nn.Module, change: Change) -> None:
    def hook(_: nn.Module, __: object, out: Any) -> Any:
        return (change(out[0]), *out[1:]) if isinstance(out, tuple) else change(out)

    hooks.enter_context(module.register_forward_hook(hook))
