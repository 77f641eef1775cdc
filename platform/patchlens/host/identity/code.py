"""A plugin's code as it is in memory: its functions, and the present values of all that they name.

The text of the modules gives an identity that every version of Python shares. The walk proves that the functions in
memory were compiled from that text, and adds what the text cannot show: whatever was read at import, or set later.
"""

import importlib
import inspect
import sys
from collections.abc import Collection, Mapping
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

from patchlens.contracts.options import Plugin
from patchlens.host.identity import Unknowable, modules
from patchlens.host.identity.modules import Source
from patchlens.host.identity.reads import OTHER_READERS, OutsideRead, outside_reads
from patchlens.host.identity.syntax import compiled, is_figure, lines_of, nested
from patchlens.host.identity.texts import texts_by_line
from patchlens.host.identity.values import Values

# Code that uses one of these can reach any name.
_REFLECTION = {"getattr", "globals", "vars", "__dict__", "attrgetter", "methodcaller", "getmembers"}


class Code(Values):
    """Describes values, and follows those that are code. `packages` count as own code even if they are installed."""

    def __init__(self, packages: Collection[str]) -> None:
        super().__init__()
        self.packages = packages
        self.sources: set[Source] = set()
        self.lazy_imports: set[str] = set()
        self.reads: list[tuple[CodeType, OutsideRead]] = []
        self.strings: set[str] = set()
        self.constants: set[str] = set()  # The texts in the functions that were followed.
        self.names: set[str] = set()  # That any function so far has used.
        self._namespaces: dict[int, tuple[str, Mapping[str, Any], type | None]] = {}
        self._with_figures: set[Source] = set()

    def finish(self) -> object:
        """Follow the names that the code uses until no new one comes up. Returns their values, and the texts."""
        state: dict[tuple[str, str, int], object] = {}
        while todo := sorted(self._used() - state.keys()):
            for label, name, number in todo:
                namespace = list(self._namespaces.values())[number][1]
                state[label, name, number] = label, name, self.describe(namespace[name])
        self.sources = modules.closure(self.sources, self.packages)
        outlines = [source.outline(source in self._with_figures) for source in self.sources]
        self.strings.update(*(outline.strings for outline in outlines))
        return list(state.values()), sorted(outline.digest for outline in outlines)

    def _used(self) -> set[tuple[str, str, int]]:
        return {
            (label, name, number)
            for number, (label, namespace, owner) in enumerate(self._namespaces.values())
            for name, value in list(namespace.items())
            if self._is_used(name, value, owner)
        }

    def _is_used(self, name: str, value: object, owner: type | None) -> bool:
        if name.startswith("__") and name.endswith("__"):
            return owner is not None and self._is_own_function(value)
        if name in self.names:
            return True
        if name in ("_abc_impl", "plot") or (is_figure(name) and not self.names & _REFLECTION):
            return False
        if owner is None:
            return bool(self.names & _REFLECTION)
        # The host uses any attribute of a plugin, and a library may call any method, such as `forward`.
        return issubclass(owner, Plugin) or self._is_own_function(value) or bool(self.names & _REFLECTION)

    def _is_own_function(self, value: Any) -> bool:
        """Whether a class's attribute is a method that someone wrote, unlike those that `dataclass` makes."""
        if isinstance(value, property | cached_property):
            return True
        function = inspect.unwrap(value) if callable(value) or isinstance(value, classmethod) else None
        if not isinstance(function, FunctionType) or function.__code__.co_filename == "<string>":
            return False
        return not modules.is_library(function.__globals__.get("__name__", ""), self.packages)

    def describe_module(self, module: ModuleType) -> object:
        if not modules.is_library(module.__name__, self.packages):
            self._enter(vars(module))
        return _public_name(module.__name__)

    def describe_class(self, cls: type) -> object:
        for base in cls.__mro__:
            if modules.is_library(base.__module__, self.packages):
                continue
            if issubclass(base, Plugin) and "<locals>" in base.__qualname__:
                raise Unknowable
            self._enter(getattr(sys.modules.get(base.__module__), "__dict__", {}), with_names=False)
            if not modules.is_built_in(base.__module__):
                self._namespaces.setdefault(id(base), (base.__qualname__, vars(base), base))
        return _public_name(cls.__module__), cls.__qualname__

    def describe_function(self, function: FunctionType) -> object:
        home, code = function.__globals__.get("__name__", ""), function.__code__
        if not modules.is_library(home, self.packages):
            source = self._enter(function.__globals__)
            if source and not modules.is_built_in(home):
                self._follow(code, source)
        elif "<locals>" not in function.__qualname__ and modules.is_library(function.__module__ or "", self.packages):
            if function.__name__ in OTHER_READERS:  # Under whatever name, as in `partial(os.getenv, "N")`.
                self.reads.append((code, OutsideRead(code.co_firstlineno, function.__name__, None)))
            return _public_name(function.__module__ or ""), function.__qualname__
        # What is left of a library's functions are wrappers, whose cells hold the function that they wrap.
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        attributes = {name: value for name, value in vars(function).items() if not name.startswith("__")}
        held = self.describe([cells, function.__defaults__, function.__kwdefaults__, attributes])
        return _public_name(home), code.co_qualname, _namesake_number(function, self.packages), held

    def _enter(self, namespace: Mapping[str, Any], with_names: bool = True) -> Source | None:
        """Count a module's text, and those of its globals that the code names."""
        name, source = namespace.get("__name__", "__main__"), Source.of(namespace)
        is_bare_folder = "__path__" in namespace and namespace.get("__file__") is None
        if name == "__main__":
            raise Unknowable
        if source is None and not is_bare_folder:
            raise Unknowable(f"the module {name} has no Python source")
        if source:
            self.sources.add(source)
        if with_names and not modules.is_built_in(name):
            self._namespaces.setdefault(id(namespace), (_public_name(name), namespace, None))
        return source

    def _follow(self, code: CodeType, source: Source) -> None:
        """Take in the names, imports and reads of one function."""
        text, lines = source.text(), lines_of(code)
        if code not in compiled(text):
            raise Unknowable(f"{code.co_qualname} is not as {source.file} has it. Load that module again")
        self.names.update(name for part in nested(code) for name in part.co_names)
        self.reads += [(code, read) for read in outside_reads(text) if read.line in lines]
        self.constants.update(constant for line, constant in texts_by_line(text) if line in lines)
        if any(map(is_figure, code.co_qualname.split("."))):
            self._with_figures.add(source)
        for statement in source.outline(with_figures=True).imports:
            name = source.absolute(statement)
            if statement.is_lazy and statement.line in lines and not modules.is_library(name, self.packages):
                self._import(name, statement.member, list(source.imports([statement], self.packages)))

    def _import(self, name: str, member: str | None, found: list[Source]) -> None:
        """Make a function's import now, so that the module that is described is the one that will run."""
        if modules.is_built_in(name):
            self.sources.update(found)
            return
        try:
            modules.refresh(found, spared=modules.closure(self.sources, self.packages, lazy=False))
            importlib.__import__(name, fromlist=[member] if member else [])
            modules.note_data(found)
        except Exception as error:
            raise Unknowable(f"{name} could not be imported beforehand: {error!r}") from None
        parts = [*name.split("."), member or ""]
        for length in range(1, len(parts) + 1):
            if module := sys.modules.get(".".join(parts[:length])):
                self.lazy_imports.add(module.__name__)
                self.describe_module(module)


def _public_name(module: str) -> str:
    """Without private parts, which move between versions of Python, and without a loose file's digest of its path."""
    if module.startswith("loose_"):
        return "loose"
    first, *rest = module.split(".")
    return ".".join([first, *(part for part in rest if not part.startswith("_"))])


def _namesake_number(function: FunctionType, packages: Collection[str]) -> int | None:
    """Which of its module's functions of that name this is: all lambdas have one name, and a `def` can be repeated."""
    code, source = function.__code__, Source.of(function.__globals__)
    if (
        source is None
        or modules.is_library(source.name, packages)
        or (modules.is_built_in(source.name) and "<" not in code.co_name)
    ):
        return None
    alike = [other for other in compiled(source.text()) if other.co_qualname == code.co_qualname]
    return sum(_position(other) < _position(code) for other in alike)


def _position(code: CodeType) -> tuple[int, int]:
    return max(((line or 0, column or 0) for _, line, _, column in code.co_positions() if column), default=(0, 0))
