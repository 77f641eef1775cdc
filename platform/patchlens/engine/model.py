"""The model object that methods get, and that `patchlens.load` returns."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from patchlens.contracts.adapter import Adapter, Site
from patchlens.contracts.metric import Metric
from patchlens.engine.edits import Activations, At, Edit, Read, Sweep, Variant, edits_of
from patchlens.engine.passes.lens import Lens
from patchlens.engine.plan.compiler import compile_plan, layers_of, site_of
from patchlens.engine.readout.generation import Generation, generate
from patchlens.engine.readout.gradients import Trace, trace
from patchlens.engine.readout.reading import gather
from patchlens.engine.readout.scoring import as_scored, likelihoods, sweep
from patchlens.engine.scheduling.executor import Executor
from patchlens.engine.text.encoder import Encoder
from patchlens.engine.text.inputs import Inputs, listed
from patchlens.engine.text.prompts import Prompt, Tokens
from patchlens.engine.text.spelling import check_joins
from patchlens.errors import PatchlensError, unknown

MAX_CELLS = 50_000_000
# A pass puts hooks on the modules, so threads take turns. The key is a module that every wrapper of a model shares.
_turns: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


class Model:
    """A model that runs prompts under edits. Wherever it takes prompts, it also takes text, examples or token ids."""

    def __init__(self, adapter: Adapter, metrics: Mapping[str, Metric] | None = None) -> None:
        self.adapter, self.metrics = adapter, dict(metrics or {})
        self.seed = 0  # Of the generators that edit functions get.
        self.encoder, self._lens = Encoder(adapter), Lens(adapter)
        self.executor = Executor(adapter, self.unembed)
        self._sharing, self._state = 0, object()
        self._parameters = list(adapter.module.parameters())
        self._hook_tables = [t for m in adapter.module.modules() for t in (m._forward_hooks, m._forward_pre_hooks)]
        self._turn = _turns.setdefault(adapter.final_norm, threading.RLock())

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

    def layers(self, site: str, chosen: int | Sequence[int] | None = None) -> list[int]:
        """The layers at which a site exists, or the `chosen` ones after a check."""
        return (chosen is not None and layers_of(self.adapter, site, chosen)) or layers_of(self.adapter, site)

    def weight(self, name: str) -> Tensor:
        """A weight by its name in the underlying model. `W_E` and `W_U` have one row per token."""
        weights = self.adapter.weights()
        if name not in weights:
            raise unknown("weight", name, weights)
        return weights[name].detach()

    def tokenize(self, inputs: Inputs, *, answers: bool = True) -> list[Prompt]:
        """Prompts from text, examples, dicts or lists of token ids. Without `answers`, each is just as it was typed."""
        with self._turn:
            prompts = [self._prompt(item, answers) for item in listed(inputs)]
            if guessed := [prompt for prompt in prompts if prompt._join_is_guessed]:
                check_joins(self.encoder, guessed, lambda texts, starts: likelihoods(self, texts, starts))
        return prompts

    def _prompt(self, item: Any, answers: bool) -> Prompt:
        if not isinstance(item, Prompt):
            return self.encoder.encode(item, answers)
        is_as_wanted = answers or not (item.right_answers or item.completion_tokens)
        return item if is_as_wanted else self.encoder.encode(item.example, answers=False)

    def as_scored(self, prompts: Inputs, metric: str | Metric) -> list[Prompt]:
        """The prompts up to the token that a metric is first read at: `contrasted`, if it compares the two answers."""
        return as_scored(self, self.tokenize(prompts), self.metric(metric))

    def decode(self, tokens: Iterable[int], *, continuing: bool = False) -> str:
        """The text of some tokens. If they are `continuing` a text, no tokenizer drops their leading space."""
        if self.adapter.tokenizer is None:
            return " ".join(map(str, tokens))
        vocabulary = self.encoder.vocabulary
        return vocabulary.decode_continuation(tokens) if continuing else vocabulary.decode(tokens)

    def token_texts(self, tokens: Iterable[int]) -> list[str]:
        """What each token adds to a text, its leading space included. Parts of a character are written as bytes."""
        text_of = str if self.adapter.tokenizer is None else self.encoder.vocabulary.token_text
        return [text_of(int(token)) for token in tokens]

    def each(self, edit: Edit, layers: int | Sequence[int] | None = None) -> list[Edit]:
        """One edit for every layer and every head or neuron that `edit` covers: the variants of a sweep."""
        site, chosen = self.site(edit.site), self.layers(edit.site, layers)
        named = edit.head if edit.head is not None else edit.neuron
        covered = edit.units if edit.units is not None else [(edit.layer, named)]
        places: dict[tuple[int, int | None], None] = {}
        for layer, index in covered:
            indices = range(site.shape[0]) if site.unit and index is None else [index]
            own = chosen if layer is None else [one for one in self.layers(edit.site, [layer]) if one in chosen]
            places |= dict.fromkeys((one, unit) for one in own for unit in indices)
        kind = "neuron" if edit.neuron is not None else "head" if edit.head is not None else site.unit or "head"
        return [replace(edit, layer=layer, units=None, **{kind: index}) for layer, index in places]  # type: ignore[arg-type]

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """Within this block, text that one call computed is not computed again by the next. A run is one such block."""
        with self._turn:
            state = [(p.data_ptr(), p._version) for p in self._parameters], [(*h,) for h in self._hook_tables]
            if state != self._state:  # A weight or a hook has changed.
                self._forget()
            self._sharing, self._state = self._sharing + 1, state
        try:
            yield
        finally:
            with self._turn:
                self._sharing -= 1
                if not self._sharing:
                    self._forget()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Held for one call. No other thread runs the model meanwhile."""
        with self._turn, self.sharing():
            yield

    def _forget(self) -> None:
        self.executor.pool = None
        self._lens.forget()

    def read(
        self,
        prompts: Inputs,
        site: str,
        at: At = "last",
        layers: int | Sequence[int] | None = None,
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
        with self.in_use():
            return gather(self.executor, plan)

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
        variants = [variants] if isinstance(variants, Edit) else list(variants)
        check_cells(len(prompts) * len(variants))
        with self.in_use(), torch.no_grad():
            values = sweep(self, prompts, edits_of(base), variants, metric)
        return Sweep(values[:, 1:], values[:, 0], prompts, variants)

    def trace(
        self, prompts: Inputs, sites: Sequence[str], metric: str | Metric, edits: Sequence[Edit] = ()
    ) -> Iterator[Trace]:
        """Activations at every layer and position of some sites, with the metric's gradients, a batch at a time."""
        sites = [sites] if isinstance(sites, str) else sites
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
        given = [item if isinstance(item, Prompt) else self.encoder.encode(item, False) for item in listed(prompts)]
        with self.in_use():
            return generate(self, self.executor, given, max_tokens, edits_of(edits), temperature, seed, stop)

    def normalize(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        """The final norm. With `like`, its linear part at the scale of that residual, so that parts add up."""
        with self._turn:
            return self._lens.normalize(x, like)

    def unembed(self, x: Tensor, tokens: Tensor | slice = slice(None), *, norm: bool = True) -> Tensor:
        """[..., d_model] to logits: all, a slice, or those of `tokens` [..., k], which broadcast against `x`."""
        with self._turn:
            try:
                return self._lens.project(self.normalize(x) if norm else x, tokens)
            finally:
                if not self._sharing:
                    self._lens.forget()

    def top_among(self, x: Tensor, tokens: Tensor, *, norm: bool = True) -> Tensor:
        """Each [..., d_model] vector's top token if among its [..., k] tokens, else -1. Cheaper than `unembed`."""
        with self.in_use():
            return self._lens.top_among(self.normalize(x) if norm else x, tokens)


def check_cells(cells: int) -> None:
    """Refuse a sweep of more examples times variants than can be held."""
    if cells > MAX_CELLS:
        raise PatchlensError(
            f"This sweep has {cells:,} cells in one chunk, and the limit is {MAX_CELLS:,}. "
            "Choose fewer layers or positions, or estimate all cells at once with the method `attribution`."
        )
