"""An example as the model sees it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from patchlens.contracts.adapter import Adapter
from patchlens.contracts.task import Example
from patchlens.errors import PatchlensError, unknown

Tokens = tuple[int, ...]


@dataclass(eq=False)
class Prompt:
    """An example as the model sees it."""

    example: Example = field(repr=False)
    tokens: Tokens = ()
    spans: Mapping[str, Tokens] = field(default_factory=dict)
    answer_tokens: Tokens = ()
    completion_tokens: Tokens = ()
    _wrong_answer: int | None = None
    _clean: Prompt | None = field(default=None, repr=False)
    _make_corrupt: Callable[[], Prompt] | None = field(default=None, repr=False)

    @property
    def id(self) -> str:
        return self.example.id

    @property
    def answer(self) -> int | None:
        """The answer's first token."""
        return self.answer_tokens[0] if self.answer_tokens else None

    @property
    def wrong_answer(self) -> int | None:
        """The token that the answer is compared with."""
        if self._wrong_answer is None and self.example.swaps and self._make_corrupt:
            return self.corrupt._wrong_answer
        return self._wrong_answer

    @property
    def clean(self) -> Prompt:
        return self._clean or self

    @cached_property
    def corrupt(self) -> Prompt:
        """The corrupt prompt, with the same answer and wrong answer."""
        if self._make_corrupt is None:
            raise PatchlensError(f"Example {self.id!r} has no corrupt_prompt, which this method needs.")
        return self._make_corrupt()

    def positions(self, at: str | int) -> Sequence[int]:
        """The token indices of `last`, `all`, an index, a named span, or one token of it such as `subject[-1]`."""
        whole = range(len(self.tokens))
        if at in ("last", "all"):
            return whole[-1:] if at == "last" else whole
        if at in self.spans:
            return self.spans[str(at)]
        if not (match := re.fullmatch(r"(-?\d+)|(.+)\[(-?\d+)\]", str(at))):
            raise unknown(f"position in example {self.id!r}", at, ["last", "all", *self.spans])
        span, index = (whole, int(match[1])) if match[1] else (self.positions(match[2]), int(match[3]))
        if not -len(span) <= index < len(span):
            raise PatchlensError(f"Example {self.id!r} has no position {at}: there are {len(span)} tokens.")
        return (span[index],)


def check_length(adapter: Adapter, example_id: str, length: int) -> None:
    if length > adapter.context:
        raise PatchlensError(
            f"Example {example_id!r} needs {length} tokens, and the model's context holds {adapter.context}. "
            "Shorten it, or use a model with a longer context."
        )


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """How many items two sequences begin with alike."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
