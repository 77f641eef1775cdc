"""Commands that read and manage stored results."""

import json
import sys
from itertools import groupby
from pathlib import Path
from typing import Annotated, Literal

import typer

from patchlens.cli import common as c
from patchlens.errors import unknown
from patchlens.host import api
from patchlens_store import spreadsheet_safe

Format = Annotated[Literal["table", "csv", "json"], typer.Option(help="json is a list of objects.")]
_TABLE_ROWS = 1000


@c.app.command()
def sql(query: str, format: Format = "table", store: c.StorePath = None) -> None:
    """Query the store, read-only."""
    frame = api.open_store(store).sql(query, printable=True)
    if format == "json":
        print(frame.write_json())
    elif format == "csv":
        sys.stdout.write(spreadsheet_safe(frame).write_csv())
    else:
        c.print_table(frame.head(_TABLE_ROWS).to_dicts())
        if frame.height > _TABLE_ROWS:
            print(f"(the first {_TABLE_ROWS} of {frame.height} rows: --format csv gives all)")


@c.app.command()
def runs(format: Format = "table", store: c.StorePath = None) -> None:
    """List the stored runs."""
    sql(api.RUNS, format, store)


@c.app.command()
def schema(table: Annotated[str | None, typer.Argument()] = None, store: c.StorePath = None) -> None:
    """List tables and views, with the comment of each column."""
    tables = {
        name: list(columns) for name, columns in groupby(api.open_store(store).schema(), lambda column: column["name"])
    }
    if table and table not in tables:
        raise unknown("table", table, tables)
    for name in [table] if table else tables:
        print(f"{name} ({tables[name][0]['kind']}): {tables[name][0]['about']}")
        for column in tables[name]:
            print(f"    {column['column']:<22}{column['type']:<11}{column['comment']}")
        print()


@c.app.command()
def show(run: c.RunName, store: c.StorePath = None, plugins: c.Plugins = None) -> None:
    """Show a run's options, provenance and strongest results."""
    found = api.show(run, store=store, plugins=plugins or ())
    shown = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in found.info.items()}
    c.print_table([{"field": key, "value": value} for key, value in shown.items() if value is not None])
    print()
    c.print_headline(found)


@c.app.command()
def plot(
    run: c.RunName,
    out: Annotated[Path | None, typer.Option(help="A .png, .svg or .pdf file. Default: RUN_ID.png.")] = None,
    store: c.StorePath = None,
    plugins: c.Plugins = None,
) -> None:
    """Draw a run's figure from the store."""
    found = api.show(run, store=store, plugins=plugins or ())
    out = out or Path(f"{found.run_id}.png")
    if out.suffix not in (".png", ".svg", ".pdf"):
        raise unknown("kind of figure file", out.suffix, (".png", ".svg", ".pdf"))
    out.parent.mkdir(parents=True, exist_ok=True)
    found.plot().savefig(out, dpi=150)
    print(out)


@c.app.command()
def report(
    runs: c.RunNames,
    out: Annotated[Path, typer.Option(help="The report's folder.")] = Path("out/report"),
    store: c.StorePath = None,
    plugins: c.Plugins = None,
) -> None:
    """Write an HTML report of some runs."""
    from patchlens.host.report import report_of_runs, write_report

    found = [api.show(run, store=store, plugins=plugins or ()) for run in runs]
    print(write_report(report_of_runs("patchlens runs", found), found[0].store, out))


@c.app.command()
def label(run: c.RunName, text: str, store: c.StorePath = None) -> None:
    """Give a run a name, which then serves in place of its id."""
    api.label(run, text, store=store)


@c.app.command()
def delete(runs: c.RunNames, store: c.StorePath = None) -> None:
    """Delete runs with all their rows."""
    api.delete(*runs, store=store)


@c.app.command()
def export(
    runs: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="Default: all finished runs.")] = None,
    out: Annotated[Path, typer.Option(help="A new or empty folder.")] = Path("export"),
    format: Annotated[Literal["parquet", "csv"], typer.Option()] = "parquet",
    store: c.StorePath = None,
) -> None:
    """Write runs to Parquet or CSV, one file per table and view."""
    print(*api.export(*runs or (), out=out, format=format, store=store), sep="\n")


@c.app.command()
def merge(other: Path, store: c.StorePath = None) -> None:
    """Copy in the finished runs of another store."""
    print(f"Merged {len(api.merge(other, store=store))} new runs.")
