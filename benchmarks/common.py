"""Timing, the command line, and tables."""

import json
import random
import subprocess
import sys
import time
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

import patchlens

SMOL, GPT2, PYTHIA = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "EleutherAI/pythia-70m"
ROOT = Path(__file__).resolve().parents[1]
# A child's own getrusage would start from this process's peak, so it reads the peak of its new address space.
_MEASURED = """import atexit, re
from patchlens.cli import main
atexit.register(lambda: open("peak", "w").write(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()"""


def timed(function, *arguments, **keywords):
    started = time.perf_counter()
    result = function(*arguments, **keywords)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


@cache
@torch.no_grad()
def peak_rate():
    """FLOP/s of the fastest float32 product that this machine's CPU offers."""
    x, weight = torch.randn(2048, 1024), torch.randn(1024, 1024)
    return 2 * 2048 * 1024**2 / min(timed(f, x, weight)[0] for f in (patchlens.linear, torch.mm) for _ in range(20))


class Command(NamedTuple):
    wall: float
    peak_gib: float
    stdout: str

    @property
    def run(self):
        return patchlens.show(self.stdout.split()[1])


def cli(*arguments):
    wall, done = timed(
        subprocess.run, [sys.executable, "-c", _MEASURED, *map(str, arguments)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return Command(wall, int(Path("peak").read_text()) / 2**20, done.stdout)


def cli_run(method, model, task, params=None, task_options=None, *more):
    flags = [
        part
        for flag, options in (("-P", params), ("-T", task_options))
        for pair in (options or {}).items()
        for part in (flag, "{}={}".format(*pair))
    ]
    return cli("run", method, "--model", model, "--task", task, "--device", "cpu", "--force", *flags, *more)


def duration(run):
    """From the run's first write to its last: all but start-up."""
    return (run.info["finished_at"] - run.info["started_at"]).total_seconds()


def write_pairs(count, lengths, shared, differing):
    """A file of random clean and corrupt prompts, which differ in their last tokens."""
    rng, path = random.Random(0), f"pairs-{count}-{max(lengths)}.jsonl"

    def draw(size):
        return [rng.randrange(1000, 20_000) for _ in range(size)]

    prefix, rows = draw(shared), []
    for i in range(count):
        prompt, (answer, wrong) = prefix + draw(lengths[i % len(lengths)] - shared), draw(2)
        rows.append(
            {
                "prompt": prompt,
                "corrupt_prompt": prompt[:-differing] + draw(differing),
                "answer": answer,
                "wrong_answer": wrong,
            }
        )
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    return path, rows


@lru_cache(maxsize=1)
def bridge(name):
    from transformer_lens.model_bridge import TransformerBridge
    from transformers.utils import logging

    logging.disable_progress_bar()
    return TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32).eval()


def agree(ours, theirs, tolerance):
    """The largest difference, which must be within the tolerance."""
    ours, theirs = (
        torch.as_tensor(x.to_list() if hasattr(x, "to_list") else x).float().flatten().cpu() for x in (ours, theirs)
    )
    assert ours.shape == theirs.shape, f"{len(ours)} numbers beside {len(theirs)}"
    error = float((ours - theirs).abs().max())
    assert error <= tolerance, f"The numbers differ by {error}."
    return f"{error:.0e}" if error else "0"


def header(*names):
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print(
        "| "
        + " | ".join(
            f"{c:,.0f}" if isinstance(c, float) and c >= 100 else f"{c:.3g}" if isinstance(c, float) else str(c)
            for c in cells
        )
        + " |",
        flush=True,
    )


def times(ratio):
    return f"{ratio:,.0f}x" if ratio >= 20 else f"{ratio:.1f}x" if ratio >= 0.95 else f"{ratio:.2f}x"
