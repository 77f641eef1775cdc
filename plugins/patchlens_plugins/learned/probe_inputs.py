"""What a probe sees of a prompt, and so could learn by heart.

A probe that meets the same input in training and in testing scores well on any label, even a coin flip. An activation
is decided by the tokens up to its position, and it shows which word stands there, whatever came before.
"""

import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from patchlens import Model, PatchlensError, Prompt
from patchlens_plugins.learned import probe_items
from patchlens_plugins.learned.probe_features import Subset
from patchlens_plugins.learned.probe_items import NO_KEY, Numbers
from patchlens_plugins.learned.probe_labels import Labels
from patchlens_plugins.learned.splits import COMMON_SHARE, Likeness, Split, Tie, split_examples

_OTHER_HOLD_OUT = "If a probe may meet the same text in training and testing, use -P held_out=prefix or prompt."


@dataclass(frozen=True)
class Inputs:
    """The inputs of one subset's probes. `positions` and `held_out` are the options of `probing`."""

    model: Model
    prompts: Sequence[Prompt]
    labels: Mapping[str, Labels]  # By tag.
    positions: Sequence[str]
    held_out: str
    is_embedding: bool  # Every probed activation is that of one token, without its context.

    @property
    def is_each(self) -> bool:
        return list(self.positions) == ["each"]

    def indices(self) -> list[Sequence[int]]:
        """Each prompt's probed tokens."""
        if self.is_each:
            if len({len(prompt.tokens) for prompt in self.prompts}) > 1:
                raise PatchlensError("Probing `each` position needs prompts of one length. Use a span or an index.")
            return [prompt.positions("all") for prompt in self.prompts]
        found = [[prompt.positions(f"{name}[-1]")[0] for name in self.positions] for prompt in self.prompts]
        if any(len(set(indices)) < len(indices) for indices in found):
            raise PatchlensError("The two positions of the pair are the same token in some example.")
        return list(found)

    def ties(self) -> list[list[Tie]]:
        """For each prompt, what keeps it on one side of the split with the others that have it."""
        found: list[list[Tie]] = [[] for _ in self.prompts]
        for name, values in self._shared():
            # What all examples have tells a probe nothing about any one of them.
            if len(set(values)) == 1:
                continue
            for ties, prompt, value in zip(found, self.prompts, values, strict=True):
                ties.append((name, (prompt.example.subset, value)))
        return found

    def unseen(self, is_test: Tensor) -> Tensor:
        """[token, test example]: whether no training example has the same input there. One row, unless `each`.

        One split serves all tokens, and it cannot part the few ways in which prompts begin.
        """
        if not self.is_each:
            return torch.ones(1, int(is_test.sum()), dtype=torch.bool)
        rows = []
        for token in range(len(self.prompts[0].tokens)):
            inputs = torch.tensor([hash(self._input(prompt, [token])) for prompt in self.prompts])
            is_harmless = self.held_out == "prompt" or bool((inputs == inputs[0]).all())
            rows.append(~torch.isin(inputs[is_test], inputs[~is_test]) | is_harmless)
        return torch.stack(rows)

    def likenesses(self) -> Iterator[tuple[str, str, Numbers]]:
        """Each further way in which the prompts may be alike: its name, the tag, and a key per prompt."""
        if self.held_out != "text":
            return
        indices, found = self.indices(), dict[str, Sequence[Hashable]]()
        if self._has_words:
            for span in dict.fromkeys(name for prompt in self.prompts for name in prompt.example.spans or ()):
                found[f"text in the span {span}"] = [self._text(prompt, span) for prompt in self.prompts]
        seen = []
        if not self._has_own_split:
            seen = self._as_words([self._input(prompt, at) for prompt, at in zip(self.prompts, indices, strict=True)])
        if seen and self.is_each:
            found["start"] = self._first_varied_inputs()
        elif seen:
            probed = [[prompt.tokens[index] for index in at] for prompt, at in zip(self.prompts, indices, strict=True)]
            found["probed token"] = self._as_words(probed)
        for tag, labels in self.labels.items():
            for name, values in found.items():
                yield name, tag, probe_items.without_common(_numbered(values), labels)
            if seen:
                yield "rare run of tokens", tag, probe_items.item_keys(seen, labels)

    @property
    def _has_own_split(self) -> bool:
        return bool(self.prompts[0].example.split)

    @property
    def _has_words(self) -> bool:
        """A task of token ids that splits itself has few symbols, and means each to be on both sides."""
        return isinstance(self.prompts[0].example.prompt, str) or not self._has_own_split

    def _shared(self) -> Iterator[tuple[str, Sequence[Hashable]]]:
        """Each kind of tie, with every prompt's value."""
        indices = self.indices()
        yield "prompt", [prompt.tokens for prompt in self.prompts]
        if self.held_out == "prompt":
            return
        if self.is_each:
            if self.held_out == "prefix" and not self._has_own_split:
                yield "start", self._first_varied_inputs()
            return
        inputs = [self._input(prompt, at) for prompt, at in zip(self.prompts, indices, strict=True)]
        yield "probed tokens" if self.is_embedding else "tokens up to the probed position", inputs
        if self.held_out == "text" and self._has_words:
            for span in filter(None, map(self._span_name, self.positions)):
                yield "probed text", [self._text(prompt, span) for prompt in self.prompts]

    def _input(self, prompt: Prompt, indices: Sequence[int]) -> tuple[int, ...]:
        """Numbers that decide the activations at those tokens."""
        if self.is_embedding:
            return tuple(prompt.tokens[index] for index in indices)
        return prompt.tokens[: max(indices) + 1]

    def _first_varied_inputs(self) -> Sequence[Hashable]:
        """The inputs at the first token where none is common. A split that is made for it serves the later ones too."""
        for token in range(len(self.prompts[0].tokens)):
            inputs = [self._input(prompt, [token]) for prompt in self.prompts]
            if max(Counter(inputs).values()) <= COMMON_SHARE * len(inputs):
                return inputs
        return range(len(self.prompts))

    def _as_words(self, texts: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
        """The tokens, with one id for those that differ only in case or in the space around them."""
        ids, first = sorted(set[int]().union(*texts)), dict[str, int]()
        words = [word.strip().casefold() for word in self.model.token_texts(ids)]
        same = {token: first.setdefault(word, token) for token, word in zip(ids, words, strict=True)}
        return [tuple(map(same.__getitem__, text)) for text in texts]

    def _span_name(self, position: str) -> str | None:
        """The span that `subject` or `subject[0]` lies in."""
        names = (position, position.rpartition("[")[0])
        return next((name for name in names if name in self.prompts[0].spans), None)

    def _text(self, prompt: Prompt, span: str) -> Hashable:
        """A span's words, whatever their case and the space before them. A prompt without it is like no other."""
        if span not in prompt.spans:
            return (prompt.id,)
        return self.model.decode(prompt.tokens[index] for index in prompt.positions(span)).strip().casefold()


def split_subsets(subsets: Sequence[Inputs], test_share: float, seed: int) -> list[Subset]:
    """All subsets are split at once, since a problem or an entity may be in several."""
    examples = [prompt.example for inputs in subsets for prompt in inputs.prompts]
    ties = [own for inputs in subsets for own in inputs.ties()]
    split = split_examples(examples, test_share, seed, ties, _likenesses_of(subsets), _OTHER_HOLD_OUT)
    return [_subset(inputs, split) for inputs in subsets]


def _subset(inputs: Inputs, split: Split) -> Subset:
    """A subset with its sides. Says what cannot be scored."""
    examples = [prompt.example for prompt in inputs.prompts]
    name = examples[0].subset
    where = f" in subset {name}" if name else ""
    is_test = torch.tensor([split.sides[example.id] == "test" for example in examples])
    groups = torch.tensor([split.groups[example.id] for example in examples])
    tested = int(is_test.sum())
    if min(tested, len(examples) - tested) < 2:
        raise PatchlensError(
            f"Too few unrelated examples to split{where}: {tested} of {len(examples)} fall to the test side, and "
            "each side needs 2. Examples stay together if they share a prompt, problem, entity or probed text. "
            f"Add more varied ones. {_OTHER_HOLD_OUT}"
        )
    for tag, labels in inputs.labels.items():
        if len(labels.values[~is_test].unique()) == 1:
            print(f"The tag {tag!r} has one value in training{where}, so its probes learn nothing.", file=sys.stderr)
        elif not labels.classes and len(labels.values[is_test].unique()) == 1:
            print(f"The tag {tag!r} has one value in testing{where}, so it has no R².", file=sys.stderr)
    unseen = inputs.unseen(is_test)
    if unscored := (~unseen.any(1)).nonzero()[:, 0].tolist():
        print(
            f"Tokens {', '.join(map(str, unscored))} have no score{where}: there, every test example has the same "
            "input as a training example. -P held_out=prompt scores them all the same.",
            file=sys.stderr,
        )
    return Subset(
        name, examples, inputs.indices(), dict(inputs.labels), is_test, groups[is_test], unseen, list(inputs.prompts)
    )


def _likenesses_of(subsets: Sequence[Inputs]) -> list[Likeness]:
    """The likenesses of all subsets' prompts, in that order. Prompts of two subsets are never alike."""
    total, start = sum(len(inputs.prompts) for inputs in subsets), 0
    keys, decided = dict[tuple[str, str], list[Hashable]](), Counter[tuple[str, str]]()
    for inputs in subsets:
        end = start + len(inputs.prompts)
        for name, tag, own in inputs.likenesses():
            if (name, tag) not in keys:
                keys[name, tag] = [None] * total
            keys[name, tag][start:end] = [None if key == NO_KEY else (start, key) for key in own.tolist()]
            decided[name, tag] += probe_items.count_decided(own, inputs.labels[tag])
        start = end
    return [Likeness(name, keys[name, tag], decided[name, tag]) for name, tag in keys]


def _numbered(values: Iterable[Hashable]) -> Numbers:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])
