"""The store, start-up, Ray and scaling."""

import os
import subprocess
import sys

import torch

import common
import libraries
import patchlens
from common import GPT2, PYTHIA, SMOL, agree, cli, cli_run, duration, header, python, row, timed
from patchlens import Example, example_ids
from patchlens.host.discovery.registry import Entry
from patchlens_plugins.interventions.patching import Baseline, Patch, Patching

# Each method, with options that suit the task ioi.
METHODS = {
    "evaluate": {},
    "patching": {"positions": "last"},
    "ablation": {"metric": "logit_diff"},
    "path-patching": {},
    "attribution": {},
    "faithfulness": {"ranking": "3.1,4.2", "positions": "last"},
    "logit-lens": {},
    "logit-attribution": {},
    "attention": {},
    "flow": {},
    "generate": {"max_tokens": 4},
    "probing": {"label": "order", "epochs": 10},
    "histogram": {},
    "spectrum": {},
}


class Synthetic(Patching):
    """Writes the rows of a sweep over 1,024 heads, without a model."""

    name = "patching"
    needs_model = False

    def run(self, model, prompts):
        layers, heads, values = torch.arange(32)[:, None], torch.arange(32), torch.randn(len(prompts), 32, 32)
        shared = {"position": "last", "token_index": None}
        yield Patch.columns(
            example_id=example_ids(prompts, 3), site="z", layer=layers, head=heads, neuron=None, value=values, **shared
        )
        yield Baseline.columns(
            example_id=example_ids(prompts), subset=None, layout=None, clean=1, corrupt=0, unpatched=0, **shared
        )


class Blank(patchlens.Task):
    """Examples without content."""

    chunk_size = 1024

    def examples(self):
        return [Example(str(i), [0]) for i in range(4883)]


def store():
    with patchlens.Lab("large.duckdb") as lab:
        lab.registry.entries["method"]["patching"] = Entry(Synthetic, "benchmark", loose=True)
        seconds, runs = timed(lambda: [lab.run(Synthetic, task=Blank, params={"seed": i}) for i in range(10)])
    count = patchlens.sql("SELECT count(*) FROM patching", store="large.duckdb").item()
    query = f"FROM patching_summary WHERE run_id = '{runs[4].run_id}'"
    in_python, summary = timed(patchlens.sql, query, store="large.duckdb")
    assert summary["n"].to_list() == [4883] * 1024
    header("Rows", "Inserted per second", "One run's summary, Python", "Through the CLI", "MiB")
    command = cli("sql", query, "--format", "csv", "--store", "large.duckdb")
    row(
        f"{count:,}",
        count / seconds,
        f"{in_python:.2f} s",
        f"{command.wall:.2f} s",
        os.path.getsize("large.duckdb") / 2**20,
    )


def startup():
    run = ["-m", "patchlens", "run", "evaluate", "--model", GPT2, "--task", "ioi", "-T", "n=1", "--device", "cpu"]
    load = (
        f"import transformers as t; t.AutoModelForCausalLM.from_pretrained('{GPT2}'); "
        f"t.AutoTokenizer.from_pretrained('{GPT2}')"
    )
    header("Command", "Seconds")
    row("Importing transformers and loading GPT-2", python("-c", load))
    for library, seconds in zip(("TransformerLens", "nnsight"), libraries.startup(GPT2), strict=True):
        row(f"The same through {library}", seconds)
    row("`run`, one example", python(*run, "--force"))
    row("`run`, already stored", python(*run))
    for command in (["--help"], ["runs"], ["sql", "SELECT count(*) FROM runs"], ["schema"]):
        row(f"`{command[0]}`", python("-m", "patchlens", *command))


def ray():
    """One thread per worker. Start-up is left out by timing a second run on warm workers."""
    path = common.write_pairs(256, [15], 0, 5)
    seconds, frames = [], []
    for workers in (1, 2):
        script = f"""import torch, patchlens
torch.set_num_threads(1)
with patchlens.Lab(model={GPT2!r}, device="cpu", ray="local", workers={workers}) as lab:
    lab.run("evaluate", task={path!r}, task_options={{"n": 64}})
    lab.run("patching", task={path!r}, params={{"positions": "last"}}, force=True)"""
        subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
        seconds.append(duration(patchlens.show("last")))
        frames.append(patchlens.show("last").frame().sort("example_id", "layer", "head")["value"])
    header("One worker", "Two workers", "Gain", "Largest difference")
    row(f"{seconds[0]:.1f} s", f"{seconds[1]:.1f} s", f"{seconds[0] / seconds[1]:.2f}x", agree(*frames, 1e-3))


def _growth(title, small, large):
    short, long, memory = duration(small.run), duration(large.run), large.peak_gib / small.peak_gib
    row(title, small.wall, short, long, f"{long / short:.1f}x", small.peak_gib, f"{memory:.2f}x")


def scaling():
    """100 examples are the task's default."""
    header("Method", "Command, 100 examples", "Of which the run", "Run, 1,000 examples", "Time", "Peak GiB", "Memory")
    for method, params in METHODS.items():
        _growth(f"`{method}`", *(cli_run(method, PYTHIA, "ioi", params, {"n": n}) for n in (100, 1000)))
    paths = (common.write_pairs(n, [600], 550, 1) for n in (32, 320))
    _growth("cot, 32 and 320", *(cli_run("patching", SMOL, path, {"positions": "last"}) for path in paths))
