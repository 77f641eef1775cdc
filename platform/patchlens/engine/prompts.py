"""Examples as tokens: the one place where text, answers and spans meet the tokenizer."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from patchlens.contracts.adapter import Adapter
from patchlens.contracts.task import Example, Span, Spans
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


class Encoder:
    """Turns examples into prompts for one model."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._split = lru_cache(maxsize=64)(self._split_text)

    def encode(self, example: Example) -> Prompt:
        tokens, spans, (answer, wrong, completion) = self._side(
            example, example.prompt, example.spans, (example.answer, example.wrong_answer, example.completion)
        )
        # What both candidates begin with is no part of the choice between them, and nor is a bare space.
        joined = common_prefix(answer, wrong)
        if wrong and joined == min(len(answer), len(wrong)) and answer and answer != wrong:
            raise PatchlensError(
                f"Example {example.id!r}: one of {example.answer!r} and {example.wrong_answer!r} is the start of the "
                "other in tokens, so no token tells them apart. Add what follows the shorter one, such as a full stop."
            )
        if not wrong or answer == wrong:
            joined = int(len(answer) > 1 and not self.adapter.tokenizer.decode(answer[:1]).strip())
        prompt = Prompt(example, tokens + answer[:joined], spans, answer[joined:], completion[joined:])
        prompt._wrong_answer = wrong[joined] if wrong else None
        self._check(prompt)
        if example.corrupt_prompt is not None:
            prompt._make_corrupt = lambda: self._given_corrupt(prompt, answer[:joined])
        elif example.swaps:
            prompt._make_corrupt = lambda: self._swapped(prompt)
        return prompt

    def _given_corrupt(self, clean: Prompt, joined: Tokens) -> Prompt:
        example = clean.example
        assert example.corrupt_prompt is not None
        spans = example.corrupt_spans
        if spans is None:
            spans = _moved(example.spans, example.prompt, example.corrupt_prompt)
        tokens, named, _ = self._side(example, example.corrupt_prompt, spans, ())
        return self._check(replace(clean, tokens=tokens + joined, spans=named, _clean=clean, _make_corrupt=None))

    def _swapped(self, clean: Prompt) -> Prompt:
        chosen = None
        for swap in clean.example.swaps:
            other = self.encode(_swap(clean.example, swap))
            if other.answer != clean.answer and (chosen is None or len(other.tokens) == len(clean.tokens)):
                chosen = other
                if len(other.tokens) == len(clean.tokens):
                    break
        if chosen is None:
            raise PatchlensError(f"Example {clean.id!r}: no replacement changes the answer's first token.")
        wrong = clean._wrong_answer if clean._wrong_answer is not None else chosen.answer
        example = replace(clean.example, wrong_answer=clean.example.wrong_answer or chosen.example.answer)
        return Prompt(example, chosen.tokens, chosen.spans, clean.answer_tokens, (), wrong, clean)

    def _side(
        self, example: Example, prompt: str | Sequence[int], spans: Spans, answers: Sequence[str | int | None]
    ) -> tuple[Tokens, dict[str, Tokens], list[Tokens]]:
        """The tokens of one prompt, of its spans, and of each answer in its context."""
        ranges = {name: _ranges(value) for name, value in spans.items()}
        for name, parts in ranges.items():
            if any(not 0 <= start <= end <= len(prompt) for start, end in parts):
                raise PatchlensError(f"Example {example.id!r}: the span {name!r} lies outside the prompt.")
        if not len(prompt.strip() if isinstance(prompt, str) else prompt):
            raise PatchlensError(f"Example {example.id!r} has an empty prompt.")
        if self.adapter.tokenizer is None and any(isinstance(part, str) for part in (prompt, *answers)):
            raise PatchlensError(f"Example {example.id!r} is text, but the model has no tokenizer and takes token ids.")
        if not isinstance(prompt, str):
            named = {name: tuple(i for part in parts for i in range(*part)) for name, parts in ranges.items()}
            tokens = tuple(map(int, prompt))
            text = self.adapter.tokenizer.decode(tokens) if any(isinstance(a, str) for a in answers) else ""
            return tokens, named, [self._answer(text, answer, example.separator) for answer in answers]
        text, shift = self._wrap(prompt.rstrip(" "))
        tokens, offsets = self._split(text)
        named = {}
        for name, parts in ranges.items():
            inside = np.zeros(len(tokens), bool)
            for start, end in parts:
                inside |= (offsets[:, 0] < end + shift) & (offsets[:, 1] > start + shift) & (start < end)
            named[name] = tuple(np.flatnonzero(inside).tolist())
        return tokens, named, [self._answer(text, answer, example.separator) for answer in answers]

    def _wrap(self, text: str) -> tuple[str, int]:
        """The text in the chat template, if one is used, and how far that moved it."""
        if not self.adapter.chat:
            return text, 0
        wrapped: str = self.adapter.tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
        )
        if text.strip() not in wrapped:
            raise PatchlensError("The chat template rewrites the prompt, so its spans cannot be placed.")
        return wrapped, wrapped.rindex(text.strip()) - (len(text) - len(text.lstrip()))

    def _split_text(self, text: str) -> tuple[Tokens, np.ndarray[Any, Any]]:
        encoded = self.adapter.tokenizer(
            text,
            add_special_tokens=not self.adapter.chat,
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
            verbose=False,
        )
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        start = int(len(ids) > 1 and added[0] and ids[0] == ids[1])  # The text brought its own start token.
        end = len(ids) - added[::-1].index(0)  # An end token would hide the prediction.
        return tuple(ids[start:end]), np.array(encoded["offset_mapping"][start:end])

    def _answer(self, text: str, answer: str | int | None, separator: str | None) -> Tokens:
        if not isinstance(answer, str):
            return () if answer is None else (int(answer),)
        word = (_separator(text, answer.strip()) if separator is None else separator) + answer.strip()
        # Tokenizers split locally, so the end of the prompt is context enough.
        for context in (text[-64:], "\n"):
            before, after = self.adapter.tokenizer([context, context + word], add_special_tokens=False)["input_ids"]
            if after[: len(before)] == before:
                return tuple(after[len(before) :])
        return tuple(self.adapter.tokenizer(word, add_special_tokens=False)["input_ids"])

    def _check(self, prompt: Prompt) -> Prompt:
        check_length(self.adapter, prompt.id, len(prompt.tokens))
        outputs = prompt.answer_tokens + (() if prompt._wrong_answer is None else (prompt._wrong_answer,))
        for tokens, size in ((prompt.tokens, self.adapter.vocabulary), (outputs, self.adapter.head.out_features)):
            if tokens and not 0 <= min(tokens) <= max(tokens) < size:
                raise PatchlensError(f"Example {prompt.id!r} has a token outside the model's vocabulary of {size}.")
        return prompt


def check_length(adapter: Adapter, example_id: str, length: int) -> None:
    if length > adapter.context:
        raise PatchlensError(
            f"Example {example_id!r} needs {length} tokens, and the model's context holds {adapter.context}. "
            "Shorten it, or use a model with a longer context."
        )


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """How many items two sequences begin with alike."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _separator(text: str, answer: str) -> str:
    """A space, except after a line break, opening bracket or quote, before punctuation, and in unspaced scripts."""
    last, first = text[-1:] or " ", answer[:1] or " "
    opens = unicodedata.category(last) in ("Ps", "Pi") or (last in "\"'" and not text[-2:-1].strip())
    closes = first in ".,;:!?)]}" and not answer[1:2].isalnum()
    wide = unicodedata.east_asian_width(last) in "WF" and not unicodedata.name(last, "").startswith("HANGUL")
    return "" if last.isspace() or opens or closes or wide else " "


def _ranges(value: Any) -> Sequence[Span]:
    return [value] if len(value) and isinstance(value[0], int) else value


def _moved(spans: Spans, clean: Sequence[Any], corrupt: Sequence[Any]) -> Spans:
    """Where the clean prompt's spans lie in the corrupt one. A span with an end inside a changed stretch is dropped."""
    if not spans or (not isinstance(clean, str) and len(clean) == len(corrupt)):
        return spans
    cuts = [
        [m.start() for m in re.finditer(r"\w+|\W|$", side)] if isinstance(side, str) else list(range(len(side) + 1))
        for side in (clean, corrupt)
    ]
    if cuts[0] == cuts[1]:
        return spans
    a, b = ([side[i:j] for i, j in zip(c, c[1:], strict=False)] for side, c in zip((clean, corrupt), cuts, strict=True))
    head, tail = (len(a), 0) if len(a) == len(b) else (common_prefix(a, b), common_prefix(a[::-1], b[::-1]))
    to = {cuts[0][i]: cuts[1][i] for i in range(head + 1)}
    to = {cuts[0][-1 - i]: cuts[1][-1 - i] for i in range(tail + 1)} | to
    return {
        name: [(to[start], to[end]) for start, end in _ranges(value)]
        for name, value in spans.items()
        if all(start in to and end in to for start, end in _ranges(value))
    }


def _swap(example: Example, swap: Mapping[str, str]) -> Example:
    """The example with each word in its span `answer` replaced."""
    text, growth = str(example.prompt), []
    for start, end in sorted(_ranges(example.spans.get("answer", ())), reverse=True):
        word = swap.get(text[start:end], text[start:end])
        text = text[:start] + word + text[end:]
        growth.append((end, len(word) - (end - start)))

    def move(offset: int) -> int:
        return offset + sum(by for end, by in growth if end <= offset)

    spans = {name: [(move(start), move(end)) for start, end in _ranges(value)] for name, value in example.spans.items()}
    answer = swap.get(str(example.answer), example.answer)
    return Example(example.id, text, answer, spans=spans, separator=example.separator)
