"""Timing, the command line, and tables."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

import patchlens

SMOL, GPT2, PYTHIA = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "EleutherAI/pythia-70m"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M"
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


def fastest(function, *arguments, **keywords):
    """The best of up to seven calls, as many as fit in a second. The first call of a shape builds its kernels."""
    calls = [timed(function, *arguments, **keywords)]
    while len(calls) < 7 and sum(seconds for seconds, _ in calls) < 1:
        calls.append(timed(function, *arguments, **keywords))
    return min(seconds for seconds, _ in calls), calls[-1][1]


def python(*arguments, repeats=3):
    """The best time of a new Python process."""
    command = [sys.executable, *arguments]
    return min(timed(subprocess.run, command, capture_output=True, check=True)[0] for _ in range(repeats))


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
                "template": i % len(lengths),
            }
        )
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    return path


def tolerance(name):
    """Pythia's logits are near 1,000, so two right answers differ by more."""
    return 2e-2 if "pythia" in name else 1e-3


def agree(ours, theirs, tolerance, share=1.0):
    """The largest difference or, among tokens and counts, how many differ. A `share` must be within the tolerance."""
    ours, theirs = (torch.as_tensor(x.to_list() if hasattr(x, "to_list") else x).flatten() for x in (ours, theirs))
    assert ours.shape == theirs.shape, f"{len(ours)} numbers beside {len(theirs)}"
    errors = (ours - theirs).abs().double()
    assert errors.quantile(share) <= tolerance, f"The numbers differ by up to {errors.max()}."
    if not errors.any():
        return "0"
    return f"{errors.max():.0e}" if theirs.is_floating_point() else f"{errors.count_nonzero()} of {len(errors):,}"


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
