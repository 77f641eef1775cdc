"""Writes a new plugin package from templates."""

import keyword
import re
from importlib.util import find_spec
from pathlib import Path

from jinja2 import Environment, PackageLoader

from patchlens.errors import PatchlensError
from patchlens.host.discovery.registry import Registry


def write_package(parent: Path, name: str, kind: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise PatchlensError(f"{name!r} cannot name a package. Use lower-case words and hyphens, such as head-census.")
    package, plugin = name.replace("-", "_"), re.sub(r"^patchlens[-_](?=[a-z])", "", name)
    if (parent / name).exists():
        raise PatchlensError(f"{parent / name} already exists, and was left as it is.")
    if keyword.iskeyword(package) or find_spec(package) or plugin in Registry().entries[kind]:
        raise PatchlensError(f"The name {name!r} is taken by a module or a {kind}. Choose another.")
    values = {"name": name, "package": package, "plugin": plugin, "kind": kind, "table": plugin.replace("-", "_")}
    values["cls"] = "".join(word.capitalize() for word in re.split("[-_]", plugin)) + kind.capitalize()
    templates = Environment(
        loader=PackageLoader("patchlens.host", "templates/package"), keep_trailing_newline=True, trim_blocks=True
    )
    files = {
        "pyproject.toml": "pyproject",
        "README.md": "readme",
        f"src/{package}/__init__.py": kind,
        f"tests/test_{package}.py": "test",
    }
    for path, template in files.items():
        (parent / name / path).parent.mkdir(parents=True, exist_ok=True)
        (parent / name / path).write_text(templates.get_template(f"{template}.jinja").render(values), encoding="utf-8")
