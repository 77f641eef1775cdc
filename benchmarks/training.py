"""One knapsack epoch, early and late in training."""

from pathlib import Path

import torch

import common
import patchlens
from common import header, row, timed, times
from floors import peak_rate
from patchlens_models import checkpoints

LATE = 20_000


def plain_epoch(folder, epoch, examples):
    """Seconds per epoch of the usual TransformerLens loop, and its first loss."""
    bridge = checkpoints.load_model(folder, epoch, "cpu").train()
    tokens, labels = torch.tensor([e.prompt for e in examples]), torch.tensor([e.answer for e in examples])
    optimizer = torch.optim.AdamW(bridge.parameters(), 1e-3, betas=(0.9, 0.98), weight_decay=1.0)

    def step():
        loss = torch.nn.functional.cross_entropy(bridge(tokens)[:, -1].double(), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    loss = step()
    return sorted(timed(step)[0] for _ in range(15))[7], loss


def epochs():
    run = common.cli("train", "knapsack", "--epochs", LATE + 1000, "--out", "model", "--device", "cpu").run
    examples = list(patchlens.Registry().task("knapsack", {"only": "train"}).examples())
    # Forward and twice backward, for the MLP's input, its output folded with the unembedding, and 43 cells of 4 heads.
    least = 6 * len(examples) * (128 * 512 + 512 * 11 + 43 * 128) / peak_rate()
    header("Milliseconds per epoch", "patchlens", "Floor", "TransformerLens", "Gain", "Difference in loss")
    for epoch in (1000, LATE):
        ours = run.frame("chunks").filter(chunk=epoch // 1000 + 1)["seconds"].item() / 1000
        theirs, loss = plain_epoch(Path("model"), epoch, examples)
        error = common.agree(run.frame().filter(epoch=epoch)["train_loss"], [loss], 1e-5)
        row(f"From epoch {epoch:,}", ours * 1e3, least * 1e3, theirs * 1e3, times(theirs / ours), error)
