"""What a probe sees of a prompt, and so could learn by heart.

A probe that meets the same input in training and in testing scores well on any label, even a coin flip. An activation
is decided by the tokens up to its position, and it shows which word stands there, whatever came before.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from patchlens import Model, PatchlensError, Prompt
from patchlens_plugins.learned.splits import Tie

# What more than this share of the examples have in common is their template, such as a final "is", and not an entity.
_COMMON_SHARE = 1 / 8


@dataclass(frozen=True)
class Inputs:
    """The inputs of one subset's probes. `positions` and `held_out` are the options of `probing`."""

    model: Model
    prompts: Sequence[Prompt]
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
                if value is not None:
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

    def _shared(self) -> list[tuple[str, Sequence[Hashable]]]:
        """Each kind of tie, with every prompt's value. None ties nothing."""
        indices = self.indices()
        shared: list[tuple[str, Sequence[Hashable]]] = [("prompt", [prompt.tokens for prompt in self.prompts])]
        has_own_split = bool(self.prompts[0].example.split)
        if self.held_out == "prompt" or (self.is_each and has_own_split):
            return shared
        if self.is_each:
            token = self._first_varied_token()
            if token is None:
                return shared
            indices = [[token]] * len(self.prompts)
        inputs = [self._input(prompt, at) for prompt, at in zip(self.prompts, indices, strict=True)]
        shared.append(("probed tokens" if self.is_embedding else "tokens up to the probed position", inputs))
        return shared if self.held_out == "prefix" else [*shared, *self._entities(indices, has_own_split)]

    def _entities(self, indices: list[Sequence[int]], has_own_split: bool) -> list[tuple[str, Sequence[Hashable]]]:
        """Ties by what stands at a probed position: a span's text, and elsewhere any token that is not common."""
        found: list[tuple[str, Sequence[Hashable]]] = []
        spans = {i: name for i, position in enumerate(self.positions) if (name := self._span_name(position))}
        # A task of token ids that splits itself has few symbols, and means each to be on both sides.
        if isinstance(self.prompts[0].example.prompt, str) or not has_own_split:
            found += [("probed text", [self._text(prompt, name) for prompt in self.prompts]) for name in spans.values()]
        if has_own_split or len(spans) == len(self.positions):
            return found
        tokens, starts = [], []
        for prompt, at in zip(self.prompts, indices, strict=True):
            tokens.append(tuple(prompt.tokens[index] for i, index in enumerate(at) if i not in spans))
            starts.append(self._input(prompt, [min(at)]))  # The earlier half of a pair is an input in its own right.
        return [*found, ("probed token", _without_common(tokens)), ("start", _without_common(starts))]

    def _input(self, prompt: Prompt, indices: Sequence[int]) -> tuple[int, ...]:
        """Numbers that decide the activations at those tokens."""
        if self.is_embedding:
            return tuple(prompt.tokens[index] for index in indices)
        return prompt.tokens[: max(indices) + 1]

    def _first_varied_token(self) -> int | None:
        """The first token at which no input is common. A split that is made for it serves the later ones too."""
        for token in range(len(self.prompts[0].tokens)):
            if None not in _without_common([self._input(prompt, [token]) for prompt in self.prompts]):
                return token
        return None

    def _span_name(self, position: str) -> str | None:
        """The span that `subject` or `subject[0]` lies in."""
        names = (position, position.rpartition("[")[0])
        return next((name for name in names if name in self.prompts[0].spans), None)

    def _text(self, prompt: Prompt, span: str) -> str:
        """A span's words, whatever their case and the space before them."""
        return self.model.decode(prompt.tokens[index] for index in prompt.positions(span)).strip().casefold()


def _without_common(values: Sequence[Hashable]) -> list[Hashable]:
    """The values, with None in place of the common ones."""
    counts = Counter(values)
    return [None if counts[value] > _COMMON_SHARE * len(values) else value for value in values]
