"""Help and reference pages, generated from the declarations."""

import inspect
from typing import Any, Literal, get_args, get_origin

from patchlens.contracts import hooks
from patchlens.contracts.adapter import Family
from patchlens.contracts.method import Producer
from patchlens.contracts.metric import Metric
from patchlens.contracts.options import summary
from patchlens.host.discovery.registry import Registry
from patchlens_store.format import TABLES


def about(plugin: Any) -> str:
    if isinstance(plugin, Family):
        return f"Hugging Face models of the type {plugin.name}."
    return summary(plugin.compute if isinstance(plugin, Metric) else plugin)


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> list[str]:
    lines = [header, ("---",) * len(header), *rows]
    return [*("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines), ""]


def _columns(name: str, comment: str, columns: list[tuple[str, str, str]]) -> list[str]:
    return [
        f"Table `{name}`: {comment}",
        "",
        *_table(("Column", "Type", "Meaning"), [(f"`{c}`", *rest) for c, *rest in columns]),
    ]


def describe(kind: str, plugin: Any) -> str:
    """One plugin's page, in Markdown."""
    lines = [f"### {kind} `{plugin.name}`", ""]
    if isinstance(plugin, Metric | Family):
        return "\n".join([*lines, about(plugin), ""])
    lines += [inspect.cleandoc(plugin.__doc__ or ""), ""]
    options: list[tuple[str, ...]] = []
    for name, field in plugin.model_fields.items():
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        default = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
        shown = "required" if field.is_required() else "" if default in (None, "") else f"`{default}`"
        options.append((f"`{name}`", shown, (field.description or "") + listed))
    lines += _table(("Option", "Default", "Meaning"), options) if options else []
    if issubclass(plugin, Producer):
        for table in plugin.tables:
            lines += _columns(table.table, summary(table), table.declaration())
        for view in plugin.views:
            own = "".join(f" `{name}`: {comment}" for name, comment in view.own_comments.items())
            lines += [f"View `{view.name}`: {view.comment}{own}", ""]
    return "\n".join(lines)


def reference(registry: Registry) -> str:
    """The whole of docs/reference.md."""
    lines = ["# Reference", "", "Generated from the declarations by `make docs`.", "", "## Hooks", ""]
    specs = [(name, spec) for name, spec in vars(hooks).items() if name.startswith("patchlens_")]
    lines += _table(("Hook", "Meaning"), [(f"`{name}`", summary(spec)) for name, spec in specs])
    lines += ["## Tables of every store", "", "A method's tables also have `run_id`.", ""]
    for table in TABLES:
        lines += _columns(table.name, table.comment, [(c.name, c.type, c.comment) for c in table.columns])
    for kind, entries in registry.entries.items():
        plugins = [entry.plugin for entry in entries.values() if entry.origin.split()[0] == "patchlens"]
        lines += [f"## {kind.replace('y', 'ie').capitalize()}s", ""]
        if kind in ("metric", "family"):
            lines += _table(("Name", "Meaning"), [(f"`{plugin.name}`", about(plugin)) for plugin in plugins])
        else:
            lines += [describe(kind, plugin) for plugin in plugins]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(Registry()), end="")
