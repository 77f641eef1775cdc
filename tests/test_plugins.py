import os
import subprocess
import sys
from pathlib import Path

import pytest

import patchlens
from patchlens import PatchlensError, Registry
from patchlens.testing import ROWS
from support import cli

HOOK = """
from patchlens import Method, Row, hookimpl
class Mine(Row):
    table = {table!r}
    value: float
class Tool(Method):
    name = {name!r}
    tables = (Mine,)
    def run(self, model, prompts):
        yield Mine(value=1)
@hookimpl
def patchlens_methods():
    return [Tool]
"""


def install(name, source):
    Path(f"{name}.py").write_text(source)
    Path(f"{name}-1.0.dist-info").mkdir()
    Path(f"{name}-1.0.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    Path(f"{name}-1.0.dist-info/entry_points.txt").write_text(f"[patchlens]\n{name} = {name}\n")


def test_a_bad_package_is_reported_and_the_rest_works(tmp_path, tiny, monkeypatch):
    install("a_broken", "import no_such_module")
    install("a_name", HOOK.format(name="patching", table="one"))
    install("a_table", HOOK.format(name="two", table="patching"))
    install("a_future", "PATCHLENS_API = 2\n" + HOOK.format(name="three", table="three"))
    install("a_typo", HOOK.format(name="four", table="four").replace("patchlens_methods", "patchlens_method"))
    install(
        "good",
        HOOK.format(name="fine", table="fine")
        + "@hookimpl\ndef patchlens_run_finished(run):\n    open(run.run_id, 'w').close()",
    )
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry()
    causes = {
        "a_broken": "no_such_module",
        "a_future": "API version 2",
        "a_name": "has that name",
        "a_table": "table 'patching'",
        "a_typo": "patchlens_method",
    }
    assert len(registry.problems) == len(causes)
    for problem, (package, cause) in zip(registry.problems, causes.items(), strict=True):
        assert problem.startswith(f"Plugin {package} 1.0") and cause in problem
    assert registry.entries["method"]["fine"].origin == "good 1.0"
    assert registry.entries["method"]["patching"].origin.startswith("patchlens")
    assert Path(patchlens.run("fine", tiny, ROWS).run_id).exists()


@pytest.mark.parametrize(
    "rows, message",
    [
        ("Mine.columns(valu=1)", "Did you mean 'value'"),
        ("Mine.columns(value=['x'])", "mine.value must hold DOUBLE"),
        ("{'value': 1}", "yielded a dict"),
    ],
)
def test_bad_rows_are_named(tiny, rows, message):
    Path("plugin.py").write_text(HOOK.format(name="tool", table="mine").replace("Mine(value=1)", rows))
    with pytest.raises(PatchlensError, match=message):
        patchlens.run("tool", tiny, ROWS, plugins=["plugin.py"])


def test_the_tests_of_each_scaffold_pass_as_generated():
    from patchlens.host.scaffold import write_package

    cli("new-plugin", "my-method")
    for kind in ("task", "model"):
        write_package(Path.cwd(), f"my-{kind}", kind)
    paths = os.pathsep.join(f"my-{kind}/src" for kind in ("method", "task", "model"))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "."],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert "4 passed" in done.stdout, done.stdout
    for name, message in (("my-task", "already exists"), ("../up", "cannot name a package"), ("json", "is taken")):
        with pytest.raises(PatchlensError, match=message):
            write_package(Path.cwd(), name, "task")


@pytest.mark.parametrize(
    "code, absent",
    [
        ("import patchlens.cli", {"torch", "pydantic", "pluggy", "polars", "patchlens_plugins"}),
        ("import patchlens; patchlens.Registry(); patchlens.Model", {"duckdb", "polars", "transformers", "matplotlib"}),
    ],
)
def test_what_is_not_needed_is_not_imported(code, absent):
    done = subprocess.run(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], capture_output=True, text=True, check=True
    )
    assert not absent & set(done.stdout.split())


def test_the_public_names_exist():
    assert sorted(" ".join(patchlens._MODULES.values()).split()) == sorted(patchlens.__all__)
    assert all(callable(getattr(patchlens, name)) for name in patchlens.__all__)
