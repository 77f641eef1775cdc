"""The rows of a JSON file, in each shape that a table is saved in."""

import shlex
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from patchlens import PatchlensError
from patchlens_tasks.file.columns import LIKE_PROMPT
from patchlens_tasks.file.record import Cell, Record, column_name, column_names, indexed, record_of
from patchlens_tasks.file.values import typed_cells
from patchlens_tasks.text import Number, json_values


def json_records(path: Path, root: str | None, prompt_column: str) -> Iterator[Record]:
    """The rows of JSON Lines or of one JSON value. The content tells which it is, since either is named .json."""
    values = json_values(path)
    first_two = list(islice(values, 2))
    table = _find_table(path, first_two[0][1], root, prompt_column) if len(first_two) == 1 else None
    if table is not None:
        rows = ((f"{path}, row {number}", row) for number, row in enumerate(_rows(path, table, prompt_column)))
    elif root is not None:
        raise PatchlensError(f"{path} has a row on each line, and none under a key. Leave out root.")
    else:
        rows = ((f"{path}, line {line}", row) for line, row in chain(first_two, values))
    for where, row in rows:
        if type(row) is str and table is not None:
            row = {"prompt": row}
        if not isinstance(row, dict):
            raise PatchlensError(
                f'{where}: each row must be one JSON object, as in {{"prompt": "..."}}, but this is {row!r:.60}.'
            )
        yield record_of(where, row)


def _find_table(path: Path, document: Any, root: str | None, prompt_column: str) -> Any:
    """The part of a file's one value that holds the rows, or None if that value is itself a row."""
    if root is not None:
        tables = {key: part for key, part in _parts(document) if _is_table(part, prompt_column)}
        if root not in tables:
            others = f"It has: {', '.join(islice(tables, 20))}." if tables else "Leave out root."
            raise PatchlensError(f"{path} has no rows under the key {root!r}. {others}")
        return tables[root]
    if isinstance(document, list):
        # In JSON Lines, ["The cat is", "black"] is the cells of one row.
        is_line = path.suffix.lower() != ".json" and any(isinstance(item, str) for item in document)
        return None if is_line else document
    if _is_table(document, prompt_column):
        return document
    if not isinstance(document, dict) or {_top(prompt_column), "messages"} & _named(document).keys():
        return None
    tables = dict(_tables_within(document, prompt_column))
    if len(tables) > 1:
        likeliest = max(tables, key=lambda key: _has_prompts(tables[key], prompt_column))
        raise PatchlensError(
            f"{path} has rows under several keys: {', '.join(islice(tables, 20))}. "
            f"Choose one, as in -T root={shlex.quote(likeliest)}"
        )
    return next(iter(tables.values()), None)


def _parts(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield prefix + key, inner
        yield from _parts(inner, f"{prefix}{key}.")


def _tables_within(value: dict[str, Any], prompt_column: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every list of objects. Settings often have a table's other shapes, so those count only if they have prompts."""
    for key, inner in value.items():
        if _is_object_list(inner) or (_is_table(inner, prompt_column) and _has_prompts(inner, prompt_column)):
            yield prefix + key, inner
        elif isinstance(inner, dict):
            yield from _tables_within(inner, prompt_column, f"{prefix}{key}.")


def _is_table(value: Any, prompt_column: str) -> bool:
    if not isinstance(value, dict) or not value:
        return isinstance(value, list)
    return _is_split(value) or _is_by_column(value, prompt_column) or _is_by_row(value, prompt_column)


def _is_split(value: dict[str, Any]) -> bool:
    """`{"columns": ["prompt"], "data": [["a"], ["b"]]}`."""
    has_lists = all(isinstance(part, list) for part in value.values())
    return has_lists and value.keys() - {"index"} == {"columns", "data"} and not _is_object_list(value["data"])


def _is_by_column(value: dict[str, Any], prompt_column: str) -> bool:
    """`{"prompt": ["a", "b"]}` or `{"prompt": {"0": "a", "1": "b"}}`."""
    named, top = _named(value), _top(prompt_column)
    if top not in named and _is_numbered(value):
        return False
    # Without the column that was asked for, one that is like it serves to give the right message.
    prompts = next((named[name] for name in (top, *sorted(LIKE_PROMPT)) if name in named), None)
    if prompts is None:
        prompts = next(iter(value.values()))
        if not all(type(column) is type(prompts) for column in value.values()):
            return False
    is_nested = top in named and top != prompt_column
    if isinstance(prompts, list):
        if top not in named and any(map(_is_object_list, value.values())):
            return False  # The rows may be among those.
        kinds = (dict,) if is_nested else (str, list)  # A list of numbers is one prompt's token ids.
        return any(isinstance(cell, kinds) and not isinstance(cell, Number) for cell in prompts)
    if not isinstance(prompts, dict) or not all(isinstance(column, dict) for column in value.values()):
        return False
    if top in _named(prompts) or any(isinstance(cell, dict) != is_nested for cell in prompts.values()):
        return False  # It is a row whose index looks like a header, or an object within one row.
    has_one_index = len(value) > 1 and all(column.keys() == prompts.keys() for column in value.values())
    return _is_numbered(prompts) or (has_one_index and _names_prompts(value, prompt_column))


def _is_by_row(value: dict[str, Any], prompt_column: str) -> bool:
    """`{"0": {"prompt": "a"}, "1": {"prompt": "b"}}`."""
    rows = list(value.values())
    if not all(isinstance(row, dict) for row in rows):
        return False
    if _is_numbered(value):
        return True
    if len(rows) < 2 or any(_is_table(row, prompt_column) for row in rows):
        return False
    if all(_top(prompt_column) in _named(row) for row in rows):
        return True
    if _top(prompt_column) in _named(value):
        return False
    return all(row.keys() == rows[0].keys() and not any(map(_is_object_list, row.values())) for row in rows)


def _rows(path: Path, table: Any, prompt_column: str) -> list[Any]:
    if isinstance(table, list):
        return table
    if _is_split(table):
        names, data = column_names(str(path), table["columns"]), table["data"]
        labels = table.get("index", range(len(data)))
        if len(labels) != len(data) or any(not isinstance(row, list) or len(row) != len(names) for row in data):
            raise PatchlensError(f"{path}: `data` must have a row for each index, and in it a value for each column.")
        return indexed(labels, [dict(zip(names, row, strict=True)) for row in data])
    if not _is_by_column(table, prompt_column):
        return indexed(_typed(table), list(table.values()))
    columns = {name: _by_label(column) for name, column in table.items()}
    longest = max(columns, key=lambda name: len(columns[name]))
    for name, column in columns.items():
        if column.keys() != columns[longest].keys():
            raise PatchlensError(
                f"{path} is saved by column, but {name!r} does not have a value for each row of {longest!r}. "
                "Fill its gaps with null, or remove it."
            )
    labels = list(columns[longest])
    return indexed(_typed(labels), [{name: column[label] for name, column in columns.items()} for label in labels])


def _typed(labels: Iterable[Any]) -> list[Any]:
    """An index with its numbers, which JSON's keys can only spell."""
    cells = [Cell(label) for label in labels]
    meanings = typed_cells(cells)
    return [meanings.get(cell, str(cell)) for cell in cells]


def _by_label(column: Any) -> dict[Any, Any]:
    if isinstance(column, list):
        return dict(enumerate(column))
    return column if isinstance(column, dict) else {}


def _has_prompts(table: Any, prompt_column: str) -> bool:
    if isinstance(table, list):
        return _is_object_list(table) and _names_prompts(table[0], prompt_column)
    if _is_split(table):
        return _names_prompts(dict.fromkeys(map(str, table["columns"])), prompt_column)
    row = table if _is_by_column(table, prompt_column) else next(iter(table.values()))
    return _names_prompts(row, prompt_column)


def _names_prompts(row: dict[str, Any], prompt_column: str) -> bool:
    return not {_top(prompt_column), *LIKE_PROMPT}.isdisjoint(_named(row))


def _named(value: dict[str, Any]) -> dict[str, Any]:
    return {column_name(key): inner for key, inner in value.items()}


def _top(column: str) -> str:
    """The key of a row under which a column lies, such as `rewrite` for `rewrite.prompt`."""
    return column.partition(".")[0]


def _is_numbered(value: dict[str, Any]) -> bool:
    return bool(value) and all(key.isdecimal() for key in value)


def _is_object_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
