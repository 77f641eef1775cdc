"""Loads a plugin that is a loose file."""

import hashlib
import importlib
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from patchlens.contracts import sources
from patchlens.errors import PatchlensError
from patchlens.host.identity import modules

_folders: set[str] = set()  # Those that were put on `sys.path` for loose files.


def load_file(path: Path) -> ModuleType:
    """Run the file afresh, after any module of its own whose text or data has been edited since it was imported."""
    path = path.expanduser().resolve()
    spec = spec_from_file_location(f"loose_{hashlib.sha256(bytes(path)).hexdigest()[:12]}", path)
    if spec is None or not path.is_file():
        raise PatchlensError(f"The plugin {path} is not a Python file.")
    _prefer_neighbours(path.parent)
    module = sys.modules[spec.name] = module_from_spec(spec)
    try:
        text, source = sources.read(str(path)), modules.Source(spec.name, str(path))
        # Compiled afresh, since cached bytecode can miss an edit made within the same second.
        code = compile(text, path, "exec", dont_inherit=True)
        helpers = list(source.imports(source.outline(with_figures=True).imports, ()))
        modules.refresh(helpers)
        exec(code, vars(module))
        modules.note_data(helpers)
    except Exception as error:
        raise PatchlensError(f"The plugin {path} failed to import: {type(error).__name__}: {error}") from error
    return module


def _prefer_neighbours(folder: Path) -> None:
    """Let a file import its neighbours, even if the folder of an earlier loose file has modules of the same names."""
    if str(folder) in _folders and str(folder) in sys.path:
        sys.path.remove(str(folder))
    if str(folder) not in sys.path:
        places = [place for place, entry in enumerate(sys.path) if entry in _folders]
        sys.path.insert(min(places, default=len(sys.path)), str(folder))
        _folders.add(str(folder))
        importlib.invalidate_caches()
    for neighbour in folder.glob("*.py"):
        loaded = sources.file_of(sys.modules.get(neighbour.stem))
        if loaded and loaded != str(neighbour) and str(Path(loaded).parent) in _folders:
            del sys.modules[neighbour.stem]
