"""The other methods, each beside the same analysis on TransformerLens."""

from typing import NamedTuple

import polars as pl
import torch

import common
import lens_scripts as scripts
import patchlens
from common import GPT2, SMOL, agree, header, row, timed, times
from sweeps import layer_flops

ALL_HEADS = "SELECT layer, head FROM range(30) a(layer), range(9) b(head) ORDER BY ALL"


class Case(NamedTuple):
    method: str
    params: dict
    script: object
    column: str
    where: dict = {}
    table: str | None = None
    repeats: int = 1  # How many calls of the script make the whole analysis.
    passes: float = 1  # Whole forward passes, over the distinct tokens, that it cannot do without.
    last_tokens: float = 0  # And passes of one token per example.
    unembedded: int = 0  # Vectors per example that need the whole vocabulary.


COT = [
    Case("evaluate", {}, scripts.evaluate, "answer_prob", unembedded=1),
    Case("logit-lens", {"site": "result"}, scripts.logit_lens, "answer_prob", unembedded=270),
    Case("attention", {"keys": "source"}, scripts.attention, "mass"),
    Case("flow", {}, scripts.flow, "nodes", table="flow_trees"),
    Case(
        "ablation",
        {"mode": "growing", "ablate": "zero", "heads": ALL_HEADS},
        scripts.pruning_point,
        "value",
        {"size": 135},
        None,
        21,
        1,
        20,
        21,
    ),
]
IOI = [
    Case("evaluate", {}, scripts.evaluate, "answer_prob", unembedded=1),
    Case("path-patching", {}, scripts.direct_effect, "value", {"layer": 9, "head": 9}, None, 144, 2, 78 * 2 / 3),
    Case(
        "faithfulness",
        {"ranking": "9.9,9.6,10.0", "sizes": "1,2,3"},
        scripts.faithfulness_point,
        "value",
        {"ranking": "given", "k": 1},
        None,
        7,
        9,
    ),
    Case("attribution", {"site": "z"}, scripts.attribution, "estimate", passes=3),
    Case("logit-attribution", {}, scripts.logit_attribution, "share", {"site": "result"}),
    Case("generate", {"max_tokens": 16}, scripts.generate, "token_ids", last_tokens=15, unembedded=16),
]


def floor(model, prompts, case):
    distinct = len({prompt.tokens[:end] for prompt in prompts for end in range(1, len(prompt.tokens) + 1)})
    per_token = model.n_layers * sum(layer_flops(model, len(prompts[0].tokens) / 2))
    unembedding = 2 * model.weight("W_U").numel() * case.unembedded * len(prompts)
    return (per_token * (case.passes * distinct + case.last_tokens * len(prompts)) + unembedding) / common.peak_rate()


@torch.no_grad()
def _peer(bridge, batches, case):
    """Seconds per example, and the numbers."""
    needs_caches = case.script in (scripts.direct_effect, scripts.faithfulness_point)
    seconds, values = 0.0, []
    for batch in batches:
        once, caches = timed(lambda batch=batch: [scripts.both_caches(bridge, batch)] if needs_caches else [])
        taken, found = timed(case.script, bridge, batch, *caches)
        seconds += once + taken * case.repeats
        values.append(found.flatten())
    return seconds / sum(map(len, batches)), torch.cat(values)


def compare():
    header("Seconds in all", "Examples", "patchlens", "Floor", "TransformerLens", "Gain", "Largest difference")
    for name, task, sizes, cases in ((SMOL, "prontoqa", [20], COT), (GPT2, "ioi", [200, 1], IOI)):
        model, bridge = patchlens.load(name, device="cpu"), common.bridge(name)
        with patchlens.Lab(model=model) as lab:
            lab.run("evaluate", task="ioi", task_options={"n": 1})
            for size in sizes:
                prompts = model.tokenize(lab.task(task, {"n": size}).examples())
                alike = [prompt for prompt in prompts if len(prompt.tokens) == len(prompts[0].tokens)]
                # Long prompts go one at a time, a sample of every subtask. Short ones go in one batch.
                batches = [[prompt] for prompt in prompts[::21]] if task == "prontoqa" else [alike[:50]]
                _peer(bridge, batches[:1], cases[0])
                for case in cases:
                    seconds, run = timed(lab.run, case.method, task=task, params=case.params, task_options={"n": size})
                    each, values = _peer(bridge, batches[: 3 if case.repeats > 1 else None], case)
                    frame = run.frame(case.table).filter(True, **case.where)
                    ours = [
                        frame.filter(example_id=p.id)[case.column]
                        for batch in batches[: 3 if case.repeats > 1 else None]
                        for p in batch
                    ]
                    error = agree(
                        pl.concat(ours).explode() if case.method == "generate" else pl.concat(ours), values, 1e-3
                    )
                    theirs = each * len(prompts)
                    row(
                        f"`{case.method}`, {task}",
                        len(prompts),
                        seconds,
                        floor(model, prompts, case),
                        theirs,
                        times(theirs / seconds),
                        error,
                    )
