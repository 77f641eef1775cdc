"""The files and folders that some texts could name, whichever call is given them.

Code puts a path together in many ways, so every text is tried in every folder that the code could know of.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from patchlens.host.identity.files import contents, stamps

CLIMBING = {"parent", "parents", "dirname"}  # Code that uses one of these can reach the folders above its own.
_MOST_CLIMBED = 2
_LONGEST_PATH = 1024
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%\d*[sd]|[*?]")
_ENDING = re.compile(r"[\w.-]*\.[A-Za-z]\w{0,11}")  # As is left of "{}.csv" or "*_test.csv".


def mentioned(texts: Iterable[str], files_of_code: Iterable[str], climbs: bool) -> set[Path]:
    """What exists of all that the texts name."""
    homes = {Path.cwd(), *(Path(file).absolute().parent for file in files_of_code)}
    above = {parent for home in homes for parent in home.parents}
    names, endings = _names_and_endings(texts)
    found: set[Path] = set()
    searched: set[Path] = set()
    # Not the root, whose folders have such common names as "var" and "run".
    waiting = homes | {parent for home in homes for parent in home.parents[:-1][:_MOST_CLIMBED] if climbs}
    while waiting:
        searched.add(folder := waiting.pop())
        for path in _within(folder, names, endings):
            found.add(path)
            waiting |= {path if path.is_dir() else path.parent} - searched
    return found - homes - above  # These hold the code, the store and much else. They only lead to other files.


def state(path: Path) -> object:
    """A file's contents. A mere word can name a huge folder, so a folder's files count by their sizes and times."""
    return stamps(path) if path.is_dir() else contents(str(path))


def _names_and_endings(texts: Iterable[str]) -> tuple[dict[str, set[str]], tuple[str, ...]]:
    """The paths among the texts, by their first part, or under "" if that is in no folder's list. And ends of names."""
    names: dict[str, set[str]] = {}
    endings = set()
    for text in texts:
        if len(text) > _LONGEST_PATH or "\n" in text or "\0" in text or not any(map(str.isalnum, text)):
            continue
        pieces = _PLACEHOLDER.split(text)
        folder = os.path.dirname(pieces[0]) if len(pieces) > 1 else ""
        for name in {text, folder, text.lstrip("/")} - {"", "/"}:  # The last is for f"{folder}/a.csv".
            first = name.replace("\\", "/").partition("/")[0]
            is_listed = first not in (".", "..", "~") and not os.path.isabs(name)
            names.setdefault(first.casefold() if is_listed else "", set()).add(name)
        is_partial = len(pieces) > 1 or text.startswith((".", "_", "-"))
        if is_partial and _ENDING.fullmatch(pieces[-1]):
            endings.add(pieces[-1])
    return names, tuple(endings)


def _within(folder: Path, names: dict[str, set[str]], endings: tuple[str, ...]) -> set[Path]:
    """Going by the folder's list spares asking the disk about each word of a vocabulary."""
    try:
        entries = os.listdir(folder)
    except OSError:
        entries = []
    likely = [name for first in ("", *map(str.casefold, entries)) for name in names.get(first, ())]
    likely += [entry for entry in entries if entry.endswith(endings)]
    paths = (os.path.join(folder, os.path.expanduser(name)) for name in likely)
    return {Path(path).resolve() for path in paths if os.path.isfile(path) or os.path.isdir(path)}
