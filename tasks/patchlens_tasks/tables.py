"""What the tasks of token ids share: a seeded split into train and test, and a sample of the rows."""

import random
from collections.abc import Sequence
from typing import Literal

from patchlens import PatchlensError, Task, option


class TableTask(Task):
    chunk_size = 1024

    rows: int | None = option(None, "Use a random sample of this many rows. Default: all.", ge=1)
    train_share: float = option(0.3, "The share that is for training.", gt=0, lt=1)
    only: Literal["all", "train", "test"] = option("all", "Which side of the split to give.")
    seed: int = option(0, "Seed of the split, the sample and the corrupt inputs.")

    def _chosen(self, groups: Sequence[object]) -> list[tuple[int, str]]:
        """The index and split of each row to give. Rows of one group fall on the same side."""
        rng = random.Random(f"split {self.seed}")
        distinct = list(dict.fromkeys(groups))
        train = set(rng.sample(distinct, int(self.train_share * len(distinct))))
        if not train:
            raise PatchlensError(f"A train_share of {self.train_share} leaves none of {len(distinct):,} for training.")
        splits = [(i, "train" if group in train else "test") for i, group in enumerate(groups)]
        kept = [pair for pair in splits if self.only in ("all", pair[1])]
        if self.rows and self.rows > len(kept):
            side = "" if self.only == "all" else f" with only={self.only}"
            raise PatchlensError(
                f"rows is {self.rows:,}, but {self.name} has {len(kept):,}{side}. Leave rows out to take them all."
            )
        return sorted(rng.sample(kept, self.rows)) if self.rows and self.rows < len(kept) else kept
