"""A run follows the files that its plugin names, whichever call reads them."""

import pytest

from test_identity import _own_modules, follows, plugin, run, write  # noqa: F401

READERS = """
import configparser, functools, polars
HERE = Path(__file__).parent
READ = {".csv": polars.read_csv}
def setting(path):
    parser = configparser.ConfigParser()
    parser.read(path)
    return int(parser["a"]["n"])
"""


@pytest.mark.parametrize(
    "file, top, value",
    [
        ("n.csv", "get = functools.partial(polars.read_csv, 'n.csv')", "get().item()"),
        ("n.csv", "", "READ['.csv']('n.csv').item()"),
        ("n.ini", "", "setting('n.ini')"),
        ("n.ini", "AT = {'a': [Path('n.ini').resolve()]}", "setting(AT['a'][0])"),
        ("n.ini", "", "setting(f'{self.stem}.ini')"),
        ("n.ini", "", "setting(self.stem + '.ini')"),
        ("an.ini", "", "setting('a%s.ini' % self.stem)"),
        ("code/n.ini", "", "setting(HERE / 'n.ini')"),
        ("code/n.ini", "", "setting(f'{HERE}/n.ini')"),
        ("data/n.ini", "", "setting(os.path.join('data', 'n.ini'))"),
        ("data/n", "", "setting(f'data/{self.stem}')"),
        ("data/deep/n.csv", "", "READ['.csv']('data/*/*').item()"),
    ],
)
def test_a_file_that_an_unknown_call_reads(file, top, value):
    text = "n\n{}\n" if file.endswith(".csv") else "[a]\nn = {}"
    write(file, text.format(1))
    plugin(value, top=READERS + top, fields="stem: str = 'n'", name="code/plugin.py")
    found = [run("code/plugin.py"), run("code/plugin.py")]
    write(file, text.format(2))
    assert [*found, run("code/plugin.py"), run("code/plugin.py")] == [(False, 1), (True, 1), (False, 2), (True, 2)]


def test_files_that_the_plugin_does_not_name_do_not_count():
    plugin("len([HERE, '.', '/', ''])", top="HERE = Path(__file__).parent", first="Path('out').write_text('1')")
    assert run() == (False, 4)
    write("notes.txt", 1)
    write("give/figure.txt", 1)
    assert run() == (True, 4)


def test_a_reader_of_the_environment_under_another_name(monkeypatch):
    plugin("int(get())", top="import functools\nget = functools.partial(os.getenv, 'N')")
    for n in (1, 2):
        monkeypatch.setenv("N", str(n))
        assert run() == (False, n)


def test_a_lazy_frame_is_always_computed(capsys):
    plugin("FRAME.collect().item()", top="import polars\nFRAME = polars.scan_csv('n.csv')")
    for n in (1, 1, 2):
        write("n.csv", f"n\n{n}\n")
        assert run() == (False, n)
    assert "LazyFrame, which reads its data later" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "import pathlib\nN = int((pathlib.Path(__file__).parent / 'n.txt').read_text())",
        "import polars\nAT = 'n.txt'\ndef get(): return polars.read_csv(AT, has_header=False).item()\nN = get()",
        "from deep import get\nN = get()",
    ],
)
@pytest.mark.parametrize("place", ["top", "first"])
def test_a_file_that_a_helper_reads_at_import(place, text):
    write("n.txt", 1)
    write("deep.py", "def get(): return int(open('n.txt').read())")
    write("aid.py", text)
    plugin("N", **{place: "from aid import N"})
    assert follows(lambda: write("n.txt", 2))


def test_a_helper_that_only_names_a_file_keeps_what_the_program_set():
    write("log.txt", 1)
    write("aid.py", "from pathlib import Path\nLOG = Path('log.txt')\nN = int('1')")
    plugin("aid.N", top="import aid")
    assert follows(lambda: (write("log.txt", 2), setattr(__import__("aid"), "N", 2)))


@pytest.mark.parametrize(
    "top, value",
    [
        ("aid = import_module('aid')", "aid.get()"),
        ("", "import_module('aid').get()"),
        ("", "import_module(self.module).get()"),
    ],
)
def test_a_helper_that_is_imported_by_a_call(top, value):
    plugin(value, top=f"from importlib import import_module\n{top}", fields="module: str = 'aid'")
    for n in (1, 2):
        write("aid.py", f"def get(): return {n}")
        assert run() == (False, n)
