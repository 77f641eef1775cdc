"""Commands about plugins: list, describe, check and new-plugin."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import patchlens
from patchlens.cli import common as c
from patchlens.errors import unknown


@c.app.command("list")
def list_plugins(plugins: c.Plugins = None) -> None:
    """List the plugins, and where each came from."""
    from patchlens.host.reference import about

    c.print_table(
        [
            {"kind": kind, "name": name, "from": entry.origin, "about": about(entry.plugin)}
            for kind, entries in patchlens.Registry(plugins or ()).entries.items()
            for name, entry in entries.items()
        ]
    )


@c.app.command()
def describe(name: str, plugins: c.Plugins = None) -> None:
    """Show a plugin's options and tables."""
    from rich.console import Console
    from rich.markdown import Markdown

    from patchlens.host.reference import describe

    entries = patchlens.Registry(plugins or ()).entries
    found = [describe(kind, named[name].plugin) for kind, named in entries.items() if name in named]
    if not found:
        raise unknown("plugin", name, {name for named in entries.values() for name in named})
    console, text = Console(), "\n".join(found)
    if console.is_terminal:
        console.print(Markdown(text))
    else:
        print(text)


@c.app.command()
def check(model: str, model_options: c.ModelOptions = None, device: c.Device = None, plugins: c.Plugins = None) -> None:
    """Check that a model's sites mean what their names say."""
    from patchlens.engine.checks.checks import check_adapter

    loaded = patchlens.load(model, device=device, plugins=plugins or (), **c.pairs(model_options))
    checks = list(check_adapter(loaded.adapter))
    withdrawn = "".join(f"Not {site}, since {reason}.\n" for site, reason in loaded.adapter.withdrawn.items())
    print(f"{loaded}\nSites: {', '.join(loaded.sites)}\n{withdrawn}")
    c.print_table([{"check": one.name, "result": f"FAILED: {one.problem}" if one.problem else "ok"} for one in checks])
    if any(one.problem for one in checks):
        raise typer.Exit(1)


@c.app.command()
def new_plugin(
    name: Annotated[str, typer.Argument(help="The package's name, such as head-census.")],
    kind: Annotated[Literal["method", "task", "model"], typer.Option()] = "method",
) -> None:
    """Write an installable plugin package, with tests, to ./NAME."""
    from patchlens.host.scaffold import write_package

    write_package(Path.cwd(), name, kind)
    print(f"Wrote ./{name}. Next:\n    pip install -e './{name}[test]'\n    pytest {name}")
