"""A record's values as text, answers, token ids, spans and tags."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from patchlens import PatchlensError, Span
from patchlens_tasks.file.lists import written_list
from patchlens_tasks.file.record import Cell
from patchlens_tasks.text import Number

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?")
_SIDES = {"train": "train", "training": "train", "test": "test", "testing": "test"}


def is_missing(value: object) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value)


def is_blank(value: object) -> bool:
    return is_missing(value) or (isinstance(value, str) and not value.strip())


def text(column: str, value: object) -> str:
    """Text with its white space, or a number as it is spelled."""
    if (isinstance(value, Iterable) and not isinstance(value, str)) or is_missing(value):
        raise PatchlensError(f"{column} should be text, but is {value!r:.60}.")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def each(value: Any) -> list[Any]:
    """The items of a list, tuple or set, or the value alone. A set is sorted, since its order varies by process."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return list(value) if isinstance(value, list | tuple) else [value]


def label(column: str, value: object) -> str | None:
    """A name that groups rows, so spellings that look the same must be the same."""
    return None if is_blank(value) else unicodedata.normalize("NFC", text(column, value).strip())


def side(value: object) -> str | None:
    """`train` or `test`. Any other word is passed on, for a method that needs the split to refuse."""
    name = label("split", value)
    return name and _SIDES.get(name.lower(), name)


def unescaped(separator: str) -> str:
    return separator.replace("\\n", "\n").replace("\\t", "\t")


def token_id(column: str, value: object) -> int:
    # A frame with gaps writes its whole numbers as 12.0.
    if not (whole := re.fullmatch(r"\s*([0-9]{1,12})(\.0*)?\s*", str(value))):
        raise PatchlensError(f"{column} should be token ids, but has {value!r:.60}.")
    return int(whole[1])


def span(column: str, prompt: str | list[int], mark: Any) -> Span:
    """`[start, end]`, or the span's text, with `#2` after it to choose its second occurrence."""
    if isinstance(mark, Cell) and not (isinstance(prompt, str) and mark.strip() in prompt):
        mark = written_list(mark) or mark
    if isinstance(mark, list | tuple) and len(mark) == 2 and all(str(end).isdecimal() for end in mark):
        return int(mark[0]), int(mark[1])
    if not isinstance(prompt, str):
        raise PatchlensError(f"{column} must be [start, end], since the prompt is token ids.")
    words, which = text(column, mark).strip(), None
    if words not in prompt and (numbered := re.fullmatch(r"(.+?)\s*#([1-9]\d{0,8})", words)):
        words, which = numbered[1], int(numbered[2])
    pattern = re.escape(words)
    found = list(re.finditer(rf"(?<!\w){pattern}(?!\w)", prompt)) or list(re.finditer(pattern, prompt))
    if len(found) < (which or 1) or (len(found) > 1 and which is None):
        hint = f" Choose one, as in '{words}#1'." if found else ""
        raise PatchlensError(f"{column} is {mark!r}, but {words!r} occurs {len(found)} times in {prompt[:80]!r}.{hint}")
    return found[(which or 1) - 1].span()


def tag(value: Any) -> Any:
    if isinstance(value, list | tuple | set | frozenset):
        return [tag(item) for item in each(value)]
    if isinstance(value, dict):
        return {key: tag(item) for key, item in value.items()}
    if isinstance(value, Number):
        return json.loads(value) if len(value) < 100 else str(value)
    return unicodedata.normalize("NFC", str(value).strip()) if isinstance(value, str) else value


def typed_cells(column: Iterable[Any]) -> dict[str, Any]:
    """What each cell stands for, if the whole column is truth values or numbers. Otherwise nothing."""
    texts = {cell.strip() for cell in column if isinstance(cell, Cell)} - {""}
    if all(text.lower() in ("true", "false") for text in texts):
        return {text: text.lower() == "true" for text in texts}
    gaps = {text: None for text in texts if text.lower() == "nan"}
    if not all(map(_NUMBER.fullmatch, texts - gaps.keys())):
        return {}
    numbers = {text: json.loads(text) for text in texts - gaps.keys()}
    # Names such as the heads 9.1 and 9.10 would become one number.
    fractions = [number for number in numbers.values() if number % 1]
    return numbers | gaps if numbers and len(set(fractions)) == len(fractions) else {}
