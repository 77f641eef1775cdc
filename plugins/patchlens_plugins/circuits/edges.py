"""Edges of the computational graph: from what writes to the residual stream, to what reads it later.

A sender is the embedding, a head or an MLP. A receiver is one head's q, k or v, an MLP, or the logits.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from patchlens import Activations, Edit, Model, Prompt, Read, Trace, grouped

T = TypeVar("T")
STREAM_SITES = {"resid_pre", "resid_mid", "resid_post", "attn_out"}


class End(NamedTuple):
    site: str
    layer: int | None
    head: int | None


def traced_sites(model: Model) -> list[str]:
    return ["resid_pre", "q", "k", "v", "mlp_out", "resid_post", *({"resid_mid"} & model.sites.keys())]


def senders(model: Model) -> list[End]:
    """In the order in which they write."""
    ends = [End("embed", None, None)]
    for layer in range(model.n_layers):
        ends += [*(End("result", layer, head) for head in range(model.n_heads)), End("mlp_out", layer, None)]
    return ends


def _changes(model: Model, target: Sequence[Prompt], source: Sequence[Prompt], at: range) -> Tensor:
    """[example, sender, position, d_model]: how each sender's output differs in the source."""
    where, width = [at] * len(target), model.site("resid_pre").shape[0]
    change = torch.zeros(len(target), len(senders(model)), len(at), width, device=model.device)
    by_layer = change[:, 1:].unflatten(1, (model.n_layers, -1))
    for side, sign in ((source, 1), (target, -1)):
        for examples, positions, (stream, heads, mlp) in model.stream(side, ["resid_pre", "result", "mlp_out"], where):
            for i, (e, own) in enumerate(zip(examples, positions, strict=True)):
                here = slice(own[0] - at.start, own[-1] + 1 - at.start)
                change[e, 0, here].add_(stream[i, 0], alpha=sign)
                by_layer[e, :, :-1, here].add_(heads[i].transpose(1, 2), alpha=sign)
                by_layer[e, :, -1, here].add_(mlp[i], alpha=sign)
    return change


def _stream(model: Model, receiver: End) -> tuple[str, int]:
    """The residual that a receiver reads."""
    if receiver.layer is None:
        return "resid_post", model.n_layers - 1
    return "resid_mid" if receiver.site == "mlp_in" and "resid_mid" in model.sites else "resid_pre", receiver.layer


def estimates(
    model: Model, trace: Trace, target: Sequence[Prompt], source: Sequence[Prompt]
) -> Iterator[tuple[tuple[End, ...], Tensor]]:
    """For the traced pairs: receivers, and [example, earlier sender, receiver] terms that add up to their estimates.

    An estimate is a sum over the positions at which a pair can differ. In a large model the senders' outputs take
    megabytes at each, so the sum is taken over as many positions at a time as fit beside the trace.
    """
    first = min(at.start for at in model.differing(target, source))
    positions = range(first, len(target[0].tokens))
    floats = len(target) * len(senders(model)) * model.site("resid_pre").shape[0]
    step = max(1, model.budget.bytes // (torch.float32.itemsize * floats))
    for start in range(0, len(positions), step):
        at = positions[start : start + step]
        yield from _terms(model, trace, _changes(model, target, source, at), at)


def _terms(model: Model, trace: Trace, change: Tensor, at: range) -> Iterator[tuple[tuple[End, ...], Tensor]]:
    """What some positions add to the estimates, one input of one layer at a time."""

    def through(site: str, receiver: End) -> Tensor:
        """The gradient by the residual, along the paths that pass through the receiver."""
        key = site, receiver.layer or 0
        gradient, residual = trace.gradients[key], trace.activations[_stream(model, receiver)]
        if receiver.head is not None:
            gradient = gradient * (torch.arange(gradient.shape[2], device=gradient.device) == receiver.head)[:, None]
        return torch.autograd.grad(trace.activations[key], residual, gradient, retain_graph=True)[0]

    def dot(count: int, gradients: Iterable[Tensor]) -> Tensor:
        here = [gradient[:, at.start : at.stop].to(change, copy=True) for gradient in gradients]
        return change[:, :count].flatten(2) @ torch.stack(here, 1).flatten(2).mT

    for layer in range(model.n_layers):
        before = 1 + layer * (model.n_heads + 1)
        for site in "qkv":
            ends = tuple(End(site, layer, head) for head in range(model.site(site).shape[0]))
            yield ends, dot(before, (through(site, end) for end in ends))
        mlp = End("mlp_in", layer, None)
        yield (mlp,), dot(before + model.n_heads * ("resid_mid" in model.sites), [through("mlp_out", mlp)])
    yield (End("logits", None, None),), dot(change.shape[1], [trace.gradients["resid_post", model.n_layers - 1]])


def exact_effects(
    model: Model, target: Sequence[Prompt], source: Sequence[Prompt], edges: Sequence[tuple[End, End]], metric: str
) -> Tensor:
    """[example, edge]: the change in the metric when the receiver alone sees its sender's output on the source."""
    effects, at = torch.zeros(len(target), len(edges)), model.differing(target, source)
    floats = max(map(len, at)) * model.site("resid_pre").shape[0]  # Of one sender's output in one example.
    places = grouped((sender.site, sender.layer) for sender, _ in edges)  # The heads of a layer are read together.
    for some in _in_parts(places, model.budget.floats // (floats * model.n_heads)):
        numbers = [number for place in some for number in place]
        for examples, changes in _changes_of(model, target, source, at, [edges[number][0] for number in numbers]):
            ours, where = [target[e] for e in examples], [at[e] for e in examples]
            for part in _in_parts(numbers, model.budget.floats // (floats * len(examples))):
                chosen = [edges[number] for number in part]
                edits = [_exact_edit(model, ours, where, changes[sender], receiver) for sender, receiver in chosen]
                sweep = model.sweep(ours, edits, metric)
                effects[torch.tensor(examples)[:, None], torch.tensor(part)] = (
                    sweep.values - sweep.baseline[:, None]
                ).cpu()
    return effects


def _changes_of(
    model: Model, target: Sequence[Prompt], source: Sequence[Prompt], at: Sequence[range], chosen: Sequence[End]
) -> Iterator[tuple[list[int], dict[End, Tensor]]]:
    """Some examples, and how each chosen sender's output differs in the source: [example, 1, position, d_model]."""
    places = list(dict.fromkeys((sender.site, sender.layer) for sender in chosen))

    def reads(where: Sequence[range]) -> list[Read]:
        return [Read("resid_pre" if site == "embed" else site, where, [layer or 0]) for site, layer in places]

    for examples, (ours,) in model.stream_variants(target, (), reads(at)):
        theirs = model.read_many([source[e] for e in examples], reads([at[e] for e in examples]))
        by_place = {place: new.values.sub_(old.values) for place, new, old in zip(places, theirs, ours, strict=True)}
        changes = {}
        for sender in chosen:
            change = by_place[sender.site, sender.layer]
            changes[sender] = change if sender.head is None else change[..., sender.head, :]
        yield examples, changes


def _in_parts(items: Sequence[T], most: int) -> list[Sequence[T]]:
    size = max(1, most)
    return [items[start : start + size] for start in range(0, len(items), size)]


def _exact_edit(model: Model, prompts: Sequence[Prompt], at: Sequence[range], change: Tensor, receiver: End) -> Edit:
    """The edit by which the receiver alone sees a change of the residual, [example, 1, position, d_model]."""
    stream, layer = _stream(model, receiver)
    edit = Edit(stream, layer, at=at, value=Activations(change, stream, [layer]), add=True)
    if receiver.layer is None:
        return edit
    site = "mlp_out" if receiver.site == "mlp_in" else receiver.site
    return Edit(site, layer, receiver.head, at=at, value=model.read(prompts, site, at, [layer], [edit]))
