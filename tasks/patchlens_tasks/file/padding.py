"""White space in a grid's cells: the user's text, or padding, or in doubt and so refused."""

import re
from typing import Any

from patchlens import PatchlensError
from patchlens_tasks.file.columns import TEXTS
from patchlens_tasks.file.record import Cell, Quoted, Record

_PADDING = " \t\u00a0\u3000"


def without_padding(answer: Cell) -> str:
    """An answer without the spaces after its last word. Those that indent a line are part of it."""
    return answer.rstrip(_PADDING) if answer.rpartition("\n")[2].strip() else str(answer)


def check_padding(record: Record, parts: dict[str, Any]) -> None:
    """Refuse spaces that would change the tokens, where they may as well be the file's layout."""
    prompt = str(parts["prompt"])
    starts_line = "\n" in prompt and not prompt.rpartition("\n")[2].strip()
    for part in TEXTS:
        cell = parts.get(part)
        if not isinstance(cell, Cell) or isinstance(cell, Quoted):
            continue
        if part.endswith("prompt"):
            in_doubt = bool(cell.strip()) and (_ends_padded(cell) or _follows_spaced_delimiter(record, cell))
        else:
            # An answer may be indented at the start of a line. Elsewhere, one space joins it to the prompt.
            gap = prompt[len(prompt.rstrip(" ")) :] + cell[: len(cell) - len(cell.lstrip(" "))]
            is_blank = not cell.strip(_PADDING)
            in_doubt = bool(cell) and not starts_line and (is_blank or (cell.startswith(" ") and len(gap) > 1))
        if in_doubt or re.fullmatch(r' +".*" *', cell):
            raise PatchlensError(
                f"the spaces around the {part} {_ends(cell)!r} may be padding or text. Remove them, or to keep them, "
                "put quotes around the whole cell in a CSV, or use JSON."
            )


def _ends_padded(prompt: Cell) -> bool:
    last_line = prompt.rpartition("\n")[2]
    return bool(last_line.strip()) and last_line.endswith("  ")


def _follows_spaced_delimiter(record: Record, prompt: Cell) -> bool:
    """Whether the row was typed as `a, b, c` under a header that has no such spaces."""
    first, *others = record.fields.values()
    if not prompt.startswith(" ") or prompt.startswith("  ") or first.startswith(" "):
        return False
    return len(others) > 1 and all(cell.startswith(" ") for cell in others if cell)


def _ends(text: str) -> str:
    return str(text) if len(text) <= 70 else f"{text[:30]}...{text[-30:]}"
