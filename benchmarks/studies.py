"""The quick studies, through the command line and Python, beside an estimate for the libraries."""

import json
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch

import libraries
import patchlens
import training
from common import GPT2, SMOL, cli, fastest, header, row, timed, times
from floors import peak_rate
from patchlens.engine.passes import kernels
from patchlens.engine.scheduling.executor import Executor


def _counted(name):
    """A study's seconds, the tokens that a pass per prompt and variant would take, and its products' operations."""
    count, blocks, product = Counter(), Executor.blocks, kernels._product

    def counting_blocks(executor, plan, *prefixes):
        count["tokens"] += sum(map(len, plan.tokens)) * (plan.n_variants or 1)
        return blocks(executor, plan, *prefixes)

    def counting_product(x, weight, bias):
        count["operations"] += 2 * x.numel() * len(weight)
        return product(x, weight, bias)

    with patch.object(Executor, "blocks", counting_blocks), patch.object(kernels, "_product", counting_product):
        seconds, _ = timed(patchlens.study, name, device="cpu", store=f"{name}.duckdb", out=name)
    return seconds, count["tokens"], count["operations"]


@torch.no_grad()
def _passes(model, length, tokens):
    batch = torch.randint(1000, 20_000, (1024 // length, length))
    return min(fastest(library.run, batch, {})[0] for library in libraries.load(model)[1:]) * tokens / batch.numel()


def _training():
    query = "SELECT model, task, task_options, epoch FROM training_summary JOIN runs USING (run_id)"
    total = 0.0
    for folder, task, options, epochs in patchlens.sql(query, store="knapsack.duckdb").rows():
        examples = patchlens.Registry().task(task, json.loads(options)).examples()
        total += epochs * training.plain_epoch(Path(folder), epochs, [e for e in examples if e.split == "train"])[0]
    return total


def quick():
    header("Seconds", "Python", "Products", "A library, estimated", "Gain", "Command", "Second call", "Peak GiB")
    for name, shape in (("cot", (SMOL, 512)), ("ioi", (GPT2, 16)), ("knapsack", None)):
        first, second = (cli("study", name, "--device", "cpu", "--store", f"cli-{name}.duckdb") for _ in range(2))
        seconds, tokens, operations = _counted(name)
        theirs = _passes(*shape, tokens) if shape else _training()
        ours = seconds, operations / peak_rate()
        row(f"`{name}`", *ours, theirs, times(theirs / seconds), first.wall, second.wall, first.peak_gib)
