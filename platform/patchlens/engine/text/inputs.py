"""The ways in which a program may give prompts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from patchlens.contracts.task import Example
from patchlens.engine.text.prompts import Prompt
from patchlens.errors import PatchlensError, unknown

Input = str | Example | Prompt | Mapping[str, Any]
Inputs = Input | Iterable[Input | Sequence[int]]


def listed(inputs: Inputs) -> list[Example | Prompt]:
    """One input or several. Text, token ids and a dict of an example's fields become examples."""
    items: Any = inputs
    if isinstance(inputs, str | Example | Prompt | Mapping):
        items = [inputs]
    elif not isinstance(inputs, Iterable):
        raise PatchlensError(f"Prompts are text, examples or lists of token ids, not {inputs!r:.60}.")
    return [item if isinstance(item, Example | Prompt) else _example(str(i), item) for i, item in enumerate(items)]


def _example(number: str, item: Any) -> Example:
    if not isinstance(item, Mapping):
        return Example(number, item)
    if "prompt" not in item:
        raise PatchlensError(f"Row {number} has no `prompt`. It has {', '.join(map(str, item)) or 'nothing'}.")
    known = [field.name for field in fields(Example)]
    for key in item.keys() - known:
        raise unknown("field of an example", key, known)
    return Example(**{"id": number, **item})
