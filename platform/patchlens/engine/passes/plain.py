"""The plain executor: whole forward passes, in batches of equal length."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from patchlens.contracts.adapter import Adapter
from patchlens.engine.passes.tap import Finished, Tap
from patchlens.engine.plan.plan import Ints, Plan


def grouped(keys: Iterable[object]) -> list[list[int]]:
    """The indices of equal keys."""
    groups = defaultdict(list)
    for i, key in enumerate(keys):
        groups[key].append(i)
    return list(groups.values())


def run_plain(adapter: Adapter, plan: Plan, batch_tokens: int) -> list[Tensor]:
    outputs = plan.outputs(adapter)
    variants = np.arange(-1, plan.n_variants)
    for group in grouped(map(len, plan.tokens)):
        sequences = max(1, batch_tokens // len(plan.tokens[group[0]]))
        step = max(1, sequences // len(group))
        for e in range(0, len(group), sequences):
            for v in range(0, len(variants), step):
                examples, chosen = group[e : e + sequences], variants[v : v + step]
                tokens, table, tap = prepare_pass(adapter, plan, examples, chosen)
                tap.add_reads(plan, examples, table, outputs, chosen)
                tap.stop_early = True
                with suppress(Finished):
                    adapter.forward(tokens, tap)
    return outputs


def prepare_pass(adapter: Adapter, plan: Plan, examples: Sequence[int], variants: Ints) -> tuple[Tensor, Ints, Tap]:
    """The tokens of a pass over examples of one length, its table of rows, and a tap with its edits."""
    tokens = torch.tensor([plan.tokens[e] for e in examples], device=adapter.device)
    table = np.arange(tokens.numel()).reshape(tokens.shape)
    tap = Tap(adapter, tokens.numel())
    tap.add_edits(plan, examples, table, variants)
    return tokens.repeat(len(variants), 1), table, tap
