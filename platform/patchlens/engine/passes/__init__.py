"""The arithmetic of one pass: its edits, its reads, its kernels and its logits."""
