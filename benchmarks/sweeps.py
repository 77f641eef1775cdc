"""Sweeps over every head: the yardsticks, and shapes of input that nothing was tuned to."""

import cases
import common
import hand_tuned
import libraries
import patchlens
import peers
import scripts
from common import GPT2, PYTHIA, SMOL, SMOL_360M, agree, fastest, header, row, timed, times
from floors import Floor

# Model, examples, lengths, shared tokens, differing tokens, positions.
YARDSTICKS = {
    "cot": (SMOL, 64, [600], 550, 1, "last"),
    "span": (SMOL, 64, [600], 550, 30, "all"),
    "ioi": (GPT2, 64, [15], 0, 5, "all"),
}
SHAPES = {
    "SmolLM2-360M, 300 tokens of which 200 are shared, `last`": (SMOL_360M, 8, [300], 200, 4, "last"),
    "Pythia-160m, 40 tokens of which 12 differ": ("EleutherAI/pythia-160m", 8, [40], 0, 12, "all"),
    "Pythia-70m, 2,000 tokens, no shared prefix": (PYTHIA, 4, [2000], 0, 5, "all"),
    "Pythia-70m, 20 tokens that all differ": (PYTHIA, 32, [20], 0, 20, "all"),
    "GPT-2, 12 tokens that all differ, `each`": (GPT2, 4, [12], 0, 12, "each"),
}
_COLUMNS = "Seconds per example", "patchlens", "Floor", "TransformerLens", "nnsight", "Gain", "Difference"


def _cells(name, prompts, positions, seconds, run):
    model, *both = libraries.load(name)
    case = cases.patching(model, positions, len(prompts[0].tokens))
    theirs, error = peers.measure(name, both, model.adapter, prompts, case, run)
    each = (total / len(prompts) for total in (seconds, case.floor(Floor(model), prompts), *theirs))
    return *each, times(min(theirs) / seconds), error


def _prompts(model, path):
    return model.tokenize(patchlens.Lab().task(path).examples())


def yardsticks():
    header(*_COLUMNS, "Hand-tuned", "Gain on it", "Peak GiB")
    for title, (name, count, lengths, shared, differing, positions) in YARDSTICKS.items():
        path = common.write_pairs(count, lengths, shared, differing)
        done, model = common.cli_run("patching", name, path, {"positions": positions}), libraries.load(name)[0]
        seconds, prompts, layer = common.duration(done.run), _prompts(model, path), model.n_layers // 2
        batch = prompts[: max(1, 256 // lengths[0])]  # Each is copied once per head, and larger batches are slower.
        hand, values = hand_tuned.patching(model.adapter, batch, layer, scripts.POSITIONS[positions])
        agree(done.run.frame().filter(layer=layer)["value"][: values.numel()], values, common.tolerance(name))
        cells = _cells(name, prompts, positions, seconds, done.run)
        row(title, *cells, hand, times(hand * count / seconds), done.peak_gib)


def shapes():
    header(*_COLUMNS)
    for title, (name, count, lengths, shared, differing, positions) in SHAPES.items():
        path, model = common.write_pairs(count, lengths, shared, differing), libraries.load(name)[0]
        with patchlens.Lab(model=model) as lab:
            seconds, run = fastest(lab.run, "patching", task=path, params={"positions": positions})
        row(title, *_cells(name, _prompts(model, path), positions, seconds, run))


def plugin():
    """The tutorial's method beside the built-in one, on the same edits."""
    header("Seconds", "`patching`", "The tutorial's method", "Share of the speed", "Largest difference")
    for title in ("cot", "ioi"):
        name, _, lengths, shared, differing, positions = YARDSTICKS[title]
        path = common.write_pairs(32, lengths, shared, differing)
        with patchlens.Lab(
            model=patchlens.load(name, device="cpu"), plugins=[common.ROOT / "examples/head_swap.py"]
        ) as lab:
            lab.run("evaluate", task=path, task_options={"n": 1})
            theirs, own = timed(lab.run, "swap-heads", task=path, params={"position": positions})
            ours, builtin = timed(lab.run, "patching", task=path, params={"positions": positions, "direction": "noise"})
        row(title, ours, theirs, f"{ours / theirs:.0%}", agree(builtin.frame()["value"], own.frame()["value"], 1e-3))
