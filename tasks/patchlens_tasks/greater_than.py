"""The greater-than task (Hanna et al. 2023), with a word list of our own."""

import random
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from patchlens import Example, Output, PatchlensError, Task, option
from patchlens_tasks.ioi import fill

_EVENTS = [
    "war",
    "siege",
    "famine",
    "drought",
    "reign",
    "voyage",
    "dispute",
    "alliance",
    "occupation",
    "rebellion",
    "expedition",
    "feud",
    "truce",
    "blockade",
    "partnership",
    "dynasty",
    "plague",
    "campaign",
    "construction",
    "marriage",
]
# GPT-2 splits each of these years into its century and its last two digits.
_YEARS = list(product((16, 17), range(2, 99)))


class GreaterThan(Task):
    """`The siege lasted from the year 1732 to the year 17`. The corrupt year ends in 01, and the span is `year`.

    Use the metric `greater_than`.
    """

    n: int = option(100, "The number of prompts.", ge=1, le=len(_EVENTS) * len(_YEARS))
    seed: int = option(0, "Seed of the prompts.")

    def examples(self) -> Iterator[Example]:
        for number, (event, (century, year)) in enumerate(
            random.Random(self.seed).sample(list(product(_EVENTS, _YEARS)), self.n)
        ):
            template = f"The {event} lasted from the year {century}{{year}} to the year {century}"
            (prompt, spans), (corrupt, _) = fill(template, year=f"{year:02d}"), fill(template, year="01")
            later, earlier = f"{year + 1:02d}", f"{year - 1:02d}"
            yield Example(str(number), prompt, later, earlier, corrupt, spans, tags={"year": year}, separator="")


def later_years(output: Output) -> Tensor:
    """For the task `greater-than`: the probability of the later two-digit years, less that of the others."""
    years = output.model.tokenize([Example(str(year), "in 17", f"{year:02d}", separator="") for year in range(100)])
    if any(len(year.answer_tokens) != 1 for year in years) or any("year" not in p.example.tags for p in output.prompts):
        raise PatchlensError("greater_than needs a tag `year`, and a tokenizer with one token for each of 00 to 99.")
    starts = torch.tensor([int(prompt.example.tags["year"]) for prompt in output.prompts])
    signs = torch.where(torch.arange(100) > starts[:, None], 1.0, -1.0).to(output.residual.device)
    return (output.logprobs[..., [year.answer_tokens[0] for year in years]].exp() * signs[:, None]).sum(-1)
