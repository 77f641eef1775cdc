"""Lists that a file holds as text, the way JSON, Python or NumPy prints them."""

import ast
import json
import re
from typing import Any

from patchlens import PatchlensError
from patchlens_tasks.file.record import Cell
from patchlens_tasks.text import Number, check_characters

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?""")
# Python parts the items with commas, and NumPy with white space.
_ITEMS = re.compile(rf"(?:(?:{_ITEM.pattern})\s*+(?:,\s*+|$))*+|(?:(?:{_ITEM.pattern})(?:\s++|$))*+")
_BRACKETS = ("[]", "()", "{}")


def listed_or_text(column: str, value: Any, lists: bool | None) -> Any:
    """The list that a text spells, where the option `lists` or a plural header calls for one. Otherwise the value."""
    if not isinstance(value, str) or lists is False:
        return value
    listed = written_list(value)
    if not (lists or column.endswith("s")):
        # Other formats have lists of their own, so their text is text.
        if isinstance(value, Cell) and any(type(item) is str for item in listed or ()):
            raise PatchlensError(
                f"{column} is {value[:60]!r}. If that is a list, add -T lists=true, and if it is text, -T lists=false"
            )
        return value
    if listed is None and _looks_listed(value.strip()):
        raise PatchlensError(
            f'{column} is {value[:60]!r}, which cannot be read as a list. Write it as ["one", "another"], '
            "or if it is text, add -T lists=false"
        )
    check_characters(listed)
    return value if listed is None else listed


def written_list(text: str) -> list[Any] | None:
    """The items of a printed list, tuple, set or array, with numbers as they are spelled. None for any other text."""
    text = text.strip()
    brackets, inside = text[:1] + text[-1:], text[1:-1].strip()
    if brackets not in _BRACKETS or (brackets == "()" and "," not in inside):
        return None
    try:
        if brackets == "[]":
            return list(json.loads(text, parse_int=Number, parse_float=Number))
    except (ValueError, RecursionError):
        pass
    if not _ITEMS.fullmatch(inside):
        return None
    try:
        # One at a time, since Python would join the neighbours in ['four' '4'] into one string.
        return [ast.literal_eval(item) if item[0] in "'\"" else Number(item) for item in _ITEM.findall(inside)]
    except (ValueError, SyntaxError):
        return None


def _looks_listed(text: str) -> bool:
    """Whether text is set in brackets as a list is. `(a)` and `{x}` are not."""
    text = re.sub(r"^(np\.)?(array|tensor|frozenset)(?=\()", "", text)
    brackets = text[:1] + text[-1:]
    return brackets == "[]" or (brackets in _BRACKETS and any(mark in text for mark in ",'\"["))
