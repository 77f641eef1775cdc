import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import patchlens
from patchlens.cli import app
from support import ROOT, cli


def call(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_a_run_and_what_follows_it(tiny):
    done = call(
        "run",
        "patching",
        "--model",
        tiny,
        "--task",
        "file",
        "-T",
        f"path={ROOT}/examples/capitals.csv",
        "-P",
        "positions=last",
    )
    run_id = patchlens.runs()["run_id"].item()
    assert done.stdout.startswith(f"run {run_id}\n") and "effect" in done.stdout and "done in" in done.stderr
    assert json.loads(cli("sql", "SELECT count(*) AS n, sum(layer) AS s FROM patching", "--format", "json").stdout) == [
        {"n": 48, "s": 48}
    ]
    assert call("sql", "SELECT '=A1' AS a, [1, 2] AS b", "--format", "csv").stdout == 'a,b\n\'=A1,"[1, 2]"\n'
    assert "[red]x\\x1b" in call("sql", "SELECT '[red]x' || chr(27)").stdout
    call("label", "last", "mine")
    assert "mine" in call("runs").stdout and "audit_error" in call("show", "mine").stdout
    assert "ratio of means" in call("schema", "patching_summary").stdout
    assert Path(call("plot", "mine").stdout.strip()).read_bytes().startswith(b"\x89PNG")
    assert "data:image/png" in Path(call("report", "mine").stdout.strip()).read_text()
    assert "export/patching.parquet" in call("export").stdout
    call("delete", "mine")
    assert call("runs").stdout == "(no rows)\n"


def test_plugin_commands(tiny):
    assert "head_swap.py" in call("list", "--plugin", ROOT / "examples/head_swap.py").stdout
    assert "`denoise`" in call("describe", "patching").stdout
    assert call("check", tiny).stdout.count(" ok") == 20


@pytest.mark.parametrize(
    "arguments, message",
    [(["sql", "FROM runs"], "There is no store"), (["run", "x", "-P", "y"], "Write 'y' as key=value")],
)
def test_errors_are_one_line_on_standard_error(arguments, message):
    done = cli(*arguments, ok=False)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1) and message in done.stderr
