"""Sweeps over every head: the yardsticks, and shapes of input that nothing was tuned to."""

from statistics import fmean

import polars as pl
import torch

import common
import patchlens
import peers
from common import GPT2, PYTHIA, SMOL, agree, header, row, timed, times

# Model, examples, lengths, shared tokens, differing tokens, positions.
YARDSTICKS = {
    "cot": (SMOL, 64, [600], 550, 1, "last"),
    "span": (SMOL, 64, [600], 550, 30, "all"),
    "ioi": (GPT2, 64, [15], 0, 5, "all"),
}
SHAPES = {
    "SmolLM2-360M, 300 tokens, last": ("HuggingFaceTB/SmolLM2-360M", 8, [300], 200, 4, "last"),
    "Pythia-160m, 40 tokens, last 12 differ": ("EleutherAI/pythia-160m", 8, [40], 0, 12, "all"),
    "Pythia-70m, 10 tokens, 1,000 examples": (PYTHIA, 1000, [10], 0, 3, "all"),
    "Pythia-70m, 10 tokens, 1 example": (PYTHIA, 1, [10], 0, 3, "all"),
    "Pythia-70m, 2,000 tokens, no shared prefix": (PYTHIA, 4, [2000], 0, 5, "all"),
    "Pythia-70m, 2,000 tokens, 1 example, last": (PYTHIA, 1, [2000], 0, 5, "last"),
    "Pythia-70m, 8 to 200 tokens, mixed": (PYTHIA, 64, [8, 23, 57, 111, 200, 14, 90, 35], 0, 4, "all"),
    "Pythia-70m, 20 tokens that all differ": (PYTHIA, 32, [20], 0, 20, "all"),
    "GPT-2, 12 tokens that all differ, `each`": (GPT2, 4, [12], 0, 12, "each"),
    "GPT-2, 15 tokens, 1 example": (GPT2, 1, [15], 0, 5, "all"),
}


def layer_flops(model, keys):
    """For one token in one layer: k and v; q and attention; the output projection and the MLP."""
    (heads, size), width = model.site("z").shape, model.site("resid_pre").shape[0]
    total = 2 * sum(p.numel() for p in model.adapter.layers[0].parameters() if p.ndim == 2)
    kv, q = 4 * width * model.site("k").shape[0] * size, 2 * width * heads * size
    return kv, q + 4 * keys * heads * size, total - kv - q


def floor(model, count, lengths, shared, differing, positions):
    """Seconds per example for the multiply-adds that no exact method can skip, at the machine's peak rate."""

    def flops(length):
        (kv, attention, rest), top, total = layer_flops(model, length - differing / 2), model.n_layers - 1, 0
        for suffix in {"last": [1], "all": [differing], "each": range(1, differing + 1)}[positions]:
            edited = suffix if positions == "all" else 1
            above = (
                edited * rest + below * suffix * (kv + attention + rest) + suffix * kv + attention + rest
                for below in range(top)
            )
            total += model.n_heads * (sum(above) + rest)
        return total + (length - shared + shared / count + differing) * model.n_layers * sum(
            layer_flops(model, length / 2)
        )

    return fmean(map(flops, lengths)) / common.peak_rate()


def against_peers(model, name, rows, lengths, positions, frame, contenders):
    """Each peer's seconds per example, and the largest difference from patchlens's numbers."""
    seconds, error, layer = dict.fromkeys(contenders, 0.0), 0.0, model.n_layers // 2
    for length in lengths:
        chosen = [i for i, one in enumerate(rows) if len(one["prompt"]) == length][: max(1, 480 // length)]
        clean, corrupt = (torch.tensor([rows[i][side] for i in chosen]) for side in ("prompt", "corrupt_prompt"))
        answers = torch.tensor([[rows[i]["answer"], rows[i]["wrong_answer"]] for i in chosen])
        at = {"last": slice(-1, None), "all": slice(None), "each": slice(-2, -1)}[positions]
        ours = frame.filter(pl.col("example_id").is_in(list(map(str, chosen))), layer=layer)
        ours = ours.filter(token_index=length - 2) if positions == "each" else ours
        for peer in contenders:
            heads = list(range(model.n_heads if peer is peers.hand_tuned or clean.numel() < 100 else 4))
            target = common.bridge(name) if peer is peers.transformer_lens else model.adapter
            taken, values = peer(target, clean, corrupt, answers, layer, heads, at)
            cells = model.n_layers * model.n_heads * (length if positions == "each" else 1)
            seconds[peer] += taken / values.numel() * cells / len(lengths)
            error = max(
                error,
                float(
                    agree(ours.filter(pl.col("head") < len(heads))["value"], values, 2e-2 if "pythia" in name else 1e-3)
                ),
            )
    return list(seconds.values()), f"{error:.0e}"


def yardsticks():
    header(
        "Seconds per example",
        "patchlens",
        "Floor",
        "TransformerLens",
        "nnsight",
        "Hand-tuned",
        "Gain on the faster library",
        "On hand-tuned",
        "Largest difference",
        "Peak GiB",
    )
    for title, (name, count, lengths, shared, differing, positions) in YARDSTICKS.items():
        path, rows = common.write_pairs(count, lengths, shared, differing)
        done, model = (
            common.cli_run("patching", name, path, {"positions": positions}),
            patchlens.load(name, device="cpu"),
        )
        ours, contenders = common.duration(done.run) / count, (peers.transformer_lens, peers.nnsight, peers.hand_tuned)
        (lens, sight, hand), error = against_peers(model, name, rows, lengths, positions, done.run.frame(), contenders)
        least = floor(model, count, lengths, shared, differing, positions)
        row(
            title,
            ours,
            least,
            lens,
            sight,
            hand,
            times(min(lens, sight) / ours),
            times(hand / ours),
            error,
            done.peak_gib,
        )


def shapes():
    header(
        "Seconds per example",
        "patchlens",
        "Floor",
        "TransformerLens",
        "nnsight",
        "Gain on the faster library",
        "Largest difference",
    )
    for title, (name, count, lengths, shared, differing, positions) in SHAPES.items():
        (path, rows), model = common.write_pairs(count, lengths, shared, differing), patchlens.load(name, device="cpu")
        with patchlens.Lab(model=model) as lab:
            lab.run("patching", task=rows[:1], params={"positions": "last", "layers": model.n_layers - 1})
            seconds, run = timed(lab.run, "patching", task=path, params={"positions": positions})
        theirs, error = against_peers(
            model, name, rows, lengths, positions, run.frame(), (peers.transformer_lens, peers.nnsight)
        )
        least = floor(model, count, lengths, shared, differing, positions)
        row(title, seconds / count, least, *theirs, times(min(theirs) * count / seconds), error)


def plugin():
    """The tutorial's method beside the built-in one, on the same edits."""
    header("Seconds", "`patching`", "The tutorial's method", "Share of the speed", "Largest difference")
    for title in ("cot", "ioi"):
        name, _, lengths, shared, differing, positions = YARDSTICKS[title]
        path, _ = common.write_pairs(32, lengths, shared, differing)
        with patchlens.Lab(
            model=patchlens.load(name, device="cpu"), plugins=[common.ROOT / "examples/head_swap.py"]
        ) as lab:
            lab.run("evaluate", task=path, task_options={"n": 1})
            theirs, own = timed(lab.run, "swap-heads", task=path, params={"position": positions})
            ours, builtin = timed(lab.run, "patching", task=path, params={"positions": positions, "direction": "noise"})
        row(title, ours, theirs, f"{ours / theirs:.0%}", agree(builtin.frame()["value"], own.frame()["value"], 1e-3))
