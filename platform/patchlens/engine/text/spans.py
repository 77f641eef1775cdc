"""Where an example's spans lie once its text has changed."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from patchlens.contracts.task import Example, Span, Spans
from patchlens.engine.text.prompts import common_prefix


def ranges_of(value: Any) -> Sequence[Span]:
    return [value] if len(value) and isinstance(value[0], int) else value


def moved(spans: Spans, clean: Sequence[Any], corrupt: Sequence[Any]) -> Spans:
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
        name: [(to[start], to[end]) for start, end in ranges_of(value)]
        for name, value in spans.items()
        if all(start in to and end in to for start, end in ranges_of(value))
    }


def swapped(example: Example, swap: Mapping[str, str]) -> Example:
    """The example with each word in its span `answer` replaced."""
    text, growth = str(example.prompt), []
    for start, end in sorted(ranges_of(example.spans.get("answer", ())), reverse=True):
        word = swap.get(text[start:end], text[start:end])
        text = text[:start] + word + text[end:]
        growth.append((end, len(word) - (end - start)))

    def move(offset: int) -> int:
        return offset + sum(by for end, by in growth if end <= offset)

    spans = {
        name: [(move(start), move(end)) for start, end in ranges_of(value)] for name, value in example.spans.items()
    }
    answer = swap.get(str(example.answer), example.answer)
    return Example(example.id, text, answer, spans=spans, separator=example.separator)
