"""The model object that methods get, and that `patchlens.load` returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from patchlens.contracts.adapter import Adapter, Site
from patchlens.contracts.metric import Metric
from patchlens.contracts.task import Example
from patchlens.engine.compiler import compile_plan, layers_of, site_of
from patchlens.engine.edits import Activations, At, Edit, Read, Sweep, Variant
from patchlens.engine.encoder import Encoder
from patchlens.engine.executor import Executor
from patchlens.engine.generation import Generation, generate
from patchlens.engine.gradients import Trace, trace
from patchlens.engine.lens import Lens
from patchlens.engine.prompts import Prompt, Tokens
from patchlens.engine.scoring import answer_read, score
from patchlens.errors import PatchlensError, unknown

Input = str | Example | Prompt
Inputs = Input | Iterable[Input | Sequence[int]]
MAX_CELLS = 50_000_000


class Model:
    """A model that runs prompts under edits. Wherever it takes prompts, it also takes text, examples or token ids."""

    def __init__(self, adapter: Adapter, metrics: Mapping[str, Metric] | None = None) -> None:
        self.adapter, self.metrics = adapter, dict(metrics or {})
        self.seed = 0  # Of the generators that edit functions get.
        self._encoder, self._lens = Encoder(adapter), Lens(adapter)
        self.executor = Executor(adapter, self.unembed)
        self._sharing, self._state = 0, object()
        self._parameters = list(adapter.module.parameters())
        self._hook_tables = [t for m in adapter.module.modules() for t in (m._forward_hooks, m._forward_pre_hooks)]
        self._token_text = cache(lambda token: self.decode([token]))

    def __repr__(self) -> str:
        kind, engine = type(self.adapter.module).__name__, "replay" if self.adapter.replay_limit else "plain"
        return f"<Model {kind}: {self.n_layers} layers, {self.n_heads} heads, {self.device}, {engine} executor>"

    @property
    def n_layers(self) -> int:
        return self.adapter.n_layers

    @property
    def n_heads(self) -> int:
        return self.sites["z"].shape[0] if "z" in self.sites else 0

    @property
    def sites(self) -> Mapping[str, Site]:
        return self.adapter.sites

    @property
    def device(self) -> torch.device:
        return self.adapter.device

    @property
    def rows_at_once(self) -> int:
        """How many vectors `unembed` should get at a time, so that their logits stay small."""
        return self._lens.rows_at_once

    def site(self, name: str) -> Site:
        return site_of(self.adapter, name)

    def layers(self, site: str, chosen: Sequence[int] | None = None) -> list[int]:
        """The layers at which a site exists, or the `chosen` ones after a check."""
        return layers_of(self.adapter, site, chosen or None)

    def weight(self, name: str) -> Tensor:
        """A weight by its name in the underlying model. `W_E` and `W_U` have one row per token."""
        weights = self.adapter.weights()
        if name not in weights:
            raise unknown("weight", name, weights)
        return weights[name].detach()

    def tokenize(self, inputs: Inputs) -> list[Prompt]:
        """Prompts from text, examples or lists of token ids."""
        return [
            item
            if isinstance(item, Prompt)
            else self._encoder.encode(item if isinstance(item, Example) else Example(str(i), item))
            for i, item in enumerate([inputs] if isinstance(inputs, Input) else inputs)
        ]

    def decode(self, tokens: Iterable[int]) -> str:
        if self.adapter.tokenizer is None:
            return " ".join(map(str, tokens))
        return str(self.adapter.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def token_texts(self, tokens: Iterable[int]) -> list[str]:
        return [self._token_text(int(token)) for token in tokens]

    def each(self, edit: Edit, layers: Sequence[int] | None = None) -> list[Edit]:
        """One edit for every layer and every head or neuron that `edit` covers: the variants of a sweep."""
        site = self.site(edit.site)
        units: list[dict[str, int]] = [{}]
        if site.unit and edit.head is None and edit.neuron is None:
            units = [{site.unit: index} for index in range(site.shape[0])]
        chosen = self.layers(edit.site, layers if edit.layer is None else [edit.layer])
        return [replace(edit, layer=layer, **unit) for layer in chosen for unit in units]  # type: ignore[arg-type]

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """Within this block, text that one call computed is not computed again by the next. A run is one such block."""
        state = [(p.data_ptr(), p._version) for p in self._parameters], [(*h,) for h in self._hook_tables]
        if state != self._state:  # A weight or a hook has changed.
            self._forget()
        self._sharing, self._state = self._sharing + 1, state
        try:
            yield
        finally:
            self._sharing -= 1
            if not self._sharing:
                self._forget()

    def _forget(self) -> None:
        self.executor.pool = None
        self._lens.forget()

    def read(
        self,
        prompts: Inputs,
        site: str,
        at: At = "last",
        layers: Sequence[int] | None = None,
        edits: Sequence[Edit] = (),
    ) -> Activations:
        """One site's activations, after any edits to it."""
        return self.read_many(prompts, [Read(site, at, layers)], edits)[0]

    def read_many(
        self,
        prompts: Inputs,
        reads: Sequence[Read],
        edits: Sequence[Edit] = (),
        *,
        more: Sequence[Tokens] | None = None,
    ) -> list[Activations]:
        """Several reads from one pass. `more` are tokens to put after each prompt, which only indices can address."""
        return self.read_variants(prompts, (), reads, edits, more=more)[0]

    def read_variants(
        self,
        prompts: Inputs,
        variants: Sequence[Variant],
        reads: Sequence[Read],
        base: Sequence[Edit] = (),
        *,
        more: Sequence[Tokens] | None = None,
    ) -> list[list[Activations]]:
        """The reads under the base edits alone, and then under each variant."""
        plan = compile_plan(self.adapter, self.tokenize(prompts), base, variants, reads, more=more, seed=self.seed)
        whole: list[Tensor] = []
        with self.sharing():
            for examples, chosen, outputs in self.executor.blocks(plan):
                if (len(examples), len(chosen)) == (len(plan.prompts), len(variants)):
                    whole = outputs
                    continue
                whole = whole or plan.outputs(self.adapter)
                for kept, output in zip(whole, outputs, strict=True):
                    place = kept[examples.start : examples.stop, :, :, kept.shape[3] - output.shape[3] :]
                    place[..., : output.shape[-1]][:, [0, *(v + 1 for v in chosen)]] = output
        return [
            [
                Activations(x[:, v], read.site, read.layers, read.positions)
                for read, x in zip(plan.reads, whole, strict=True)
            ]
            for v in range(1 + len(variants))
        ]

    def logits(self, prompts: Inputs, edits: Sequence[Edit] = ()) -> Tensor:
        """[example, vocabulary], at the last token."""
        return self.unembed(self.read(prompts, "resid_post", "last", [self.n_layers - 1], edits).values[:, 0, 0])

    def metric(self, metric: str | Metric) -> Metric:
        if isinstance(metric, str) and metric not in self.metrics:
            raise unknown("metric", metric, self.metrics)
        return self.metrics[metric] if isinstance(metric, str) else metric

    def score(self, prompts: Inputs, metric: str | Metric, edits: Sequence[Edit] = ()) -> Tensor:
        """[example]: the metric under some edits."""
        return self.sweep(prompts, (), metric, edits).baseline

    def sweep(
        self, prompts: Inputs, variants: Sequence[Variant], metric: str | Metric, base: Sequence[Edit] = ()
    ) -> Sweep:
        """The metric under each variant: one edit or a list of them, applied after the base edits."""
        prompts, metric = self.tokenize(prompts), self.metric(metric)
        check_cells(len(prompts) * len(variants))
        read, more = answer_read(self, prompts, metric)
        plan = compile_plan(self.adapter, prompts, base, variants, [read], more=more, seed=self.seed)
        values = torch.zeros(len(prompts), 1 + len(variants), device=self.device)
        with self.sharing(), torch.no_grad():
            if variants:  # A metric that cannot be computed should say so before the work is done.
                score(self, prompts[:1], metric, plan.select([0], range(0)).outputs(self.adapter)[0][:, :, 0])
            for examples, chosen, (final,) in self.executor.blocks(plan):
                part = slice(examples.start, examples.stop)
                values[part, [0, *(v + 1 for v in chosen)]] = score(self, prompts[part], metric, final[:, :, 0])
        return Sweep(values[:, 1:], values[:, 0], prompts, variants)

    def trace(
        self, prompts: Inputs, sites: Sequence[str], metric: str | Metric, edits: Sequence[Edit] = ()
    ) -> Iterator[Trace]:
        """Activations at every layer and position of some sites, with the metric's gradients, a batch at a time."""
        return trace(self, self.executor, self.tokenize(prompts), sites, self.metric(metric), edits)

    def generate(
        self,
        prompts: Inputs,
        max_tokens: int = 20,
        edits: Sequence[Edit] = (),
        *,
        temperature: float = 0.0,
        seed: int = 0,
        stop: str | None = None,
    ) -> list[Generation]:
        """Continue each prompt: greedily, or by seeded sampling. Edits may be at `prompt`, `generated` or `all`."""
        with self.sharing():
            return generate(self, self.executor, self.tokenize(prompts), max_tokens, edits, temperature, seed, stop)

    def normalize(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        """The final norm. With `like`, its linear part at the scale of that residual, so that parts add up."""
        return self._lens.normalize(x, like)

    def unembed(self, x: Tensor, tokens: Tensor | slice = slice(None), *, norm: bool = True) -> Tensor:
        """[..., d_model] to logits: all, a slice, or those of `tokens` [..., k], which broadcast against `x`."""
        try:
            return self._lens.project(self.normalize(x) if norm else x, tokens)
        finally:
            if not self._sharing:
                self._lens.forget()

    def top_among(self, x: Tensor, tokens: Tensor, *, norm: bool = True) -> Tensor:
        """Each [..., d_model] vector's top token if among its [..., k] tokens, else -1. Cheaper than `unembed`."""
        with self.sharing():
            return self._lens.top_among(self.normalize(x) if norm else x, tokens)


def check_cells(cells: int) -> None:
    """Refuse a sweep of more examples times variants than can be held."""
    if cells > MAX_CELLS:
        raise PatchlensError(
            f"This sweep has {cells:,} cells in one chunk, and the limit is {MAX_CELLS:,}. "
            "Choose fewer layers or positions, or estimate all cells at once with the method `attribution`."
        )
