"""The texts in a module's code that could be the paths of files that it reads."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from patchlens.host.identity.reads import only_writes

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_PATH_MAKERS = {"Path", "str", "join", "joinpath", "dirname", "abspath", "resolve", "expanduser", "with_name"}


@lru_cache(maxsize=512)
def texts_by_line(text: bytes) -> list[tuple[int, str]]:
    return [found for node in _unwritten(ast.parse(text)) if (found := _text(node))]


@lru_cache(maxsize=512)
def used_at_import(text: bytes) -> tuple[set[str], set[int]]:
    """The texts that can reach a call while the module is imported, and the lines of the imports that can."""
    nodes = list(_run_at_import(ast.parse(text)))
    origins: dict[str, list[ast.AST]] = defaultdict(list)  # What gives each global its value.
    for node in nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                origins[name].append(node)
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                for alias in aliases:
                    origins[alias.asname or alias.name.partition(".")[0]].append(node)
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                _bind(origins, node, value)
            case ast.For(target=target, iter=value) | ast.comprehension(target=target, iter=value):
                _bind(origins, target, value)
    waiting: list[ast.AST] = [
        node for node in nodes if isinstance(node, ast.Call) and _callee(node) not in _PATH_MAKERS
    ]
    reached = []
    while waiting:
        for node in _unwritten(waiting.pop()):
            reached.append(node)
            if isinstance(node, ast.Name):
                waiting += origins.pop(node.id, [])
    texts = {found[1] for node in reached if (found := _text(node))}
    return texts, {node.lineno for node in reached if isinstance(node, ast.Import | ast.ImportFrom)}


def _bind(origins: dict[str, list[ast.AST]], target: ast.AST, value: ast.AST) -> None:
    for node in ast.walk(target):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            origins[node.id].append(value)


def _text(node: ast.AST) -> tuple[int, str] | None:
    """A constant, or an f-string with {} for each of its fields."""
    if isinstance(node, ast.JoinedStr):
        return node.lineno, "".join(str(part.value) if isinstance(part, ast.Constant) else "{}" for part in node.values)
    return (node.lineno, node.value) if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _run_at_import(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in [node.args] if isinstance(node, _FUNCTIONS) else ast.iter_child_nodes(node):
        yield from _run_at_import(child)


def _unwritten(node: ast.AST) -> Iterator[ast.AST]:
    """A node and all within it, except the path of a file that is plainly being written."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call) and _callee(node) == "open" and only_writes(node):
        children = []
    elif isinstance(node, ast.Call) and _callee(node) in ("write_text", "write_bytes"):
        children.remove(node.func)
    for child in children:
        yield from _unwritten(child)
