"""Examples as tokens: the one place where text, answers and spans meet the tokenizer."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from patchlens.contracts.adapter import Adapter
from patchlens.contracts.task import Example, Spans
from patchlens.engine.prompts import Prompt, Tokens, check_length, common_prefix
from patchlens.engine.spans import moved, ranges_of, swapped
from patchlens.errors import PatchlensError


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
            spans = moved(example.spans, example.prompt, example.corrupt_prompt)
        tokens, named, _ = self._side(example, example.corrupt_prompt, spans, ())
        return self._check(replace(clean, tokens=tokens + joined, spans=named, _clean=clean, _make_corrupt=None))

    def _swapped(self, clean: Prompt) -> Prompt:
        chosen = None
        for swap in clean.example.swaps:
            other = self.encode(swapped(clean.example, swap))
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
        ranges = {name: ranges_of(value) for name, value in spans.items()}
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
            return tokens, named, self._answers(text, answers, example.separator)
        text, shift = self._wrap(prompt.rstrip(" "))
        tokens, offsets = self._split(text)
        named = {}
        for name, parts in ranges.items():
            inside = np.zeros(len(tokens), bool)
            for start, end in parts:
                inside |= (offsets[:, 0] < end + shift) & (offsets[:, 1] > start + shift) & (start < end)
            named[name] = tuple(np.flatnonzero(inside).tolist())
        return tokens, named, self._answers(text, answers, example.separator)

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

    def _answers(self, text: str, answers: Sequence[str | int | None], separator: str | None) -> list[Tokens]:
        words = {
            answer: (_separator(text, answer.strip()) if separator is None else separator) + answer.strip()
            for answer in answers
            if isinstance(answer, str)
        }
        found: dict[object, Tokens] = {None: ()}
        # Tokenizers split locally, so the end of the prompt is context enough. Other contexts serve a word that merges.
        for context in (text[-64:], "\n", ""):
            if left := [answer for answer in words if answer not in found]:
                texts = [context, *(context + words[answer] for answer in left)]
                before, *rest = self.adapter.tokenizer(texts, add_special_tokens=False)["input_ids"]
                pairs = zip(left, rest, strict=True)
                found |= {answer: tuple(ids[len(before) :]) for answer, ids in pairs if ids[: len(before)] == before}
        return [found[answer] if isinstance(answer, str | None) else (int(answer),) for answer in answers]

    def _check(self, prompt: Prompt) -> Prompt:
        check_length(self.adapter, prompt.id, len(prompt.tokens))
        outputs = prompt.answer_tokens + (() if prompt._wrong_answer is None else (prompt._wrong_answer,))
        for tokens, size in ((prompt.tokens, self.adapter.vocabulary), (outputs, self.adapter.head.out_features)):
            if tokens and not 0 <= min(tokens) <= max(tokens) < size:
                raise PatchlensError(f"Example {prompt.id!r} has a token outside the model's vocabulary of {size}.")
        return prompt


def _separator(text: str, answer: str) -> str:
    """A space, except after a line break, opening bracket or quote, before punctuation, and in unspaced scripts."""
    last, first = text[-1:] or " ", answer[:1] or " "
    opens = unicodedata.category(last) in ("Ps", "Pi") or (last in "\"'" and not text[-2:-1].strip())
    closes = first in ".,;:!?)]}" and not answer[1:2].isalnum()
    wide = unicodedata.east_asian_width(last) in "WF" and not unicodedata.name(last, "").startswith("HANGUL")
    return "" if last.isspace() or opens or closes or wide else " "
