"""An example as the model sees it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from patchlens.contracts.adapter import Adapter
from patchlens.contracts.task import Example
from patchlens.errors import PatchlensError, unknown

Tokens = tuple[int, ...]


class SharedStart(PatchlensError):
    """The answer and the wrong answer were contrasted at another token than the one at which they part."""


class UnequalPair(PatchlensError):
    """The tokens of a clean and a corrupt prompt cannot be matched one to one."""


@dataclass(eq=False)
class Prompt:
    """An example as the model sees it. Neither answer is part of `tokens`, but for white space before the right one."""

    example: Example = field(repr=False)
    tokens: Tokens = ()
    spans: Mapping[str, Tokens] = field(default_factory=dict)
    right_answers: Sequence[Tokens] = ()  # Each follows `tokens`.
    completion_tokens: Tokens = ()
    # Each wrong answer together with its prompt, whose white space the tokenizer may divide in another way.
    _wrong_texts: Sequence[Tokens] = field(default=(), repr=False)
    _bare_spaces: Collection[int] = field(default=(), repr=False)  # Among the answers' tokens.
    _clean: Prompt | None = field(default=None, repr=False)
    _make_corrupt: Callable[[], Prompt] | None = field(default=None, repr=False)
    _join_is_guessed: bool = field(default=False, repr=False)  # Until the model has been asked about it.

    @property
    def id(self) -> str:
        return self.example.id

    @property
    def answer_tokens(self) -> Tokens:
        """The tokens of the answer, or of the first of several."""
        return self.right_answers[0] if self.right_answers else ()

    @property
    def answer(self) -> int | None:
        """The answer's first token."""
        return self.only_token(self.right_tokens, "answer")

    @property
    def wrong_answer(self) -> int | None:
        """The token that the answer is compared with."""
        return self.only_token(self.wrong_tokens, "wrong_answer")

    @property
    def right_tokens(self) -> Tokens:
        """The distinct tokens with which the right answers begin."""
        return self._first_tokens(self.right_answers)

    @property
    def wrong_answers(self) -> Sequence[Tokens]:
        """The tokens of each wrong answer, which follow `tokens`."""
        if not self._wrong_texts and self.example.swaps and self._make_corrupt:
            return self.corrupt.wrong_answers
        if any(text[: len(self.tokens)] != self.tokens for text in self._wrong_texts):
            raise self._shared_start()
        return [text[len(self.tokens) :] for text in self._wrong_texts]

    @property
    def wrong_tokens(self) -> Tokens:
        """The first token of each wrong answer. None of them begins a right one."""
        if self.contrasted is not self:
            raise self._shared_start()
        wrong = self._first_tokens(self.wrong_answers)
        if set(wrong) & set(self.right_tokens) and set(self.wrong_answers) != set(self.right_answers):
            raise PatchlensError(
                f"Example {self.id!r}: no single token tells {self.example.answer!r} from "
                f"{self.example.wrong_answer!r}, as when one is the start of the other. "
                "Use the metric `logprob_diff_whole`, or add what follows each, such as a full stop."
            )
        return wrong

    def up_to_visible(self, answer: Tokens) -> Tokens:
        """An answer up to its first token that is more than a bare space."""
        return answer[: 1 + next((i for i, token in enumerate(answer) if token not in self._bare_spaces), 0)]

    def _first_tokens(self, answers: Sequence[Tokens]) -> Tokens:
        if any(len(self.up_to_visible(answer)) > 1 for answer in answers):
            raise PatchlensError(
                f"Example {self.id!r}: only some of its answers start with a token that is a bare space, as numbers "
                "often do, and that token says nothing about them. Use `accuracy`, `logprob_whole` or "
                "`logprob_diff_whole`, or answers of one kind."
            )
        return tuple(dict.fromkeys(answer[0] for answer in answers))

    def _shared_start(self) -> SharedStart:
        return SharedStart(
            f"Example {self.id!r}: its answer and wrong answer do not part at the end of the prompt. "
            "Contrast them on `prompt.contrasted`."
        )

    def only_token(self, tokens: Tokens, what: str) -> int | None:
        if len(tokens) > 1:
            raise PatchlensError(
                f"Example {self.id!r} has a list as its {what}, but this method or metric follows one token. Give one."
            )
        return tokens[0] if tokens else None

    @property
    def contrasted(self) -> Prompt:
        """The prompt up to where the answer and the wrong answer part: after `New`, for New York and New Delhi."""
        return self._at_the_fork or self

    @cached_property
    def _at_the_fork(self) -> Prompt | None:
        right = [self.tokens + answer for answer in self.right_answers]
        if not right or not self._wrong_texts or set(right) == set(self._wrong_texts):
            return None
        # Every candidate keeps a token of its own, even one that is the start of another.
        fork = min(min(common_prefix(right[0], text), len(text) - 1) for text in (*right, *self._wrong_texts))
        if fork == len(self.tokens):
            return None
        return replace(
            self,
            tokens=right[0][:fork],
            spans={name: tuple(i for i in indices if i < fork) for name, indices in self.spans.items()},
            right_answers=[text[fork:] for text in right],
            completion_tokens=(),
            _clean=self._clean and self._clean.contrasted,
            _make_corrupt=self._make_corrupt and (lambda: self.corrupt.contrasted),
        )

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
            raise PatchlensError(f"Example {self.id!r}: {unknown('position', at, ['last', 'all', *self.spans])}")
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


def check_same_length(prompt: Prompt, other: Prompt) -> None:
    """Refuse a pair whose tokens cannot be matched one to one."""
    if len(prompt.tokens) != len(other.tokens):
        clean, corrupt = (other, prompt) if prompt.clean is other else (prompt, other)
        raise UnequalPair(
            f"Example {prompt.id!r}: the clean prompt has {len(clean.tokens)} tokens and the corrupt one "
            f"{len(corrupt.tokens)}. Make them equal, or use `last` or a named position (at a site other than pattern)."
        )


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """How many items two sequences begin with alike."""
    shorter = min(len(a), len(b))
    if a[:shorter] == b[:shorter]:
        return shorter
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), shorter)
