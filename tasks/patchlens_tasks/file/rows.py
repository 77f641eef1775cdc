"""One record as one example."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from patchlens import Example, PatchlensError, Span
from patchlens_tasks.file import values
from patchlens_tasks.file.columns import ENTITIES, TEXTS, Layout
from patchlens_tasks.file.lists import listed_or_text, written_list
from patchlens_tasks.file.padding import check_padding, without_padding
from patchlens_tasks.file.record import Cell, Converted, Quoted, Record

Prompt = str | list[int]
_SHEET_ERROR = re.compile(r"#(NAME\?|N/A|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|ERROR)!)|Err:5[0-9]{2}")


@dataclass(frozen=True)
class RowReader:
    """What all the rows of a file share."""

    separator: str | None
    lists: bool | None
    fill: str | None
    typed_tags: Mapping[str, Mapping[str, Any]]  # For each column, what its cells stand for.

    def example(self, number: int, record: Record, layout: Layout) -> Example:
        parts = {ours: record.get(theirs) for ours, theirs in layout.sources.items()}
        if values.is_blank(parts["prompt"]):
            raise PatchlensError("there is no prompt.")
        check_padding(record, parts)
        _check_not_converted(parts)
        _check_has_no_error(parts)
        prompt = self._prompt("prompt", parts["prompt"], record)
        corrupt = None
        if not values.is_blank(parts.get("corrupt_prompt")):
            corrupt = self._prompt("corrupt_prompt", parts["corrupt_prompt"], record)
            if type(corrupt) is not type(prompt):
                raise PatchlensError("prompt and corrupt_prompt must both be text, or both be token ids.")
        spans, corrupt_spans = _spans(parts, prompt, corrupt)
        entities = {part: self._entities(part, parts[part], layout) for part in ENTITIES if part in parts}
        tags = self._tags(record, layout)
        if entities.get("entities"):
            tags["entities"] = entities["entities"]
        return Example(
            id=values.label("id", parts.get("id")) or str(number),
            prompt=prompt,
            answer=self._answer("answer", parts, layout, prompt),
            wrong_answer=self._answer("wrong_answer", parts, layout, prompt),
            corrupt_prompt=corrupt,
            spans=spans,
            corrupt_spans=corrupt_spans,
            subset=values.label("subset", parts.get("subset")),
            problem=values.label("problem", parts.get("problem")),
            entities=tuple(dict.fromkeys(name for names in entities.values() for name in names)),
            split=values.side(parts.get("split")),
            tags=tags,
            separator=self._separator(parts.get("separator")),
        )

    def _prompt(self, column: str, value: Any, record: Record) -> Prompt:
        if isinstance(value, list | tuple):
            return [values.token_id(f"{column}, as a list,", token) for token in value]
        prompt = values.text(column, value)
        if self.fill is None:
            return prompt
        if column == "prompt" and "{}" not in prompt:
            raise PatchlensError(f"fill has no place in {prompt[:80]!r}, which has no {{}}.")
        return prompt.replace("{}", values.text(self.fill, record.get(self.fill)).strip())

    def _answer(self, part: str, parts: dict[str, Any], layout: Layout, prompt: Prompt) -> Any:
        """The answer or the wrong answer: text, a token id, a list of either, or None."""
        given, ids = parts.get(part), parts.get(f"{part}_id")
        if not values.is_blank(ids):
            if not values.is_missing(given):
                raise PatchlensError(
                    f"it has both {part} and {part}_id. Keep one of them as a tag, "
                    f"as with -T tags={layout.sources[f'{part}_id']}"
                )
            listed = written_list(ids) if isinstance(ids, str) else None
            choices: list[Any] = [
                values.token_id(f"{part}_id", one) for one in values.each(ids if listed is None else listed)
            ]
        elif values.is_missing(given):
            return None
        elif isinstance(prompt, list):
            choices = [values.token_id(f"{part}, beside a prompt of token ids,", one) for one in values.each(given)]
        else:
            given = listed_or_text(layout.sources[part], given, self.lists)
            if isinstance(given, Cell):
                given = without_padding(given)
            choices = [values.text(part, one) for one in values.each(given)]
        choices = list(dict.fromkeys(choices))
        return choices if len(choices) > 1 else next(iter(choices), None)

    def _entities(self, part: str, value: Any, layout: Layout) -> list[str]:
        column = layout.sources[part]
        value = listed_or_text(column, value, self.lists)
        # Taken for one name, `Ada, Bo` would let Ada stand on both sides of a split.
        if part == "entities" and self.lists is not False and isinstance(value, str) and re.search("[,;|]", value):
            raise PatchlensError(
                f'{column} is {value[:60]!r}. Write several names as ["one", "another"], '
                "or if it is one name, add -T lists=false"
            )
        try:
            names = [values.label(column, name) for name in values.each(value)]
        except PatchlensError as error:
            raise PatchlensError(f"{error} To keep the column as a plain tag, add -T tags={column}") from None
        return [name for name in names if name]

    def _separator(self, value: Any) -> str | None:
        if isinstance(value, Cell):
            return values.unescaped(str(value))
        if value == "":
            return ""
        return self.separator if values.is_missing(value) else values.text("separator", value)

    def _tags(self, record: Record, layout: Layout) -> dict[str, Any]:
        tags: dict[str, Any] = {}
        for name, column in layout.tags.items():
            value = record.get(column)
            if isinstance(value, Cell) and name != "system":
                value = self.typed_tags[column].get(value.strip(), value)
            if values.is_blank(value):
                continue
            if name == "system":  # The model may see it, so it keeps its white space.
                tags[name] = values.text(name, value)
            elif name == "split" and name in layout.sources and isinstance(value, str):
                tags[name] = values.side(value)
            else:
                tags[name] = values.tag(value)
        return tags


def _check_not_converted(parts: dict[str, Any]) -> None:
    for part in TEXTS:
        if isinstance(parts.get(part), Converted):
            raise PatchlensError(
                f"the sheet holds the {part} as a date or a truth value ({parts[part]}), so its spelling is lost. "
                "Format the column as text, and type it again."
            )


def _check_has_no_error(parts: dict[str, Any]) -> None:
    """A spreadsheet takes text such as `-ing` for a formula, and saves its error in that text's place."""
    for part, cell in parts.items():
        if isinstance(cell, Cell) and not isinstance(cell, Quoted) and _SHEET_ERROR.fullmatch(cell.strip()):
            raise PatchlensError(
                f"the {part} is {cell.strip()}, a spreadsheet's error. Mend it, or to keep it as text, "
                "put quotes around the cell in a CSV, or use JSON."
            )


def _spans(
    parts: dict[str, Any], prompt: Prompt, corrupt: Prompt | None
) -> tuple[dict[str, Span], dict[str, Span] | None]:
    """The spans of the prompt, and those of the corrupt prompt if the row marks any there."""
    marks = {column: mark for column, mark in parts.items() if "span_" in column and not values.is_blank(mark)}
    clean = [column for column in marks if column.startswith("span_")]
    for column in marks.keys() - clean:
        needed = "corrupt_prompt" if corrupt is None else column.removeprefix("corrupt_")
        if corrupt is None or needed not in marks:
            raise PatchlensError(f"{column} needs {needed} beside it.")
    spans = {column.removeprefix("span_"): values.span(column, prompt, marks[column]) for column in clean}
    if corrupt is None or len(clean) == len(marks):
        return spans, None
    corrupt_spans = {}
    for name in spans:
        mark = marks.get(f"corrupt_span_{name}", marks[f"span_{name}"])
        corrupt_spans[name] = values.span(f"corrupt_span_{name}", corrupt, mark)
    return spans, corrupt_spans
