import csv
import json
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from typer.testing import CliRunner

import patchlens
from patchlens.cli import app
from patchlens_store import Store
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
    assert done.stdout.startswith(f"run {run_id}\n") and "gap" in done.stdout and "done in" in done.stderr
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
    assert call("check", tiny).stdout.count(" ok") == 41


@pytest.mark.parametrize(
    "arguments, message",
    [(["sql", "FROM runs"], "There is no store"), (["run", "x", "-P", "y"], "Write 'y' as key=value")],
)
def test_errors_are_one_line_on_standard_error(arguments, message):
    done = cli(*arguments, ok=False)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1) and message in done.stderr


@pytest.mark.parametrize(
    "value, text",
    [
        ("TIMESTAMP '2020-01-02 00:01:30' - TIMESTAMP '2020-01-01'", "1 day 00:01:30"),
        ("[INTERVAL 2 DAY]", "[2 days]"),
        ("'a\\xFF'::BLOB", "a\\xFF"),
        ("{'b': 'a'::BLOB}", "{'b': a}"),
        ("'101'::BIT", "101"),
        ("12::BIGNUM", "12"),
        (f"{2**127 - 1}::HUGEINT", 2**127 - 1),
        (f"{2**128 - 1}::UHUGEINT", str(2**128 - 1)),
        (f"{10**22}::DECIMAL(38, 0)", 10**22),
        ("'12:00:00+02'::TIMETZ", "12:00:00+02"),
        ("union_value(a := 7)", "7"),
        ("7::VARIANT", "7"),
        ("MAP {1: 2}", "{1=2}"),
        ("'infinity'::DATE", "infinity"),
        ("'infinity'::TIMESTAMP", "infinity"),
        ("DATE '20000-01-01'", "20000-01-01"),
    ],
)
def test_sql_prints_every_type_in_every_format(value, text):
    Store(create_missing=True)
    query = f"SELECT {value} AS v, i, -i AS i FROM range(2) AS t(i) ORDER BY 2 DESC"
    assert [list(row.values()) for row in json.loads(call("sql", query, "--format", "json").stdout)] == [
        [text, 1, -1],
        [text, 0, 0],
    ]
    assert list(csv.reader(call("sql", query, "--format", "csv").stdout.splitlines()))[1] == [str(text), "1", "-1"]
    assert str(text) in call("sql", query).stdout


def test_python_gets_durations_and_bytes():
    Store(create_missing=True)
    assert patchlens.sql("SELECT INTERVAL 90 SECOND, ?::BLOB", [b"a"]).row(0) == (timedelta(seconds=90), b"a")


@pytest.mark.skipif(sys.platform == "win32", reason="It sends a POSIX signal.")
def test_ctrl_c_in_a_query():
    Store(create_missing=True)
    script = """import os, signal, threading, polars
from patchlens.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
main()"""
    command = [sys.executable, "-c", script, "sql", "SELECT sum(hash(i)) FROM range(1000000000000) AS t(i)"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.strip()) == (130, "")


def test_a_reader_that_stops_early_is_no_error():
    Store(create_missing=True)
    command = [sys.executable, "-m", "patchlens", "sql", "FROM range(1000000)", "--format", "csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"range"
        process.stdout.close()
        assert process.stderr.read() == b""
