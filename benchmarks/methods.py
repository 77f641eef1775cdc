"""Every method through Python and the command line, beside the same analysis on TransformerLens and on nnsight."""

import common
import libraries
import patchlens
import peers
import scripts
from cases import cases
from common import GPT2, PYTHIA, SMOL, SMOL_360M, agree, fastest, header, row, times
from floors import Floor, peak_rate

_SHARE = 0.95  # Of the numbers that must agree. Sharp attention and near ties magnify rounding in single cells.
_COT = "evaluate", "ablation", "logit-lens", "attention", "flow"


def _workloads():
    """A title, a model, a task with its options, and the methods if not all."""
    mixed = common.write_pairs(16, [10, 37, 64, 120], 0, 4)
    yield "Pythia-70m, 1 prompt of 10 tokens", PYTHIA, common.write_pairs(1, [10], 0, 3), {}, None
    yield "Pythia-70m, 1 prompt of 2,000 tokens", PYTHIA, common.write_pairs(1, [2000], 0, 5), {}, None
    yield "Pythia-70m, 1,000 `ioi` prompts", PYTHIA, "ioi", {"n": 1000}, None
    yield "GPT-2, 1 `ioi` prompt", GPT2, "ioi", {"n": 1}, None
    yield "SmolLM2-360M, 16 prompts of 10 to 120 tokens", SMOL_360M, mixed, {}, None
    yield "SmolLM2-135M, 200 `prontoqa` prompts", SMOL, "prontoqa", {"n": 20}, _COT


def compare():
    for title, name, task, options, chosen in _workloads():
        model, *both = libraries.load(name)
        print(f"\n### {title}\n")
        header("Seconds", "Python", "Floor", "TransformerLens", "nnsight", "Gain", "Command", "Its gain", "Difference")
        with patchlens.Lab(model=model) as lab:
            prompts = model.tokenize(lab.task(task, options).examples())
            for method, case in cases(model).items():
                if method not in (chosen or [method]) or (method == "probing" and len(prompts) < 8):
                    continue
                seconds, run = fastest(lab.run, method, task=task, params=case.params, task_options=options)
                theirs, error = peers.measure(name, both, model.adapter, prompts, case, run, _SHARE)
                wall = common.cli_run(method, name, task, case.params, options).wall
                script = min(start + taken for start, taken in zip(libraries.startup(name), theirs, strict=True))
                least, gain = case.floor(Floor(model), prompts), times(min(theirs) / seconds)
                row(f"`{method}`", seconds, least, *theirs, gain, wall, times(script / wall), error)


def spectrum():
    header("Seconds", "patchlens", "Floor", "torch.linalg", "Gain", "Largest relative difference")
    for name, rows in ((PYTHIA, 100), (PYTHIA, None), (SMOL_360M, None)):
        model = patchlens.load(name, device="cpu")
        weight = model.weight("W_E")[:rows]
        with patchlens.Lab(model=model) as lab:
            seconds, run = fastest(lab.run, "spectrum", params={"rows": rows})
        theirs, values = fastest(scripts.spectrum, weight)
        error = agree(run.frame().filter(matrix="model")["singular_value"].to_torch() / values, values**0, 1e-3)
        least = 2 * 3 * weight.numel() * min(weight.shape) / peak_rate()  # Twice: half a Gram matrix, and a projection.
        title = f"{name.partition('/')[2]}'s embedding, {len(weight):,} by {weight.shape[1]}"
        row(title, seconds, least, theirs, times(theirs / seconds), error)
