"""Llama-2 7B's shape in bfloat16, with random weights, under a cap of 24 GiB."""

import polars as pl
import torch

import common
import patchlens
from common import header, row, timed, times

OPTIONS = {"weights": "random"}
EXAMPLES = 128


@torch.no_grad()
def _one_pass_per_head(raw, rows):
    """Seconds per example, from batches of eight."""
    tokens = torch.tensor([one["corrupt_prompt"] for one in rows[:8]], device="cuda")
    passes = [timed(raw, tokens, logits_to_keep=1, use_cache=False)[0] for _ in range(4)]
    return min(passes) / len(tokens) * 1024


def llama():
    if not torch.cuda.is_available():
        print("Not measured: there is no GPU.")
        return
    card = torch.cuda.get_device_properties(0)
    torch.cuda.set_per_process_memory_fraction(min(1.0, 23 * 2**30 / card.total_memory))  # 1 GiB is for CUDA itself.
    model, path = patchlens.load("llama2-7b", device="cuda", **OPTIONS), common.write_pairs(EXAMPLES, [640], 590, 1)
    rows = pl.read_ndjson(path).to_dicts()
    with patchlens.Lab(model=model) as lab:
        lab.run("patching", task=rows[:2], params={"positions": "last"})
        ours = timed(lab.run, "patching", task=path, params={"positions": "last"})[0] / EXAMPLES
    theirs = _one_pass_per_head(model.adapter.module, rows)
    study, _ = timed(patchlens.study, "cot", model=model, params={"scale": "paper", "correct_only": False})
    header(
        "Card, with random weights",
        "Sweep, ms per example",
        "One pass per head",
        "Gain",
        "Paper-scale study, minutes",
        "Peak GiB",
    )
    row(card.name, ours * 1e3, theirs * 1e3, times(theirs / ours), study / 60, torch.cuda.max_memory_reserved() / 2**30)
