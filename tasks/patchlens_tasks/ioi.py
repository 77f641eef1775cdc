"""Indirect object identification (Wang et al. 2022), with templates and word lists of our own."""

import random
from collections.abc import Iterator
from string import Formatter
from typing import Literal

from patchlens import Example, Span, Task, option

# Each is one token after a space for GPT-2, Pythia and SmolLM2.
_NAMES = [
    "Aaron",
    "Adam",
    "Alice",
    "Amy",
    "Andrew",
    "Anna",
    "Brian",
    "Carl",
    "Chris",
    "Daniel",
    "David",
    "Emily",
    "Emma",
    "Eric",
    "Frank",
    "George",
    "Grace",
    "Hannah",
    "Helen",
    "Henry",
    "Jack",
    "James",
    "Jane",
    "Jason",
    "Jennifer",
    "John",
    "Julia",
    "Karen",
    "Kate",
    "Kevin",
    "Laura",
    "Lisa",
    "Lucy",
    "Mark",
    "Martin",
    "Mary",
    "Michael",
    "Nancy",
    "Paul",
    "Peter",
    "Rachel",
    "Robert",
    "Ruth",
    "Sarah",
    "Scott",
    "Simon",
    "Steven",
    "Susan",
    "Thomas",
    "Tom",
]
_PLACES = ["market", "library", "park", "beach", "museum", "bank", "airport", "hotel"]
_THINGS = ["book", "ticket", "pen", "coin", "letter", "sandwich", "map", "key"]
_TEMPLATES = (
    "When {A} and {B} arrived at the {place}, {S2} gave a {thing} to",
    "After {A} and {B} walked to the {place}, {S2} handed a {thing} to",
    "While {A} and {B} were waiting at the {place}, {S2} gave a {thing} to",
    "Then, {A} and {B} drove to the {place}. {S2} gave a {thing} to",
    "Later, {A} and {B} met at the {place}, and {S2} offered a {thing} to",
    "Then, {A} and {B} spent a day at the {place}. {S2} passed a {thing} to",
    "When {A} and {B} found a {thing} at the {place}, {S2} chose to give it to",
    "Then, {A} and {B} bought a {thing} at the {place}. {S2} decided to hand it to",
    "Then, {A} and {B} had a long talk at the {place}, and afterwards {S2} lent a {thing} to",
    "After {A} and {B} went back to the {place}, {S2} wanted to give a {thing} to",
)


def fill(template: str, **values: str) -> tuple[str, dict[str, Span]]:
    """A template's text, and the span of each field."""
    text, spans = "", {}
    for literal, name, _, _ in Formatter().parse(template):
        text += literal
        if name:
            spans[name], text = (len(text), len(text) + len(values[name])), text + values[name]
    return text, spans


class Ioi(Task):
    """`When Mary and John arrived at the park, John gave a pen to`: Mary, not John. The spans are IO, S1 and S2."""

    n: int = option(100, "The number of prompts.", ge=1, le=500_000)
    corrupt: Literal["names", "swap"] = option("names", "Three new names, or the other name as the second subject.")
    seed: int = option(0, "Seed of the prompts.")

    def examples(self) -> Iterator[Example]:
        rng, seen = random.Random(self.seed), set[str]()
        while (number := len(seen)) < self.n:
            io, subject, *others = rng.sample(_NAMES, 5)
            form, order = number // 2 % len(_TEMPLATES), ("ABBA", "BABA")[number % 2]
            first, second = ("{IO}", "{S1}") if order == "ABBA" else ("{S1}", "{IO}")
            template = _TEMPLATES[form].format(
                A=first, B=second, S2="{S2}", place=rng.choice(_PLACES), thing=rng.choice(_THINGS)
            )
            prompt, spans = fill(template, IO=io, S1=subject, S2=subject)
            names = others if self.corrupt == "names" else [io, subject, io]
            corrupt, moved = fill(template, IO=names[0], S1=names[1], S2=names[2])
            if prompt not in seen:
                seen.add(prompt)
                tags = {"template": form, "order": order}
                yield Example(str(number), prompt, io, subject, corrupt, spans, moved, tags=tags, separator=" ")
