"""Generation under edits: one pass over the prompts, and then one step for each new token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from patchlens.engine.edits import Edit
from patchlens.engine.passes.writes import generator_for
from patchlens.engine.plan.compiler import is_by_position
from patchlens.engine.plan.plan import Plan
from patchlens.engine.readout.call import Call
from patchlens.engine.replay.suffixes import Prefixes, SuffixPass
from patchlens.engine.scheduling.executor import Executor, check_each_finite
from patchlens.engine.text.prompts import Prompt, Tokens, check_same_length
from patchlens.errors import PatchlensError


@dataclass(frozen=True)
class Generation:
    prompt: Prompt
    tokens: Tokens
    text: str


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    is_finished: Callable[[Tokens], bool]


def generate(call: Call, prompts: Sequence[Prompt], edits: Sequence[Edit], sampling: Sampling) -> list[Tokens]:
    if sampling.max_tokens < 0 or not sampling.temperature >= 0:
        raise PatchlensError("Neither max_tokens nor the temperature can be negative.")
    if not prompts or not sampling.max_tokens:
        return [() for _ in prompts]
    executor, budget = call.executor, call.executor.budget
    ends = [len(prompt.tokens) + sampling.max_tokens - 1 for prompt in prompts]
    # The edits are compiled once, for all the tokens that may come. Those are blank until they do.
    blanks = [(0,) * (sampling.max_tokens - 1)] * len(prompts)
    if standing := call.standing:
        call = replace(call, standing=lambda some: _placed(standing(some), some, sampling.max_tokens - 1))
    plan = replace(call.plan(prompts, _placed(edits, prompts, len(blanks[0])), more=blanks), token_by_token=True)

    def needs(examples: Sequence[int]) -> int:
        return budget.key_bytes(len(examples) * ends[examples[0]]) + 8 * len(examples) * call.adapter.vocabulary

    longest_first = sorted(range(len(prompts)), key=lambda e: -ends[e])
    written: list[Tokens] = [()] * len(prompts)
    for examples, found in executor.batches(longest_first, needs, partial(_write, call, plan, sampling)):
        for e, tokens in zip(examples, found, strict=True):
            written[e] = tokens
    return written


def _placed(edits: Sequence[Edit], prompts: Sequence[Prompt], count: int) -> list[Edit]:
    """With `prompt`, `generated` and `all` spelled out, for `count` generated tokens."""
    placed = []
    for edit in edits:
        at = edit.at if isinstance(edit.at, str) else None
        others = edit.value if isinstance(edit.value, list | tuple) else ()
        if at in ("generated", "all") and (others or is_by_position(edit)):
            raise PatchlensError("An edit of generated tokens needs a value that does not depend on the position.")
        if at in ("prompt", "generated", "all"):
            for prompt, other in zip(prompts, others, strict=False):
                check_same_length(prompt, other)
            lengths = [len(prompt.tokens) for prompt in prompts]
            spans = [range(n if at == "generated" else 0, n if at == "prompt" else n + count) for n in lengths]
            edit = replace(edit, at="all" if is_by_position(edit) else spans)
        placed.append(edit)
    return placed


def _write(call: Call, whole: Plan, sampling: Sampling, examples: list[int]) -> list[Tokens]:
    """The continuations of one batch."""
    executor, plan = call.executor, whole.select(examples)
    generators = [generator_for(seed) for seed in plan.seeds]
    prefixes = None
    if executor.can_replay(plan):
        prefixes = Prefixes([len(prompt.tokens) for prompt in plan.prompts], max(map(len, plan.tokens)))
    written: list[Tokens] = [()] * len(examples)
    going = list(range(len(examples)))
    for step in range(sampling.max_tokens):
        plan = replace(plan, tokens=[prompt.tokens + written[e] for prompt, e in zip(plan.prompts, going, strict=True)])
        final = _decode(executor, plan, prefixes) if prefixes and step else _prefill(call, plan, prefixes)
        chosen = _choose(executor.lens.unembed(final), sampling.temperature, [generators[e] for e in going])
        for e, token in zip(going, chosen, strict=True):
            written[e] += (token,)
        unfinished = [i for i, e in enumerate(going) if not sampling.is_finished(written[e])]
        if not unfinished:
            break
        if len(unfinished) < len(going):
            going, plan = [going[i] for i in unfinished], plan.select(unfinished)
            if prefixes:
                prefixes.keep_only(unfinished)
    return written


def _prefill(call: Call, plan: Plan, prefixes: Prefixes | None) -> Tensor:
    """The final residual after all tokens so far. A model without replay takes every step this way."""
    plan = plan.reading_logits(call.adapter, [[len(tokens) - 1] for tokens in plan.tokens])
    return torch.cat([final[:, 0, 0, 0] for _, _, (final,) in call.executor.blocks(plan, prefixes)])


def _decode(executor: Executor, plan: Plan, prefixes: Prefixes) -> Tensor:
    """The final residual after the one token that each example has gained."""
    with executor.adapter.active(), torch.no_grad():
        final = SuffixPass(executor.adapter, plan, prefixes).run()
    check_each_finite(plan, [final], executor.adapter.dtype)
    return final


def _choose(logits: Tensor, temperature: float, generators: Sequence[torch.Generator]) -> list[int]:
    if not temperature:
        return list((logits.numpy() if logits.is_cpu else logits).argmax(-1).tolist())  # NumPy's is the faster.
    # With the largest logit at 0, and in float64, no temperature is too small.
    rows = (logits - logits.amax(-1, keepdim=True)).cpu()
    return [
        int(torch.multinomial((row.double() / temperature).softmax(-1).float(), 1, generator=generator))
        for row, generator in zip(rows, generators, strict=True)
    ]
