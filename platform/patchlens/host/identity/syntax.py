"""What a module's text says, in a form that is the same on every version of Python. It needs no other package."""

import ast
import hashlib
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

IMPORTERS = ("import_module", "__import__")


@dataclass(frozen=True)
class Import:
    line: int
    module: str  # With its leading dots, if it is relative.
    member: str | None
    is_lazy: bool  # It stands in a function.


@dataclass
class Outline:
    digest: str = ""  # Comments and layout do not count.
    imports: list[Import] = field(default_factory=list)
    strings: set[str] = field(default_factory=set)


def is_figure(name: str) -> bool:
    return name.partition("_")[0] == "plot"


@lru_cache(maxsize=512)
def outline(text: bytes, with_figures: bool) -> Outline:
    """The outline of a module, with or without the functions `plot` and `plot_*`."""
    found = Outline()

    def spell(node: object, in_function: bool) -> str:
        if isinstance(node, list):
            kept = node if with_figures or in_function else [part for part in node if not _draws(part)]
            return f"[{','.join([spell(part, in_function) for part in kept])}]"
        if isinstance(node, ast.Constant):
            if isinstance(node.value, str):
                found.strings.add(node.value)
            return ascii(node.value)
        if not isinstance(node, ast.AST):
            return ascii(node)
        if isinstance(node, ast.JoinedStr):
            return f"f{spell(_pieces(node), in_function)}"
        if isinstance(node, ast.Import):
            found.imports += [Import(node.lineno, alias.name, None, in_function) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            found.imports += [Import(node.lineno, module, alias.name, in_function) for alias in node.names]
        elif isinstance(node, ast.Call) and (imported := _imported_by(node)):
            found.imports.append(Import(node.lineno, imported, None, in_function))
        in_function = in_function or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        # Each version of Python adds fields, which are empty in code that does not use them.
        fields = [
            f"{name}={spell(value, in_function)}"
            for name in node._fields
            if name != "ctx" and (value := getattr(node, name, None))
        ]
        return f"{type(node).__name__}({','.join(fields)})"

    found.digest = hashlib.sha256(spell(ast.parse(text), False).encode()).hexdigest()
    return found


def _imported_by(call: ast.Call) -> str | None:
    """The module that a call such as `import_module("name")` imports."""
    callee = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
    if callee in IMPORTERS and len(call.args) == 1 and isinstance(call.args[0], ast.Constant):
        return str(call.args[0].value)
    return None


def _draws(node: object) -> bool:
    return isinstance(node, ast.FunctionDef) and is_figure(node.name)


def _pieces(string: ast.JoinedStr) -> list[ast.expr]:
    """The parts of an f-string, with its text joined up. Versions of Python cut that text in different places."""
    pieces: list[ast.expr] = []
    text = ""
    for part in string.values:
        if isinstance(part, ast.Constant):
            text += str(part.value)
        else:
            pieces += [ast.Constant(text), part]
            text = ""
    return [*pieces, ast.Constant(text)]


@lru_cache(maxsize=512)
def compiled(text: bytes) -> frozenset[CodeType]:
    """The code of every function that a module's text defines."""
    return frozenset(nested(compile(text, "<text>", "exec", dont_inherit=True)))


def nested(code: CodeType) -> list[CodeType]:
    """Some code, and that of all functions within it."""
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [code, *(part for function in inner for part in nested(function))]


def lines_of(code: CodeType) -> range:
    lines = [line for part in nested(code) for _, _, line in part.co_lines() if line]
    return range(code.co_firstlineno, max(lines, default=code.co_firstlineno) + 1)
