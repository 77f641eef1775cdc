"""A run's identity: a digest of all that decides its numbers."""

import ast
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from functools import lru_cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import numpy as np
import torch

from patchlens.contracts import sources
from patchlens.contracts.metric import Metric
from patchlens.contracts.options import Plugin

_DIGEST_IS_CACHED_FROM = 2**26  # Bytes.


class Unknowable(Exception):
    """Something that decides the numbers cannot be fingerprinted."""


def fingerprint(parts: object, metrics: Iterable[Metric]) -> str | None:
    """The digest of plugins, their code and options, and plain data. It covers each metric that any of them names."""
    try:
        text = json.dumps(parts, default=_plain, sort_keys=True)
        named = [metric for metric in metrics if f'"{metric.name}"' in text or f"'{metric.name}'" in text]
        text += json.dumps(named, default=_plain)
    except Unknowable:
        return None
    return hashlib.sha256(text.encode()).hexdigest()


def _plain(value: Any) -> object:
    if isinstance(value, Plugin):
        options = {name: _with_files(option) for name, option in value}
        return value.name, options, [_code(cls) for cls in type(value).__mro__ if issubclass(cls, Plugin)]
    if isinstance(value, Metric):
        return value.name, value.whole_answer, _code(value.compute)
    if isinstance(value, torch.Tensor):
        return list(value.shape), hashlib.sha256(value.double().numpy(force=True).tobytes()).hexdigest()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if is_dataclass(value):
        return vars(value)
    if isinstance(value, set | frozenset | range):
        return sorted(value)
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if isinstance(value, Path) or type(value).__module__ in ("datetime", "decimal"):
        return str(value)
    raise Unknowable


def _with_files(option: object) -> object:
    """An option, and the contents of any file that it names."""
    if isinstance(option, list | tuple):
        return [_with_files(item) for item in option]
    if isinstance(option, Path) and option.is_dir():
        return str(option), digest_files(path for path in option.rglob("*") if path.is_file())
    if isinstance(option, Path | str) and os.path.isfile(path := os.path.expanduser(option)):
        return str(option), digest_files([Path(path)])
    return option


def _code(thing: Any) -> list[str]:
    """The code of the module that defines a class or function, and of the neighbours that it imports."""
    name = getattr(thing, "__module__", "")
    if name.partition(".")[0] == "patchlens":
        return []
    file = sources.file_of(sys.modules.get(name))
    # What a function defines may depend on that function's arguments, which cannot be seen.
    if file is None or "<locals>" in getattr(thing, "__qualname__", "<locals>") or sources.source(name) is None:
        raise Unknowable
    is_loose = "." not in name and file.name != "__init__.py"
    root = file.parents[name.count(".") + (file.name == "__init__.py")]
    texts, waiting = {}, [name]
    while waiting:
        module = waiting.pop()
        source = sources.source(module) or _on_disk(root, module)
        if module in texts or source is None:
            continue
        package = module if root.joinpath(*module.split(".")).is_dir() else module.rpartition(".")[0]
        texts[module], imports = _without_figures(source, package)
        for other, member in imports:
            if member and _on_disk(root, f"{other}.{member}") is not None:
                other = f"{other}.{member}"
            top = other.partition(".")[0]
            beside = is_loose and ((root / f"{top}.py").is_file() or (root / top).is_dir())
            if top != "patchlens" and (top == name.partition(".")[0] or (beside and root.name != "site-packages")):
                waiting.append(other)
    return sorted(texts.values())


def _on_disk(root: Path, module: str) -> bytes | None:
    path = root.joinpath(*module.split("."))
    return next((file.read_bytes() for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None)


@lru_cache(maxsize=256)
def _without_figures(source: bytes, package: str) -> tuple[str, list[tuple[str, str | None]]]:
    """A module's code without comments, layout and the functions `plot` and `plot_*`; and what that code imports."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef):
            node.body = [
                part
                for part in node.body
                if not (isinstance(part, ast.FunctionDef) and part.name.partition("_")[0] == "plot")
            ]
    return ast.dump(tree), list(_imports(tree, package))


def _imports(tree: ast.AST, package: str) -> Iterator[tuple[str, str | None]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((module, alias.name) for alias in node.names)


def cache_folder() -> Path:
    """Where patchlens keeps what it can make again: $XDG_CACHE_HOME/patchlens, by default under ~/.cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "patchlens"


def digest_files(paths: Iterable[Path]) -> str:
    """A digest of the names and contents of files. A large file is read again only after it has changed."""
    return hashlib.sha256(repr(sorted((path.name, _digest(path)) for path in paths)).encode()).hexdigest()


def _digest(path: Path) -> str:
    stat = path.stat()
    state = repr((str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))
    note = cache_folder() / "digests" / hashlib.sha256(state.encode()).hexdigest()
    if note.is_file() and len(known := note.read_text()) == 64:
        return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size >= _DIGEST_IS_CACHED_FROM:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest
