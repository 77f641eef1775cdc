"""Which modules are a plugin's own, which of them it imports, and running again those that were edited."""

import importlib
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from patchlens.contracts import sources
from patchlens.host.identity import Unknowable, mentions
from patchlens.host.identity.syntax import Import, Outline, compiled, outline
from patchlens.host.identity.texts import used_at_import

_PLATFORM = ("patchlens", "patchlens_store")  # `NUMERICS` stands for these.
_BUILT_IN = ("patchlens_models", "patchlens_tasks", "patchlens_plugins")
# The files that each module may have read at import, as they were then.
_data: WeakKeyDictionary[ModuleType, dict[Path, object]] = WeakKeyDictionary()


def top(name: str) -> str:
    return name.partition(".")[0]


def is_built_in(name: str) -> bool:
    """Whether a module came with patchlens."""
    return top(name) in _PLATFORM or top(name) in _BUILT_IN


def is_library(name: str, packages: Collection[str] = ()) -> bool:
    """Whether a module counts by its name alone. The installed `packages` of the plugins in question do not."""
    package = top(name)
    if package in _PLATFORM:
        return True
    if package in packages or package in _BUILT_IN or package == "__main__":
        return False
    places = _places(package)
    if not places:  # It is compiled into Python, or it is missing.
        return package in sys.modules or package in sys.stdlib_module_names
    return all(sources.is_library(place) or _was_installed(place) for place in places)


@cache
def _was_installed(place: str) -> bool:
    """Whether an installer's record beside a package lists it, as after `pip install --target`."""
    folder, name = Path(place).parent, Path(place).name
    lines = (line for record in folder.glob("*.dist-info/RECORD") for line in record.read_bytes().splitlines())
    return any(line.startswith((f"{name}/".encode(), f"{name},".encode())) for line in lines)


def _places(package: str) -> list[str]:
    """The folders of a top-level package or the file of a top-level module, found without importing it."""
    if package in sys.modules:
        names = getattr(sys.modules[package], "__dict__", {})
        folders, file = names.get("__path__"), names.get("__file__")
    elif package and (spec := find_spec(package)):
        folders, file = spec.submodule_search_locations, spec.origin if spec.has_location else None
    else:
        return []
    return list(folders or ([file] if file else []))


@dataclass(frozen=True)
class Source:
    """A module that has a Python file."""

    name: str
    file: str
    is_loaded: bool = True

    @staticmethod
    def of(namespace: Mapping[str, Any]) -> "Source | None":
        file = namespace.get("__file__")
        return Source(namespace["__name__"], file) if isinstance(file, str) and file.endswith(".py") else None

    @staticmethod
    def find(name: str) -> "Source | None":
        if name in sys.modules:
            return Source.of(getattr(sys.modules[name], "__dict__", {}))
        package, *rest = name.split(".")
        for place in _places(package):
            stem = os.path.join(place.removesuffix(".py"), *rest)
            for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
                if os.path.isfile(file):
                    return Source(name, file, is_loaded=False)
        return None

    def text(self) -> bytes:
        return sources.text_of(self.file) if self.is_loaded else Path(self.file).read_bytes()

    def outline(self, with_figures: bool = False) -> Outline:
        return outline(self.text(), with_figures)

    def absolute(self, statement: Import) -> str:
        """The full name of the module that an import in this one names."""
        if not statement.module.startswith("."):
            return statement.module
        package = self.name if self.file.endswith("__init__.py") else self.name.rpartition(".")[0]
        return resolve_name(statement.module, package) if package else ""

    def imports(self, statements: Iterable[Import], packages: Collection[str]) -> Iterator["Source"]:
        """The modules, other than libraries, that some of this one's imports name."""
        for statement in statements:
            name = self.absolute(statement)
            if is_built_in(self.name) and top(name) != top(self.name):
                continue  # Built-ins import no one's code but their own, and looking for libraries takes time.
            if not name or is_library(name, packages):
                continue
            module = Source.find(name)
            may_hold_modules = statement.member and (module is None or module.file.endswith("__init__.py"))
            member = Source.find(f"{name}.{statement.member}") if may_hold_modules else None
            if found := member or module:
                yield found


def closure(start: Iterable[Source], packages: Collection[str], *, lazy: bool = True) -> set[Source]:
    """Some modules, and all that they import in turn, except libraries and what only their figures need."""
    found: set[Source] = set()
    waiting = list(start)
    while waiting:
        if (source := waiting.pop()) not in found:
            found.add(source)
            statements = [statement for statement in source.outline().imports if lazy or not statement.is_lazy]
            waiting += source.imports(statements, packages)
    return found


def refresh(start: Iterable[Source], spared: Collection[Source] = ()) -> None:
    """Run again each loaded module whose text or data was edited, or that imports such a one, after its imports."""
    was_run: dict[str, bool] = {}

    def visit(source: Source) -> bool:
        if source.name in was_run or source in spared or is_built_in(source.name) or source.name == "__main__":
            return was_run.get(source.name, False)
        was_run[source.name] = False
        if not os.path.isfile(source.file):
            return False
        is_edited = source.is_loaded and (
            sources.has_changed(source.file) or _has_old_functions(source) or _has_old_data(source)
        )
        statements = outline(Path(source.file).read_bytes(), True).imports
        below = [visit(other) for other in source.imports(statements, ())]
        if source.is_loaded and (is_edited or any(below)):
            _reload(source)
            was_run[source.name] = True
        return was_run[source.name]

    for source in start:
        visit(source)


def note_data(start: Iterable[Source]) -> None:
    """Just after some modules were imported: keep the state of the files that they and their imports may have read."""
    for source in closure(start, (), lazy=False):
        if source.name in sys.modules and not is_built_in(source.name):
            _noted_data(source)


def _noted_data(source: Source) -> dict[Path, object]:
    module = sys.modules[source.name]
    if module not in _data:
        texts, lines = used_at_import(source.text())
        used = [statement for statement in source.outline().imports if statement.line in lines]
        others = [other for other in closure(source.imports(used, ()), ()) if not is_built_in(other.name)]
        texts = texts.union(*(other.outline().strings for other in others))
        climbs = any(word.encode() in other.text() for other in (source, *others) for word in mentions.CLIMBING)
        paths = mentions.mentioned(texts, [other.file for other in (source, *others)], climbs) if texts else ()
        _data[module] = {path: _state(path) for path in paths}
    return _data[module]


def _has_old_data(source: Source) -> bool:
    return any(_state(path) != noted for path, noted in _noted_data(source).items())


def _state(path: Path) -> object:
    try:
        return mentions.state(path)
    except (Unknowable, OSError):  # The module then keeps its values, and those are what a run's identity covers.
        return None


def _has_old_functions(source: Source) -> bool:
    """Whether a module's functions differ from its text, which shows an edit made before patchlens was imported."""
    functions = [value for value in vars(sys.modules[source.name]).values() if isinstance(value, FunctionType)]
    own = [function.__code__ for function in functions if function.__code__.co_filename == source.file]
    is_plain = type(sys.modules[source.name].__loader__) is SourceFileLoader  # Others, like pytest's, rewrite code.
    return is_plain and not compiled(source.text()).issuperset(own)


def _reload(source: Source) -> None:
    try:
        importlib.reload(sys.modules[source.name])
        sources.read(source.file)
        _data.pop(sys.modules[source.name], None)
        _noted_data(source)
    except BaseException:
        sys.modules.pop(source.name, None)  # It is half old and half new, so the next import starts afresh.
        raise
