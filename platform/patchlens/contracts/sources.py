"""The source of plugins as it was when they were imported, since a file may be edited while its old code runs."""

import sys
from pathlib import Path
from types import ModuleType

_seen: dict[str, tuple[object, bytes]] = {}


def file_of(module: ModuleType | None) -> Path | None:
    name = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(name) if isinstance(name, str) and name.endswith(".py") else None


def source(name: str) -> bytes | None:
    """A loaded module's source at the time it was first asked for. A reload gives the module a new spec."""
    module = sys.modules.get(name)
    file = file_of(module)
    if module is None or file is None or name == "__main__" or not file.is_file():
        return None
    if name not in _seen or _seen[name][0] is not module.__spec__:
        _seen[name] = (module.__spec__, file.read_bytes())
    return _seen[name][1]


def remember(name: str) -> None:
    """Keep the source of a module and of the loaded modules that it may lean on."""
    package = name.partition(".")[0]
    if package == "patchlens" or source(name) is None:
        return
    file = file_of(sys.modules[name])
    if file and name == package and file.name != "__init__.py":
        others = [path.stem for path in file.parent.glob("*.py")]
    else:
        others = [other for other in list(sys.modules) if other.startswith(package)]
    for other in others:
        source(other)
