"""Finds the places where a module's functions read files, the environment, the network or more code."""

import ast
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

_FORMATS = "text bytes csv table json ndjson parquet excel pickle feather ipc avro hdf database sql"
# These read the path that they are given, or on which they are called.
_PATH_READERS = {
    *(f"{verb}_{kind}" for verb in ("read", "scan") for kind in _FORMATS.split()),
    *("open", "safe_open", "load", "load_file", "load_model", "load_dataset", "load_from_disk", "loadtxt", "loadmat"),
    *("genfromtxt", "fromfile", "from_file", "memmap", "imread", "from_pretrained", "connect", "ZipFile", "File"),
    *("glob", "rglob", "iglob", "iterdir", "listdir", "scandir", "walk"),
}
OTHER_READERS = {
    *("environ", "getenv", "expandvars", "argv", "stdin", "subprocess", "popen", "check_output"),
    *("urlopen", "requests", "httpx", "socket", "hf_hub_download", "snapshot_download"),
    *("import_module", "__import__", "spec_from_file_location", "run_path", "run_module"),
    *("patchlens.sql", "patchlens.show", "patchlens.runs", "patchlens.run", "patchlens.Lab"),
}
_BUILT_IN_READERS = {"eval", "exec"}  # As attributes they are something else, as in `module.eval()`.
# These give the same path, or something within it.
_SAME_PLACE = {"Path", "str", "fspath", "expanduser", "resolve", "joinpath", "join", "sorted", "list", *_PATH_READERS}
_ELSEWHERE = {"parent", "parents", "name", "stem"}  # These attributes of a path lead out of it.


@dataclass(frozen=True)
class OutsideRead:
    line: int
    name: str
    option: str | None  # The attribute of `self` that gives the path, if one plainly does.


@lru_cache(maxsize=512)
def outside_reads(text: bytes) -> list[OutsideRead]:
    tree = ast.parse(text)
    imported = {
        alias.asname or alias.name: f"patchlens.{alias.name}" if _is_from_patchlens(node) else alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    inner = {node for function in functions for node in ast.walk(function) if node is not function}
    return [read for function in functions if function not in inner for read in _Function(function, imported).reads()]


def _is_from_patchlens(node: ast.AST) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == "patchlens"


class _Function:
    def __init__(self, function: ast.AST, imported: dict[str, str]) -> None:
        self.nodes, self.imported = list(ast.walk(function)), imported
        self.values: dict[str, list[ast.expr | None]] = defaultdict(list)  # All that each local name is set to.
        given: dict[ast.AST | None, ast.expr] = {}
        for node in self.nodes:
            match node:
                case ast.Assign(targets=[target], value=value) | ast.withitem(optional_vars=target, context_expr=value):
                    given[target] = value
                case ast.For(target=target, iter=value) | ast.comprehension(target=target, iter=value):
                    given[target] = value
                case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                    self.values[name].append(given.get(node))

    def reads(self) -> list[OutsideRead]:
        calls = {node.func: node for node in self.nodes if isinstance(node, ast.Call)}
        found = []
        for node in self.nodes:
            if not isinstance(node, ast.Name | ast.Attribute):
                continue
            name, call = self._name(node), calls.get(node)
            if name in OTHER_READERS or (name in _BUILT_IN_READERS and isinstance(node, ast.Name)):
                found.append(OutsideRead(node.lineno, name, None))
            elif name.removeprefix("patchlens.") in _PATH_READERS and not (name == "open" and only_writes(call)):
                found.append(OutsideRead(node.lineno, name, self._option(call, frozenset())))
        return found

    def _name(self, node: ast.expr) -> str:
        """What a name or attribute stands for, whatever it was imported as. Nothing, for a local variable."""
        if isinstance(node, ast.Attribute):
            return f"patchlens.{node.attr}" if self._name(node.value) == "patchlens" else node.attr
        if isinstance(node, ast.Name) and node.id not in self.values:
            return self.imported.get(node.id, node.id)
        return ""

    def _option(self, path: ast.expr | None, followed: frozenset[str]) -> str | None:
        """The attribute of `self` that an expression leads to, or into."""
        match path:
            case ast.Attribute(value=ast.Name(id="self"), attr=option):
                return option
            case ast.Attribute(value=whole, attr=part) if part not in _ELSEWHERE:
                return self._option(whole, followed)
            case ast.BinOp(left=whole, op=ast.Div()) | ast.Subscript(value=whole):
                return self._option(whole, followed)
            case ast.Name(id=name) if name not in followed and len(self.values.get(name, ())) == 1:
                return self._option(self.values[name][0], followed | {name})
            case ast.Call(func=function, args=arguments) if self._name(function) in _SAME_PLACE:
                owner = function.value if isinstance(function, ast.Attribute) else None
                return self._option(owner, followed) or self._option(next(iter(arguments), None), followed)
        return None


def only_writes(call: ast.Call | None) -> bool:
    if call is None:
        return False
    is_method = isinstance(call.func, ast.Attribute) and len(call.args) == 1  # As in `path.open("w")`.
    modes = call.args if is_method else call.args[1:2]
    modes = modes + [keyword.value for keyword in call.keywords if keyword.arg == "mode"]
    return any(isinstance(mode, ast.Constant) and mode.value in ("w", "a", "x", "wb", "ab", "xb") for mode in modes)
