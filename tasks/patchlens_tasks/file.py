"""The task `file`: the user's own prompts."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from patchlens import Example, PatchlensError, Span, Task, option
from patchlens_tasks.records import Number, named, read_records

_PARTS = ("id", "prompt", "answer", "corrupt_prompt", "wrong_answer")


class File(Task):
    """Rows of a CSV or JSON Lines file: `prompt`, and optionally `answer`, `corrupt_prompt`, `wrong_answer` and `id`.

    A column `span_NAME` marks a span by its text. Other columns are tags, of which `subset`, `problem` and `split`
    also group the examples. In Python, a list of dicts or a Polars frame serves as the task.
    """

    path: Path | None = option(None, "The file.")
    n: int | None = option(None, "Use the first n rows. Default: all.", ge=1)
    rows: list[dict[str, Any]] | None = option(None, "In Python: the rows themselves.", exclude=True, repr=False)

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if (self.path is None) == (self.rows is None):
            raise ValueError("name the file with -T path=FILE")
        return self

    def examples(self) -> Iterator[Example]:
        given = ((f"Row {i}", named(f"Row {i}", row.items())) for i, row in enumerate(self.rows or ()))
        seen: dict[str, str] = {}
        for number, (where, record) in enumerate(islice(read_records(self.path) if self.path else given, self.n)):
            try:
                example = _example(number, {key: value for key, value in record.items() if not _is_empty(value)})
            except PatchlensError as error:
                raise PatchlensError(f"{where}: {error}") from None
            if seen.setdefault(example.id, where) != where:
                raise PatchlensError(f"{where}: the id {example.id!r} is also that of {seen[example.id]}.")
            yield example


def _is_empty(value: object) -> bool:
    return (
        value is None or (isinstance(value, str) and not value.strip()) or (isinstance(value, float) and value != value)
    )


def _text(value: object) -> str | None:
    if isinstance(value, list | tuple | dict):
        raise PatchlensError(f"{value!r:.60} should be text.")
    return None if value is None else (json.dumps(value) if isinstance(value, bool) else str(value)).strip()


def _tag(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_tag(item) for item in value]
    return json.loads(value) if isinstance(value, Number) else value.strip() if isinstance(value, str) else value


def _example(number: int, record: dict[str, Any]) -> Example:
    if "prompt" not in record:
        raise PatchlensError(f"there is no prompt. The row has {', '.join(record) or 'nothing'}.")
    prompt, corrupt = record["prompt"], record.get("corrupt_prompt")
    answers: list[Any] = [record.get("answer"), record.get("wrong_answer")]
    if isinstance(prompt, list):
        try:
            prompt, corrupt = (side and [int(token) for token in side] for side in (prompt, corrupt))
            answers = [None if answer is None else int(answer) for answer in answers]
        except (TypeError, ValueError):
            raise PatchlensError("a prompt that is a list, and its answers, must be token ids.") from None
    else:
        _text(corrupt)
        prompt, corrupt, answers = str(prompt), corrupt and str(corrupt), [_text(answer) for answer in answers]
    marks = {key: value for key, value in record.items() if re.match(r"(corrupt_)?span_", key)}
    spans = {
        key.removeprefix("span_"): _span(key, prompt, mark) for key, mark in marks.items() if key.startswith("span_")
    }
    corrupt_spans = None
    if corrupt and len(spans) < len(marks):
        corrupt_spans = {
            name: _span(name, corrupt, marks.get(f"corrupt_span_{name}", marks[f"span_{name}"])) for name in spans
        }
    subset, problem, split = (_text(record.get(key)) for key in ("subset", "problem", "split"))
    tags = {key: _tag(value) for key, value in record.items() if key not in _PARTS and key not in marks}
    name = _text(record.get("id", number)) or ""
    split = split.lower() if split and split.lower() in ("train", "test") else None
    return Example(
        name,
        prompt,
        answers[0],
        answers[1],
        corrupt,
        spans,
        corrupt_spans,
        subset=subset,
        problem=problem,
        split=split,
        tags=tags,
    )


def _span(column: str, prompt: Any, mark: Any) -> Span:
    """`[start, end]`, or the span's text, with `#2` after it to choose its second occurrence."""
    if isinstance(mark, list | tuple) and len(mark) == 2 and all(str(end).isdecimal() for end in mark):
        return int(mark[0]), int(mark[1])
    if not isinstance(prompt, str):
        raise PatchlensError(f"{column} must be [start, end], since the prompt is token ids.")
    text, which = _text(mark) or "", None
    if text not in prompt and (numbered := re.fullmatch(r"(.+?)\s*#([1-9]\d*)", text)):
        text, which = numbered[1], int(numbered[2])
    found = list(re.finditer(rf"(?<!\w){re.escape(text)}(?!\w)", prompt)) or list(re.finditer(re.escape(text), prompt))
    if len(found) < (which or 1) or (len(found) > 1 and which is None):
        hint = f" Choose one, as in '{text}#1'." if found else ""
        raise PatchlensError(f"{column} is {mark!r}, but {text!r} occurs {len(found)} times in {prompt[:80]!r}.{hint}")
    return found[(which or 1) - 1].span()
