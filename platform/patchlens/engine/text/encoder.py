"""Examples as tokens: the one place where text, answers and spans meet the tokenizer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from patchlens.contracts.adapter import Adapter
from patchlens.contracts.task import Example, Span
from patchlens.engine.text.chat import Chat
from patchlens.engine.text.joining import brings_space, divide, separator_between
from patchlens.engine.text.prompts import Prompt, Tokens, check_length, common_prefix
from patchlens.engine.text.spans import moved, ranges_of, swapped
from patchlens.engine.text.vocabulary import Vocabulary
from patchlens.errors import PatchlensError

_RESERVED_POSITIONS = ("last", "all", "each")


class Spellings(NamedTuple):
    """A prompt and the start of one answer as tokens: joined as was guessed, and joined the other way."""

    answer: str
    guessed_separator: str
    guessed: Tokens
    other: Tokens


class Encoder:
    """Turns examples into prompts for one model."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if self.adapter.tokenizer is None:
            raise PatchlensError("it is text, but the model has no tokenizer and takes token ids.")
        return Vocabulary(self.adapter.tokenizer, add_start_token=not self.adapter.chat)

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self.adapter.tokenizer)

    def encode(self, example: Example, answers: bool = True) -> Prompt:
        """Without `answers`, the prompt is tokenised as if the example had none."""
        seen = example if answers else replace(example, answer=None, wrong_answer=None, completion=None)
        prompt = self._side(seen)
        prompt.example = example
        if example.corrupt_prompt is not None:
            prompt._make_corrupt = lambda: self._given_corrupt(prompt, seen)
        elif example.swaps:
            prompt._make_corrupt = lambda: self._swapped(prompt)
        return prompt

    def spellings(self, example: Example) -> list[Spellings]:
        """For each answer whose join to the prompt is a guess."""
        text, found = self._text(example)[0], []
        for answer in _guessed(example, text):
            separator, start = separator_between(text, answer, None), answer.split()[0][:16]
            guessed, other = (
                sum(divide(self.vocabulary, text + join, start), ()) for join in (separator, "" if separator else " ")
            )
            found.append(Spellings(answer, separator, guessed, other))
        return found

    def _given_corrupt(self, clean: Prompt, example: Example) -> Prompt:
        assert example.corrupt_prompt is not None
        spans = example.corrupt_spans
        if spans is None:
            spans = moved(example.spans, example.prompt, example.corrupt_prompt)
        corrupt = self._side(replace(example, prompt=example.corrupt_prompt, spans=spans, completion=None))
        # Both runs are scored on the very same tokens, even where the corrupt prompt alone would be joined otherwise.
        shared = min((common_prefix(clean.tokens, text) for text in clean._wrong_texts), default=0)
        stem = corrupt.tokens[: len(corrupt.tokens) - (len(clean.tokens) - shared)]
        return replace(
            clean,
            tokens=corrupt.tokens,
            spans=corrupt.spans,
            completion_tokens=(),
            _wrong_texts=[stem + text[shared:] for text in clean._wrong_texts],
            _clean=clean,
            _make_corrupt=None,
            _join_is_guessed=False,
        )

    def _swapped(self, clean: Prompt) -> Prompt:
        chosen = None
        for swap in clean.example.swaps:
            other = self._side(swapped(clean.example, swap))
            if other.answer != clean.answer and (chosen is None or len(other.tokens) == len(clean.tokens)):
                chosen = other
                if len(other.tokens) == len(clean.tokens):
                    break
        if chosen is None:
            raise PatchlensError(f"Example {clean.id!r}: no replacement changes the answer's first token.")
        wrong = [text[len(clean.tokens) :] for text in clean._wrong_texts] or chosen.right_answers
        return Prompt(
            replace(clean.example, wrong_answer=clean.example.wrong_answer or chosen.example.answer),
            chosen.tokens,
            chosen.spans,
            clean.right_answers,
            _wrong_texts=[chosen.tokens + answer for answer in wrong],
            _clean=clean,
        )

    def _side(self, example: Example) -> Prompt:
        """The example's `prompt` with its spans and answers, leaving any corrupt prompt aside."""
        with _naming(example):
            ranges = _checked_ranges(example)
            text, shift = self._text(example)
            right = [self._divided(example, text, answer) for answer in _listed(example.answer)]
            wrong = [self._divided(example, text, answer) for answer in _listed(example.wrong_answer)]
            completions = [self._divided(example, text, whole) for whole in _listed(example.completion)]
            # Several answers may differ in the white space that they leave to the prompt. It keeps what all leave.
            heads = [head for head, _ in right + completions] or [self._as_typed(example, text)]
            tokens = heads[0][: min(common_prefix(heads[0], head) for head in heads)]
            if not tokens:
                raise PatchlensError("its answers leave the prompt no token.")
            prompt = Prompt(
                example,
                tokens,
                self._span_tokens(example, text, shift, ranges, tokens),
                list(dict.fromkeys((head + tail)[len(tokens) :] for head, tail in right)),
                next(((head + tail)[len(tokens) :] for head, tail in completions), ()),
                list(dict.fromkeys(head + tail for head, tail in wrong)),
                _bare_spaces=self._bare_spaces([head[len(tokens) :] + tail for head, tail in right + wrong], tokens),
                _join_is_guessed=bool(_guessed(example, text)),
            )
            self._check_ids(prompt, [tail for _, tail in right + wrong])
        check_length(self.adapter, example.id, len(tokens))
        return prompt

    def _bare_spaces(self, answers: Sequence[Tokens], prompt: Tokens) -> set[int]:
        """Those that more tokens follow. The prompt's last token is one of the answer's once they are contrasted."""
        candidates = {prompt[-1], *(token for answer in answers for token in answer[:-1])} if answers else ()
        return {t for t in candidates if self.adapter.tokenizer and not self.vocabulary.token_text(t).strip(" ")}

    def _text(self, example: Example) -> tuple[str, int]:
        """The text that the model is to see, and where the user's own starts in it. Ids have one if an answer does."""
        if not isinstance(example.prompt, str):
            answers = _listed(example.answer) + _listed(example.wrong_answer) + _listed(example.completion)
            is_needed = any(isinstance(answer, str) for answer in answers)
            return self.vocabulary.decode(_ids(example.prompt)) if is_needed else "", 0
        if self.adapter.chat:
            return self._chat.wrap(example.prompt, example.tags.get("system"))
        return example.prompt, 0

    def _as_typed(self, example: Example, text: str) -> Tokens:
        return self.vocabulary.split(text).tokens if isinstance(example.prompt, str) else _ids(example.prompt)

    def _divided(self, example: Example, text: str, answer: str | int) -> tuple[Tokens, Tokens]:
        """The prompt's tokens and this answer's."""
        if not isinstance(answer, str):
            is_text = isinstance(example.prompt, str)
            return self._as_typed(example, text + (example.separator or "").strip(" ") * is_text), (int(answer),)
        separator = separator_between(text, answer, example.separator)
        if isinstance(example.prompt, str):
            return divide(self.vocabulary, text + separator, answer)
        tokens = self.vocabulary.continuation(text, separator + answer)
        is_bare_space = len(tokens) > 1 and not self.vocabulary.token_text(tokens[0]).strip(" ")
        return _ids(example.prompt) + tokens[:is_bare_space], tokens[is_bare_space:]

    def _span_tokens(
        self, example: Example, text: str, shift: int, ranges: Mapping[str, Sequence[Span]], tokens: Tokens
    ) -> dict[str, Tokens]:
        if not ranges or not isinstance(example.prompt, str):
            return {name: tuple(sorted({i for part in parts for i in range(*part)})) for name, parts in ranges.items()}
        # The prompt's last tokens may hold white space of the answer's, so they are looked for in the joined text.
        words = [answer for answer in _listed(example.answer) if isinstance(answer, str)][:1]
        for whole in [*(text + separator_between(text, word, example.separator) + word for word in words), text]:
            found, starts, ends = self.vocabulary.split(whole)
            if found[: len(tokens)] == tokens:
                break
        starts, ends, named = starts[: len(tokens)], ends[: len(tokens)], {}
        for name, parts in ranges.items():
            inside = np.zeros(len(starts), bool)
            for start, end in parts:
                inside |= (starts < end + shift) & (ends > start + shift) & (start < end)
            named[name] = tuple(np.flatnonzero(inside).tolist())
        return named

    def _check_ids(self, prompt: Prompt, answers: Sequence[Tokens]) -> None:
        sizes = [(prompt.tokens, self.adapter.vocabulary), *((a, self.adapter.head.out_features) for a in answers)]
        for tokens, size in sizes:
            if not 0 <= min(tokens) <= max(tokens) < size:
                raise PatchlensError(f"it has a token outside the model's vocabulary of {size}.")
        for token, text in prompt.example.token_texts.items() if self.adapter.tokenizer else ():
            if text not in (self.vocabulary.token_text(token), self.vocabulary.decode([token])):
                raise PatchlensError(
                    f"its ids come from another tokenizer, in which {token} is {text!r}. "
                    f"For this model it is {self.vocabulary.token_text(token)!r}. Use a model with that tokenizer."
                )


@contextmanager
def _naming(example: Example) -> Iterator[None]:
    try:
        yield
    except PatchlensError as error:
        raise PatchlensError(f"Example {example.id!r}: {error}") from None


def _listed(answer: Any) -> list[str | int]:
    answers = [] if answer is None else list(answer) if isinstance(answer, list | tuple) else [answer]
    for one in answers:
        if one == "" or isinstance(one, bool) or not isinstance(one, str | Integral):
            raise PatchlensError(f"an answer is some text, a token id or a list of those, not {one!r:.60}.")
    return answers


def _ids(prompt: Any) -> Tokens:
    return tuple(map(int, prompt))


def _guessed(example: Example, text: str) -> list[str]:
    """The answers of which nothing says whether a space comes before them."""
    if example.separator is not None or not isinstance(example.prompt, str):
        return []
    answers = _listed(example.answer) + _listed(example.wrong_answer)
    return [answer for answer in answers if isinstance(answer, str) and not brings_space(text, answer)]


def _checked_ranges(example: Example) -> dict[str, Sequence[Span]]:
    """The example's spans, once its prompt is known to be text or ids, and to hold them."""
    prompt: Any = example.prompt
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    are_ids = isinstance(prompt, list | tuple | range) and all(isinstance(token, int | np.integer) for token in prompt)
    if not isinstance(prompt, str) and not are_ids:
        raise PatchlensError(f"a prompt is text or a list of token ids, not {prompt!r:.60}.")
    if not len(prompt):
        raise PatchlensError("it has an empty prompt.")
    ranges = {name: ranges_of(value) for name, value in example.spans.items()}
    for name, parts in ranges.items():
        if name in _RESERVED_POSITIONS:
            raise PatchlensError(f"{name!r} already names a position. Give its span another name.")
        if any(not 0 <= start <= end <= len(prompt) for start, end in parts):
            raise PatchlensError(f"the span {name!r} lies outside the prompt.")
    return ranges
