"""How long a library takes to give a run's numbers, from a sample of its prompts and cells."""

import polars as pl
import torch

import common
import patchlens
import scripts
from cases import RIDGE
from common import agree, fastest

_PEER_TOKENS = 1024  # Per batch. Larger batches are no faster on a CPU.


def measure(name, libraries, adapter, prompts, case, run, share=1.0):
    """Each library's seconds, and the largest difference from the run's numbers."""
    one = _probed if run.method == "probing" else _scripted
    seconds, ours, theirs = zip(*(one(library, adapter, prompts, case, run) for library in libraries), strict=True)
    return seconds, agree(pl.concat(ours), torch.cat(theirs), common.tolerance(name), share)


def _sample(prompts):
    """Up to four batches of one length each, from the shortest to the longest."""
    groups = sorted(patchlens.grouped(len(p.tokens) for p in prompts), key=lambda group: len(prompts[group[0]].tokens))
    chosen = dict.fromkeys((2 * i + 1) * len(groups) // 8 for i in range(4))
    return [
        [prompts[e] for e in groups[i][: max(1, _PEER_TOKENS // len(prompts[groups[i][0]].tokens))]] for i in chosen
    ]


def _size(prompts):
    return sum(len(prompt.tokens) for prompt in prompts)


@torch.no_grad()
def _peer(library, adapter, batch, case):
    """The seconds for one batch, the cells of each example that were computed, and their numbers."""
    if case.masks is None:
        seconds, values = fastest(case.script, library, adapter, batch)
        return seconds, slice(None), values
    once, z = fastest(lambda: [scripts.all_z(library, adapter, [getattr(p, s) for p in batch]) for s in case.sides])
    count = min(len(case.masks), max(1, _PEER_TOKENS // _size(batch)))
    cells = [(2 * i + 1) * len(case.masks) // (2 * count) for i in range(count)]
    seconds, values = fastest(case.script, library, batch, case.masks[cells], *z)
    return once + seconds / count * (case.passes or len(case.masks)), cells, values


def _scripted(library, adapter, prompts, case, run):
    """A library's seconds for all prompts, scaled up from a sample; our numbers for that sample; and its own."""
    frame, batches = run.frame(case.table).filter(True, **case.where), _sample(prompts)
    if frame[case.column].dtype == pl.List:
        frame = frame.explode(case.column)
    seconds, ours, theirs = 0.0, [], []
    for batch in batches:
        taken, cells, values = _peer(library, adapter, batch, case)
        seconds += taken
        for prompt, own in zip(batch, values, strict=True):
            ours.append(frame.filter(example_id=prompt.id)[case.column][cells])
            theirs.append(own.flatten()[: len(ours[-1]) if run.method == "generate" else None])  # We stop at the end.
    return seconds * _size(prompts) / sum(map(_size, batches)), pl.concat(ours), torch.cat(theirs)


@torch.no_grad()
def _probed(library, adapter, prompts, case, run):
    """Probes need every example, so nothing is sampled."""
    tested = set(run.frame("probe_samples").filter(split="test")["example_id"])
    groups = [[prompts[e] for e in group] for group in patchlens.grouped(len(p.tokens) for p in prompts)]
    ordered = [prompt for group in groups for prompt in group]
    target = torch.tensor([prompt.example.tags["template"] for prompt in ordered])
    is_test = torch.tensor([prompt.id in tested for prompt in ordered])

    def analysis():
        parts = [case.script(library, adapter, group[e : e + 64]) for group in groups for e in range(0, len(group), 64)]
        return scripts.probes(torch.cat(parts), target, is_test, RIDGE)

    seconds, values = fastest(analysis)
    return seconds, run.frame()["score"], values
