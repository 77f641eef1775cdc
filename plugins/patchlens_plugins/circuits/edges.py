"""Edges of the computational graph: from what writes to the residual stream, to what reads it later.

A sender is the embedding, a head or an MLP. A receiver is one head's q, k or v, an MLP, or the logits.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from patchlens import Activations, Edit, Model, Prompt, Read, Trace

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


def changes(model: Model, target: Sequence[Prompt], source: Sequence[Prompt]) -> Iterator[tuple[list[int], Tensor]]:
    """Some examples, and [example, sender, position, d_model]: how each sender's output differs in the source."""
    reads = [Read("resid_pre", "all", [0]), Read("result", "all"), Read("mlp_out", "all")]
    for examples, (ours,) in model.stream_variants(target, (), reads):
        theirs = model.read_many([source[e] for e in examples], reads)
        embed, heads, mlp = (new.values.sub_(old.values) for new, old in zip(theirs, ours, strict=True))
        del ours, theirs
        change = heads.new_empty(len(examples), len(senders(model)), *embed.shape[2:])
        by_layer = change[:, 1:].unflatten(1, (model.n_layers, -1))
        change[:, :1], by_layer[:, :, :-1], by_layer[:, :, -1] = embed, heads.transpose(2, 3), mlp
        del heads
        yield examples, change


def _stream(model: Model, receiver: End) -> tuple[str, int]:
    """The residual that a receiver reads."""
    if receiver.layer is None:
        return "resid_post", model.n_layers - 1
    return "resid_mid" if receiver.site == "mlp_in" and "resid_mid" in model.sites else "resid_pre", receiver.layer


def estimates(model: Model, trace: Trace, change: Tensor) -> Iterator[tuple[list[End], Tensor]]:
    """Receivers, and [example, earlier sender, receiver] estimates, one input of one layer at a time."""

    length = trace.activations["resid_pre", 0].shape[1]
    if len(trace.examples) < len(change) or length < change.shape[2]:
        change = change[trace.examples, :, -length:]

    def through(site: str, receiver: End) -> Tensor:
        key = site, receiver.layer or 0
        gradient = trace.gradients[key]
        if receiver.head is not None:
            gradient = gradient * (torch.arange(gradient.shape[2], device=gradient.device) == receiver.head)[:, None]
        return torch.autograd.grad(
            trace.activations[key], trace.activations[_stream(model, receiver)], gradient, retain_graph=True
        )[0]

    def dot(count: int, gradients: list[Tensor]) -> Tensor:
        return change[:, :count].flatten(2) @ torch.stack(gradients, 1).flatten(2).to(change).mT

    for layer in range(model.n_layers):
        before = 1 + layer * (model.n_heads + 1)
        for site in "qkv":
            ends = [End(site, layer, head) for head in range(model.site(site).shape[0])]
            yield ends, dot(before, [through(site, end) for end in ends])
        mlp = End("mlp_in", layer, None)
        yield [mlp], dot(before + model.n_heads * ("resid_mid" in model.sites), [through("mlp_out", mlp)])
    yield [End("logits", None, None)], dot(change.shape[1], [trace.gradients["resid_post", model.n_layers - 1]])


def exact_edits(
    model: Model, prompts: Sequence[Prompt], change: Tensor, edges: Sequence[tuple[End, End]]
) -> list[Edit]:
    """For each edge, the edit by which its receiver alone sees its sender's change."""
    order, edits = senders(model), []
    for sender, receiver in edges:
        stream, layer = _stream(model, receiver)
        edit = Edit(
            stream, layer, at="all", value=Activations(change[:, [order.index(sender)]], stream, [layer]), add=True
        )
        if receiver.layer is not None:
            site = "mlp_out" if receiver.site == "mlp_in" else receiver.site
            edit = Edit(site, layer, receiver.head, at="all", value=model.read(prompts, site, "all", [layer], [edit]))
        edits.append(edit)
    return edits
