"""Generation under edits. Each step is a plan, and the pool keeps what earlier steps computed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from patchlens.engine.edits import Activations, At, Edit, Read
from patchlens.engine.passes.writes import generator_for
from patchlens.engine.plan.compiler import compile_plan, seed_names
from patchlens.engine.scheduling.executor import Executor
from patchlens.engine.text.prompts import Prompt, Tokens, check_length
from patchlens.errors import PatchlensError

if TYPE_CHECKING:
    from patchlens.engine.model import Model


@dataclass(frozen=True)
class Generation:
    prompt: Prompt
    tokens: Tokens
    text: str


def generate(
    model: Model,
    executor: Executor,
    prompts: Sequence[Prompt],
    max_tokens: int,
    edits: Sequence[Edit],
    temperature: float,
    seed: int,
    stop: str | None,
) -> list[Generation]:
    adapter = executor.adapter
    if max_tokens < 0 or not temperature >= 0:
        raise PatchlensError("Neither max_tokens nor the temperature can be negative.")
    for prompt in prompts:
        check_length(adapter, prompt.id, len(prompt.tokens) + max_tokens - 1)
    for edit in edits:
        by_position = isinstance(edit.value, Activations) and edit.value.values.shape[2] > 1
        if edit.at in ("all", "generated") and (by_position or isinstance(edit.value, list | tuple)):
            raise PatchlensError("An edit of generated tokens needs a value that does not depend on the position.")
    generators = [generator_for(name) for name in seed_names(prompts, seed)]
    made: list[Tokens] = [()] * len(prompts)
    owners, going = [object() for _ in prompts], list(range(len(prompts)))
    end_tokens = adapter.end_tokens
    if end_tokens is None:
        end_tokens = () if adapter.tokenizer is None else (adapter.tokenizer.eos_token_id,)
    for _ in range(max_tokens):
        ends = [len(prompt.tokens) + len(tokens) for prompt, tokens in zip(prompts, made, strict=True)]
        places: dict[str, At] = {
            "prompt": "all",
            "all": [range(end) for end in ends],
            "generated": [range(len(prompt.tokens), end) for prompt, end in zip(prompts, ends, strict=True)],
        }
        placed = [replace(e, at=places.get(e.at, e.at)) if isinstance(e.at, str) else e for e in edits]
        read = Read("resid_post", [[end - 1] for end in ends], [adapter.n_layers - 1])
        plan = replace(compile_plan(adapter, prompts, placed, (), [read], more=made, seed=seed), steps=owners)
        final = torch.cat([outputs[0][:, 0, 0, 0] for _, _, outputs in executor.blocks(plan.select(going))])
        logits = model.unembed(final).cpu()
        for e, row, token in zip(list(going), logits, logits.numpy().argmax(-1).tolist(), strict=True):
            if temperature:
                # With the largest logit at 0, and in float64, no temperature is too small.
                chances = ((row - row.max()).double() / temperature).softmax(-1).float()
                token = int(torch.multinomial(chances, 1, generator=generators[e]))
            made[e] += (token,)
            if token in end_tokens or (stop and stop in model.decode(made[e], continuing=True)):
                going.remove(e)
        if not going:
            break
    texts = [model.decode(tokens, continuing=True) for tokens in made]
    return [Generation(*parts) for parts in zip(prompts, made, texts, strict=True)]
