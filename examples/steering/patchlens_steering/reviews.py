"""Short reviews, and a measure of a prediction's mood."""

from collections.abc import Iterator
from itertools import product

import torch

from patchlens import Example, Output, Task, option

THINGS = ("film", "meal", "hotel", "book", "concert", "service")
WORDS = {
    "positive": ("great", "wonderful", "excellent", "lovely"),
    "negative": ("terrible", "awful", "horrible", "boring"),
}


class Reviews(Task):
    """Openings of reviews, tagged with their `mood`."""

    neutral: bool = option(False, "Leave out the sentence that gives the mood away.")

    def examples(self) -> Iterator[Example]:
        openings = (
            [("", "neutral")] if self.neutral else [(f"It was {w}. ", mood) for mood in WORDS for w in WORDS[mood]]
        )
        for number, (thing, (opening, mood)) in enumerate(product(THINGS, openings)):
            yield Example(str(number), f"{opening}I thought the {thing} was", tags={"mood": mood})


def positivity(output: Output) -> torch.Tensor:
    """The mean logit of some positive words, less that of some negative ones."""
    words = [output.model.tokenize(Example(word, "It was", word) for word in WORDS[mood]) for mood in WORDS]
    tokens = torch.tensor([[prompt.answer for prompt in prompts] for prompts in words])
    positive, negative = (output.model.unembed(output.residual, side).mean(-1) for side in tokens)
    return positive - negative
