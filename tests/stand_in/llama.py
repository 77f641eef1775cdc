"""Llama-2 7B's shape in bfloat16, on a stand-in for a 24 GiB card. As a script, it counts what a head sweep costs."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from device import cards
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import patchlens

GIB = 2**30
CAP = 23 * GIB  # CUDA itself takes the rest.


def llama_7b(tokenizer=None):
    cards.memory, cards.shapes_only = CAP, True
    config = LlamaConfig(vocab_size=len(tokenizer) if tokenizer else 32000, max_position_embeddings=4096)
    with torch.device("meta"):
        raw = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    adapter = patchlens.load(raw, tokenizer=tokenizer).adapter  # Its checks need numbers, and leave a meta model alone.
    raw.to_empty(device="gpu:0")
    return patchlens.load(adapter)


def count_head_sweep():
    """The tokenizer is the one that `-M weights=random` borrows."""
    model = llama_7b(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M"))
    cards.start_counting()
    with TemporaryDirectory() as folder:
        store = Path(folder) / "store.duckdb"
        run = patchlens.run("patching", model, "prontoqa", params={"positions": "last"}, store=store)
        examples = run.sql("SELECT count(*) FROM examples WHERE run_id = $run").item()
    print(f"{examples} examples, peak {cards.peak / GIB:.1f} GiB. Per example:")
    print(f"{cards.launches / examples:.0f} launches, {cards.waits.total() / examples:.1f} synchronisations")
    print(", ".join(f"{count / examples:.1f} {cause}s" for cause, count in cards.waits.most_common()))


if __name__ == "__main__":
    count_head_sweep()
