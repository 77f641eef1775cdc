"""For each method: its options, the script that gives the same numbers, and its floor."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

import scripts
from floors import differing

RIDGE = 1.0


@dataclass(frozen=True)
class Case:
    params: dict
    script: Callable
    column: str  # Of the rows that the script's numbers are compared with.
    floor: Callable  # From a Floor and the prompts.
    where: dict = field(default_factory=dict)
    table: str | None = None
    # For a sweep: the [variant, layer, head] masks of its rows, its passes if it has more, and whose z it needs.
    masks: torch.Tensor | None = None
    passes: int | None = None
    sides: tuple[str, ...] = ()


def _each_head(model):
    return torch.eye(model.n_layers * model.n_heads, dtype=torch.bool).view(-1, model.n_layers, model.n_heads)


def patching(model, positions, length=None):
    """With `each`, all prompts have one length and differ at every token, and the last but one is compared."""
    each, params = _each_head(model), {"positions": positions}

    def least(floor, prompts):
        if positions == "each":
            work = sum(floor.variants(prompts, each, lambda _, n=n: n + 1, edited=1) for n in range(length))
        else:
            work = floor.variants(prompts, each, differing if positions == "all" else lambda _: 1)
        return floor.pairs(prompts) + work

    script = partial(scripts.patching, at=scripts.POSITIONS[positions])
    more = {"where": {"token_index": length - 2}, "passes": len(each) * length} if positions == "each" else {}
    return Case(params, script, "value", least, masks=each, sides=("clean",), **more)


def cases(model):
    layers, heads = model.n_layers, model.n_heads
    count = layers * heads
    each = _each_head(model)
    # An order that has nothing to do with depth, as a ranking by importance has little.
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    ranking = ",".join(f"{i // heads}.{i % heads}" for i in order.tolist())

    def first(sizes):
        return (order.argsort() < torch.tensor(sizes)[:, None]).view(-1, layers, heads)

    def reading(vectors=0):
        return lambda floor, prompts: floor.text(prompts) + vectors * len(prompts) * floor.logits

    growing, kept = first([count * i // 20 for i in range(21)]), [0, 1, 2, 4, 8, 16, 32]
    return {
        "evaluate": Case({}, scripts.evaluate, "answer_prob", reading(1)),
        "patching": patching(model, "all"),
        "ablation": Case(
            {"mode": "growing", "ablate": "zero", "heads": ranking},
            scripts.ablation,
            "value",
            lambda floor, prompts: reading(21)(floor, prompts) + floor.variants(prompts, growing),
            masks=growing,
        ),
        "path-patching": Case(
            {},
            scripts.path_patching,
            "value",
            # With all attention held, a variant needs only each later layer's output projection and MLP.
            lambda floor, prompts: floor.pairs(prompts) + len(prompts) * count * (layers + 1) / 2 * floor.rest,
            masks=each,
            sides=("clean", "corrupt"),
        ),
        "faithfulness": Case(
            {"ranking": ranking, "sizes": kept},
            scripts.faithfulness,
            "value",
            lambda floor, prompts: floor.pairs(prompts) + 2 * floor.variants(prompts, ~first(kept[1:]), differing),
            {"ranking": "given"},
            masks=~first(kept),
            passes=2 * len(kept) - 1,  # Beside a random ranking, with which the empty circuit is shared.
            sides=("corrupt",),
        ),
        "attribution": Case(
            {"site": "z"},
            scripts.attribution,
            "estimate",
            lambda floor, prompts: floor.pairs(prompts) + floor.variants(prompts, each[:1], differing),
        ),
        "logit-lens": Case({"site": "result"}, scripts.logit_lens, "answer_prob", reading(count)),
        "logit-attribution": Case({}, scripts.logit_attribution, "share", reading(), {"site": "result"}),
        "attention": Case({"keys": "0"}, scripts.attention, "mass", reading()),
        "flow": Case({}, scripts.flow, "nodes", reading(), table="flow_trees"),
        "generate": Case(
            {"max_tokens": scripts.GENERATED},
            scripts.generate,
            "token_ids",
            lambda floor, prompts: (
                reading(scripts.GENERATED)(floor, prompts)
                + sum(floor.tokens(prompt, scripts.GENERATED - 1) for prompt in prompts)
            ),
        ),
        "probing": Case(
            {"label": "template", "target": "regression", "ridge": RIDGE}, scripts.features, "score", reading()
        ),
    }
