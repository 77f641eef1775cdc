"""Whatever changes a plugin's numbers changes its identity, or leaves it with none."""

import importlib
import os
import py_compile
import subprocess
import sys
from functools import partial
from pathlib import Path
from textwrap import dedent, indent

import pytest

import patchlens
from patchlens import Metric, Registry
from patchlens.host.identity.fingerprint import fingerprint
from patchlens.testing import ROWS

PLUGIN = """
import json, os
from pathlib import Path
from patchlens import Example, Method, OtherTask, Row, Task
{top}

class Number(Row):
    value: float

class Give(Method):
    needs_model = needs_task = False
    tables = (Number,)
{fields}
    def run(self, model, prompts):
        {first}
        yield Number(value={value})
"""


@pytest.fixture(autouse=True)
def _own_modules(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__")):
            del sys.modules[name]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(dedent(str(text)))
    importlib.invalidate_caches()


def plugin(value, top="", first="pass", fields="", name="plugin.py"):
    write(name, PLUGIN.format(value=value, top=dedent(top), first=first, fields=indent(dedent(fields), "    ")))


def run(file="plugin.py", **params):
    done = patchlens.run("give", plugins=[file], params=params)
    return done.reused, done.frame()["value"].item()


def follows(change, **params):
    """The plugin gives 1, and after the change 2. Each is computed once."""
    before = [run(**params), run(**params)]
    change()
    return [*before, run(**params), run(**params)] == [(False, 1), (True, 1), (False, 2), (True, 2)]


@pytest.mark.parametrize("text", ["def get(): return {}", "N = {}\ndef get(): return N", "def get(n={}): return n"])
@pytest.mark.parametrize("place", ["top", "first"])
def test_a_helper_that_is_edited_during_a_process(place, text):
    write("aid.py", "from deep import get")
    write("deep.py", text.format(1))
    plugin("get()", **{place: "from aid import get"})
    assert follows(lambda: write("deep.py", text.format(2)))


def test_a_lab_runs_what_it_loaded_and_the_latest_of_what_run_imports():
    write("early.py", "N = 1")
    write("late.py", "N = 10")
    plugin("early.N + late.N", top="import early", first="import late")
    with patchlens.Lab(plugins=["plugin.py"]) as lab:
        assert lab.run("give").frame()["value"].item() == 11
        write("early.py", "N = 2")
        write("late.py", "N = 20")
        assert lab.run("give").frame()["value"].item() == 21
    assert run() == (False, 22)


def test_a_helper_that_was_imported_and_edited_before_the_plugin_was_loaded():
    write("aid.py", "N = 1")
    importlib.import_module("aid")
    write("aid.py", "N = 2")
    plugin("aid.N", top="import aid")
    assert run() == (False, 2)


def test_helpers_that_were_imported_and_edited_before_patchlens_was():
    write("constant.py", "N = 1")
    write("function.py", "def get(): return 10")
    plugin("constant.N + function.get()", top="import constant, function")
    script = """
        import function, pathlib
        pathlib.Path("function.py").write_text("def get(): return 20")
        import constant
        from patchlens import Method, run
        pathlib.Path("constant.py").write_text("N = 2")
        run("give", plugins=["plugin.py"])
    """
    subprocess.run([sys.executable, "-B", "-c", dedent(script)], check=True)
    assert run() == (True, 22)


def test_bytecode_that_python_takes_for_fresh_is_not_run():
    write("aid.py", "N = 1")
    os.utime("aid.py", (1000.1, 1000.1))
    os.utime(py_compile.compile("aid.py"), (1000.2, 1000.2))
    write("aid.py", "N = 2")
    os.utime("aid.py", (1000.3, 1000.3))
    plugin("aid.N", top="import aid")
    assert run() == (False, 2)


@pytest.mark.parametrize(
    "top, fields, value",
    [
        ("N = json.loads(Path('n.txt').read_text())", "", "N"),
        ("with open('n.txt') as file:\n    TABLE = {(0, 1): [int(file.read())]}", "", "TABLE[0, 1][0]"),
        ("import torch\nT = torch.tensor(int(Path('n.txt').read_text()), dtype=torch.bfloat16)", "", "float(T)"),
        ("from typing import ClassVar", "N: ClassVar = int(Path('n.txt').read_text())", "self.N"),
        ("", "_n: int = int(Path('n.txt').read_text())", "self._n"),
        ("def make(n): return lambda: n\nget = make(int(Path('n.txt').read_text()))", "", "get()"),
        ("get = [lambda: 1, lambda: 2][int(Path('n.txt').read_text()) - 1]", "", "get()"),
        ("N = int(Path('n.txt').read_text())", "", "globals()['N']"),
        ("import torch\nN = int(Path('n.txt').read_text())\n@torch.no_grad()\ndef get(): return N", "", "get()"),
    ],
)
def test_a_file_that_is_read_at_import(top, fields, value):
    write("n.txt", 1)
    plugin(value, top=top, fields=fields)
    assert follows(lambda: write("n.txt", 2))


@pytest.mark.parametrize(
    "change", ["aid.N = 2", "aid.Box.n = 2", "aid.BOX.n = 2", "aid.LIST[0] = 2", "aid.get = aid.two"]
)
def test_what_the_program_sets_in_a_module(change):
    text = """
        from functools import cache
        class Box: n = 1
        N, BOX, LIST = 1, Box(), [1]
        @cache
        def get(): return N * BOX.n * LIST[0]
        def two(): return 2
    """
    write("aid.py", text)
    plugin("aid.get()", top="import aid")
    assert follows(lambda: exec(change, {"aid": sys.modules["aid"]}))


def test_a_package_elsewhere_on_the_path(tmp_path):
    write("far/kit/__init__.py", "from .inner import get")
    write("far/kit/inner.py", "def get(): return 1")
    sys.path.append(str(tmp_path / "far"))
    plugin("kit.get()", top="import kit")
    assert follows(lambda: write("far/kit/inner.py", "def get(): return 2"))


def test_a_library_that_was_installed_into_any_folder_counts_by_name(tmp_path):
    write("far/kit/__init__.py", "import os\ndef get(): return len(os.environ) * 0 + 1")
    write("far/kit-1.0.dist-info/RECORD", "kit/__init__.py,,\n")
    sys.path.append(str(tmp_path / "far"))
    plugin("kit.get()", top="import kit")
    assert [run(), run()] == [(False, 1), (True, 1)]


def test_neighbours_of_one_name_in_two_folders():
    for n in (1, 2):
        write(f"{n}/aid.py", f"N = {n}")
        plugin("aid.N", top="import aid", name=f"{n}/plugin.py")
    assert [run("1/plugin.py"), run("2/plugin.py"), run("1/plugin.py")] == [(False, 1), (False, 2), (True, 1)]


def test_a_figure_counts_only_if_the_run_calls_it():
    top = "def plot_scale(): return {}\ndef plot_title(): return open('{}')  # {}"
    plugin("plot_scale()", top=top.format(1, "a", "a"))
    assert follows(lambda: plugin("plot_scale()", top=top.format(2, "a", "a")))
    plugin("1", top=top.format(1, "a", "a"))
    assert run() == (False, 1)
    plugin("(1)", top=top.format(2, "b", "b"))
    assert run() == (True, 1)


@pytest.mark.parametrize(
    "kind, given, value",
    [
        ("str", "data", "int((Path(self.at) / 'sub' / 'n.txt').read_text())"),
        ("Path", "data", "sum(int(file.read_text()) for file in sorted(self.at.rglob('*.txt')))"),
        ("dict[str, Path]", {"a": "data/sub/n.txt"}, "json.load(open(self.at['a']))"),
        ("dict", {"a": ["data/sub/n.txt"]}, "json.load(open(self.at['a'][0]))"),
        ("Hidden", {"path": "data/sub/n.txt"}, "int(self.at.path.read_text())"),
    ],
)
def test_files_and_folders_anywhere_in_an_option(kind, given, value):
    write("data/sub/n.txt", 1)
    top = "import pydantic\nclass Hidden(pydantic.BaseModel):\n    path: Path = pydantic.Field(exclude=True)"
    plugin(value, top=top, fields=f"at: {kind}\nseparator: str = '/'")
    assert follows(lambda: write("data/sub/n.txt", 2), at=given)


@pytest.mark.parametrize(
    "top, value",
    [
        ("", "int(os.environ['N'])"),
        ("from os import getenv as get", "int(get('N'))"),
        ("", "int(Path(__file__).with_name('n.txt').read_text())"),
        ("", "int((self.beside.parent / 'n.txt').read_text())"),
        ("", "int(open(self.stem + '.txt').read())"),
        ("import polars", "polars.read_csv('n.txt', has_header=False).item()"),
        ("import numpy\ndef get(): return list(map(numpy.loadtxt, ['n.txt']))[0]", "float(get())"),
        ("import functools\n@functools.cache\ndef get(): return int(open('n.txt').read())", "get()"),
    ],
)
def test_a_run_that_reads_what_no_option_names_is_always_computed(top, value, monkeypatch, capsys):
    plugin(value, top=top, fields="beside: Path = Path('plugin.py')\nstem: str = 'n'")
    for n in (1, 1, 2):
        write("n.txt", n)
        monkeypatch.setenv("N", str(n))
        assert run() == (False, n)
    assert "plugin.py reads something that no option names" in capsys.readouterr().err


def test_a_run_may_write_files():
    plugin("1", first="print('ran', file=open('log.txt', 'a'), flush=True)")
    assert [run(), run()] == [(False, 1), (True, 1)]


TASKS = """
class Read(Task):
    def examples(self):
        return [Example("a", [int(Path("n.txt").read_text())])]

class Fixed(Task):
    def examples(self):
        return [Example("a", [0])]
    def reference(self):
        return Read()
"""


def test_the_examples_of_a_task_in_an_option():
    write("n.txt", 1)
    plugin("self.other.examples()[0].prompt[0]", top=TASKS, fields="other: OtherTask = None")
    assert follows(lambda: write("n.txt", 2), other="read")


def test_the_examples_of_a_tasks_own_reference():
    plugin("1", top=TASKS)
    task, found = Registry(["plugin.py"]).task("fixed"), []
    for n in (1, 1, 2):
        write("n.txt", n)
        found.append(fingerprint(task, ()))
    assert None not in found and found[0] == found[1] != found[2]


def test_a_metric_counts_with_its_closure_and_arguments():
    text = """
        def scaled(by): return lambda output: output.residual[..., 0] * by
        def shifted(output, by): return output.residual[..., 0] + by
    """
    write("aid.py", text)
    aid = importlib.import_module("aid")
    computes = [aid.scaled(1), aid.scaled(1), aid.scaled(2), partial(aid.shifted, by=1), partial(aid.shifted, by=2)]
    found = [fingerprint({"metric": "mine"}, [Metric("mine", compute)]) for compute in computes]
    assert None not in found and found[0] == found[1] and len(set(found)) == 4


def test_an_installed_package_that_is_edited():
    write("kit-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: kit\nVersion: 1.0\n")
    write("kit-1.0.dist-info/entry_points.txt", "[patchlens]\nkit = kit\n")
    hook = "from patchlens import hookimpl\n@hookimpl\ndef patchlens_methods(): return [Give]"
    write("kit/__init__.py", f"from kit.method import Give\n{hook}")
    write("kit/late.py", "N = 10")

    def installed(value):
        plugin(f"{value} + late.N", first="from . import late", name="kit/method.py")
        done = patchlens.run("give")
        return done.reused, done.frame()["value"].item()

    assert [installed(1), installed(2)] == [(False, 11), (True, 11)]  # Python goes on with the code that it imported.
    write("kit/late.py", "N = 20")
    assert installed(2) == (False, 21)
    for name in ("kit", "kit.method", "kit.late"):
        del sys.modules[name]
    assert installed(2) == (False, 22)


def test_a_model_is_loaded_again_when_its_source_changes(tiny):
    write("aid.py", "SCALE = 1.0")
    text = f"""
        import aid, patchlens
        class Scaled(patchlens.ModelSource):
            def resolve(self, target, device, registry):
                return {{"revision": "1"}}
            def load(self, target, device, registry):
                adapter = patchlens.load({tiny!r}).adapter
                adapter.head.weight.data *= aid.SCALE
                return adapter
    """
    write("source.py", text)
    with patchlens.Lab(model="scaled", plugins=["source.py"]) as lab:
        first = lab.run("patching", task=ROWS[:1], params={"layers": "0"}).frame()["value"]
        sys.modules["aid"].SCALE = 2.0
        second = lab.run("patching", task=ROWS[:1], params={"layers": "0"}).frame()["value"]
    assert second.to_list() == pytest.approx((2 * first).to_list(), abs=1e-4)


def test_every_plugin_that_comes_with_patchlens_has_an_identity():
    from patchlens_steering import patchlens_methods

    registry = Registry()
    classes = [cls for kind in ("method", "task", "model", "trainer") for cls in registry.all(kind).values()]
    plugins = [cls.model_construct(**dict.fromkeys(cls.model_fields)) for cls in [*classes, *patchlens_methods()]]
    assert all(fingerprint(plugin, registry.all("metric").values()) for plugin in plugins)
