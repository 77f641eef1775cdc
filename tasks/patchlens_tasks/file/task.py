"""The task `file`: the user's own prompts."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from patchlens import Example, Listed, PatchlensError, Task, option
from patchlens_tasks.file import values
from patchlens_tasks.file.columns import ENTITIES, Layout, lay_out, listed, parse_mapping
from patchlens_tasks.file.formats import JSON_SUFFIXES, read_records
from patchlens_tasks.file.frames import plain, rows_of
from patchlens_tasks.file.record import Record, column_name, record_of
from patchlens_tasks.file.rows import RowReader
from patchlens_tasks.text import check_characters

_MAX_ROWS = 1_000_000


class File(Task):
    """Rows of a file: `prompt`, and optionally `answer`, `corrupt_prompt`, `wrong_answer` and `id`.

    The file is CSV, TSV, JSON, JSON Lines, Parquet, an Excel workbook, or text with a prompt on each line. A column
    `span_NAME` marks a span by its text. Other columns are tags, of which `subset`, `problem`, `entity` and `split`
    also group the examples. In Python, a list of dicts or a Polars or pandas frame serves as the task.
    """

    path: Path | None = option(None, "The file.")
    n: int | None = option(None, "Use the first n rows. Default: all.", ge=1, le=_MAX_ROWS)
    columns: Annotated[dict[str, str] | None, BeforeValidator(parse_mapping)] = option(
        None, "Which of the file's columns is which, as in `prompt:clean,corrupt_prompt:corrupted`."
    )
    tags: Listed[str] = option((), "Columns to keep as plain tags, whatever their names suggest.")
    root: str | None = option(None, "The key of a JSON file, or the sheet of a workbook, that holds the rows.")
    separator: str | None = option(None, "What stands between prompt and answer. It may be empty, or have `\\n`.")
    lists: bool | None = option(None, "Whether an answer or entity written as `['a', 'b']` is a list.")
    quotes: bool | None = option(None, "Whether quotes enclose cells in a CSV or TSV file. If not, they are text.")
    fill: str | None = option(None, "The column whose text takes the place of `{}` in each prompt.")
    rows: Annotated[list[dict[str, Any]] | None, BeforeValidator(rows_of)] = option(
        None, "In Python: the rows themselves.", exclude=True, repr=False
    )

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if (self.path is None) == (self.rows is None):
            raise ValueError("name the file with -T path=FILE")
        return self

    def unused_options(self) -> Mapping[str, str]:
        suffix = self.path.suffix.lower() if self.path else None
        unused = {}
        if suffix not in (*JSON_SUFFIXES, ".xlsx"):
            unused["root"] = "a JSON file or a workbook"
        if suffix not in (".csv", ".tsv"):
            unused["quotes"] = "a CSV or TSV file"
        return unused

    def examples(self) -> Iterator[Example]:
        records = self._records()
        self._check_named_columns(records)
        typed_tags = {
            name: values.typed_cells(record.fields.get(name) for record in records) for name in records[0].fields
        }
        separator = self.separator and values.unescaped(self.separator)
        reader = RowReader(separator, self.lists, self.fill and column_name(self.fill), typed_tags)
        kept_tags = {column_name(name) for name in self.tags}
        layouts: dict[tuple[str, ...], Layout] = {}  # The rows of JSON may differ in their keys.
        places: dict[str, str] = {}
        takes_separator = False
        for number, record in enumerate(records):
            try:
                check_characters(record.fields)
                if (columns := record.columns()) not in layouts:
                    layouts[columns] = lay_out(record, self.columns or {}, kept_tags)
                layout = layouts[columns]
                if self.fill is None:
                    _check_is_no_template(record, layout, kept_tags)
                example = reader.example(number, record, layout)
            except PatchlensError as error:
                raise PatchlensError(f"{record.where}: {error}") from None
            if places.setdefault(example.id, record.where) != record.where:
                raise PatchlensError(f"{record.where}: the id {example.id!r} is also that of {places[example.id]}.")
            takes_separator = takes_separator or (example.separator == separator and _has_text_answer(example))
            yield example
        if self.separator is not None and not takes_separator:
            raise PatchlensError(
                "The option separator would have no effect, since each row has its own, or has no answer as text."
            )
        given = {ours for layout in layouts.values() for ours in layout.sources}
        if self.lists is not None and given.isdisjoint(("answer", "wrong_answer", *ENTITIES)):
            raise PatchlensError("The option lists would have no effect, since no row has an answer or an entity.")

    def _records(self) -> list[Record]:
        count, source = self.n or _MAX_ROWS + 1, self.path or "The task"
        if self.path:
            prompt_column = (self.columns or {}).get("prompt", "prompt")
            records = read_records(self.path, self.root, self.quotes, prompt_column, count)
        else:
            rows = enumerate((self.rows or [])[:count])
            records = [record_of(f"Row {number}", plain(row)) for number, row in rows]
        if not records:
            raise PatchlensError(f"{source} has no rows, and so no examples.")
        if len(records) > _MAX_ROWS:
            raise PatchlensError(f"{source} has more than the limit of {_MAX_ROWS:,} rows. Take fewer with -T n=")
        if self.n and len(records) < self.n:
            raise PatchlensError(f"{source} has {len(records):,} rows, but n is {self.n:,}. Leave n out to take all.")
        return records

    def _check_named_columns(self, records: list[Record]) -> None:
        named = {"columns": (self.columns or {}).values(), "tags": self.tags, "fill": [self.fill] if self.fill else []}
        for option_name, names in named.items():
            for name in map(column_name, names):
                if not any(name in record.columns() for record in records):
                    raise PatchlensError(
                        f"{self.path or 'The task'} has no column {name!r}, which the option {option_name} names. "
                        f"The columns are: {listed(records[0].columns())}."
                    )


def _has_text_answer(example: Example) -> bool:
    answers = [example.answer, example.wrong_answer]
    return any(isinstance(answer[0] if isinstance(answer, list) else answer, str) for answer in answers)


def _check_is_no_template(record: Record, layout: Layout, kept_tags: set[str]) -> None:
    """Files of facts give `{} is in` beside a subject. Run as it stands, that would ask about the braces."""
    prompt = record.get(layout.sources["prompt"])
    if not isinstance(prompt, str) or "{}" not in prompt:
        return
    parent, dot, _ = layout.sources["prompt"].rpartition(".")
    column = f"{parent}{dot}subject"
    subject = record.get(column)
    if isinstance(subject, str) and subject.strip() not in prompt and column not in kept_tags:
        raise PatchlensError(
            f"the prompt {prompt[:80]!r} looks like a template for {subject[:40]!r}. If it is, add "
            f"-T fill={column} (or -T tags={column} if the braces are text)"
        )
