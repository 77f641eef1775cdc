"""The model object that methods get, and that `patchlens.load` returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from patchlens.contracts.adapter import Adapter, Site
from patchlens.contracts.metric import Metric, Output
from patchlens.engine.budget import Budget
from patchlens.engine.edits import Activations, At, Edit, Read, Sweep, Variant, edits_of
from patchlens.engine.plan.compiler import Standing, layers_of, site_of
from patchlens.engine.readout import reading
from patchlens.engine.readout.call import Call
from patchlens.engine.readout.decoding import Decoded, decode
from patchlens.engine.readout.generation import Generation, Sampling, generate
from patchlens.engine.readout.gradients import Gradients, Trace, gradients, trace
from patchlens.engine.readout.reading import Block
from patchlens.engine.readout.scoring import as_scored, likelihoods, sweep
from patchlens.engine.scheduling.executor import Executor
from patchlens.engine.text.encoder import Encoder
from patchlens.engine.text.inputs import Inputs, listed
from patchlens.engine.text.prompts import Prompt, Tokens, check_same_length, common_prefix
from patchlens.engine.text.spelling import check_joins
from patchlens.errors import PatchlensError, unknown

MAX_CELLS = 50_000_000


class Model:
    """A model that runs prompts under edits. Wherever it takes prompts, it also takes text, examples or token ids."""

    def __init__(self, adapter: Adapter, metrics: Mapping[str, Metric] | None = None) -> None:
        self.adapter, self.metrics = adapter, dict(metrics or {})
        self.seed = 0  # Of the generators that edit functions get.
        self.encoder, self.executor = Encoder(adapter), Executor(adapter)
        self._standing: Standing | None = None

    @property
    def _call(self) -> Call:
        self.executor.refresh()
        return Call(self.executor, self.seed, self._standing, partial(Output, self))

    def under(self, standing: Standing | None) -> Model:
        """The same model, with the edits that `standing` gives for any prompts made in every pass. None lifts them."""
        edited = copy(self)
        edited._standing = standing
        return edited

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
    def budget(self) -> Budget:
        """For work of a method's own on the device: `bytes` is what one batch may hold."""
        return self.executor.budget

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
        with self.executor.turn:
            prompts = [self._prompt(item, answers) for item in listed(inputs)]
            if guessed := [prompt for prompt in prompts if prompt._join_is_guessed]:
                check_joins(self.encoder, guessed, partial(likelihoods, self._call))
        return prompts

    def _prompt(self, item: Any, answers: bool) -> Prompt:
        if not isinstance(item, Prompt):
            return self.encoder.encode(item, answers)
        is_as_wanted = answers or not (item.right_answers or item.completion_tokens)
        return item if is_as_wanted else self.encoder.encode(item.example, answers=False)

    def as_scored(self, prompts: Inputs, metric: str | Metric) -> list[Prompt]:
        """The prompts up to the token that a metric is first read at: `contrasted`, if it compares the two answers."""
        return as_scored(self._call, self.tokenize(prompts), self.metric(metric))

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

    def sharing(self) -> AbstractContextManager[None]:
        """Within this block, text that one call computed is not computed again by the next. A run is one such block."""
        return self.executor.sharing()

    def token_keys(self, prompts: Inputs) -> list[list[int]]:
        """For each token, a number that it shares with the tokens of other prompts that have the same activations."""
        return reading.token_keys(self._call.plan(self.tokenize(prompts)))

    def differing(self, prompts: Sequence[Prompt], others: Sequence[Prompt]) -> list[range]:
        """For pairs of equal length: the positions from the first at which their activations can differ."""
        edited = [self._call.plan(side).first_base_edit() for side in (prompts, others)]
        found = []
        for prompt, other, *first_edits in zip(prompts, others, *edited, strict=True):
            check_same_length(prompt, other)
            first = min(common_prefix(prompt.tokens, other.tokens), len(prompt.tokens) - 1, *first_edits)
            found.append(range(first, len(prompt.tokens)))
        return found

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
        return reading.gather(self.executor, self._call.plan(self.tokenize(prompts), base, variants, reads, more))

    def stream(
        self,
        prompts: Inputs,
        sites: Sequence[str],
        at: At = "last",
        layers: int | Sequence[int] | None = None,
        edits: Sequence[Edit] = (),
    ) -> Iterator[Block]:
        """Reads of any size, in blocks that fit in memory. Each has equally many positions of some examples."""
        reads = [Read(site, at, self.layers(site, layers)) for site in ([sites] if isinstance(sites, str) else sites)]
        return reading.stream(self.executor, self._call.plan(self.tokenize(prompts), edits, reads=reads))

    def stream_variants(
        self, prompts: Inputs, variants: Sequence[Variant], reads: Sequence[Read], base: Sequence[Edit] = ()
    ) -> Iterator[tuple[list[int], list[list[Activations]]]]:
        """As many examples at a time as fit in memory, with what `read_variants` gives for them."""
        return reading.by_examples(self.executor, self._call.plan(self.tokenize(prompts), base, variants, reads))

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
        call = self._call
        with self.executor.in_use(), torch.no_grad():
            values = sweep(call, prompts, edits_of(base), variants, metric)
        return Sweep(values[:, 1:], values[:, 0], prompts, variants)

    def gradients(
        self, prompts: Inputs, reads: Sequence[Read], metric: str | Metric, edits: Sequence[Edit] = ()
    ) -> Iterator[Gradients]:
        """Activations with the metric's gradients by them, for as many examples at a time as fit in memory."""
        return gradients(self._call, self.tokenize(prompts), reads, self.metric(metric), edits)

    def trace(
        self, prompts: Inputs, sites: Sequence[str], metric: str | Metric, edits: Sequence[Edit] = ()
    ) -> Iterator[Trace]:
        """Like `gradients` at every layer and position, but from plain passes whose autograd graph is kept."""
        sites = [sites] if isinstance(sites, str) else sites
        return trace(self._call, self.tokenize(prompts), sites, self.metric(metric), edits)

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
        end_tokens = self.adapter.end_tokens
        if end_tokens is None:
            end_tokens = () if self.adapter.tokenizer is None else (self.adapter.tokenizer.eos_token_id,)

        def is_finished(tokens: Tokens) -> bool:
            return tokens[-1] in end_tokens or bool(stop and stop in self.decode(tokens, continuing=True))

        sampling = Sampling(max_tokens, temperature, is_finished)
        written = generate(replace(self._call, seed=seed), given, edits_of(edits), sampling)
        return [
            Generation(p, tokens, self.decode(tokens, continuing=True))
            for p, tokens in zip(given, written, strict=True)
        ]

    def normalize(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        """The final norm. With `like`, its linear part at the scale of that residual, so that parts add up."""
        with self.executor.turn:
            return self.executor.lens.normalize(x, like)

    def unembed(self, x: Tensor, tokens: Tensor | slice = slice(None), *, norm: bool = True) -> Tensor:
        """[..., d_model] to logits: all, a slice, or those of `tokens` [..., k], which broadcast against `x`."""
        with self.executor.turn:
            return self.executor.lens.project(self.normalize(x) if norm else x, tokens)

    def lens(self, x: Tensor, tokens: Tensor, *, k: int = 1, norm: bool = True) -> Decoded:
        """For any number of [..., d_model] vectors: the top k tokens, and the log-probability and rank of `tokens`."""
        with self.executor.in_use():
            return decode(self.executor.lens, x, tokens, k, norm)

    def top_among(self, x: Tensor, tokens: Tensor, *, norm: bool = True) -> Tensor:
        """Each [..., d_model] vector's top token if among its [..., k] tokens, else -1. Cheaper than `unembed`."""
        with self.executor.in_use():
            return self.executor.lens.top_among(self.normalize(x) if norm else x, tokens)


def check_cells(cells: int) -> None:
    """Refuse a sweep of more examples times variants than can be held."""
    if cells > MAX_CELLS:
        raise PatchlensError(
            f"This sweep has {cells:,} cells in one chunk, and the limit is {MAX_CELLS:,}. "
            "Choose fewer layers or positions, or estimate all cells at once with the method `attribution`."
        )
