"""On a real local cluster."""

import sys
from pathlib import Path

import psutil
import pytest

import patchlens
from patchlens import PatchlensError
from patchlens.testing import ROWS, save_tiny_model
from support import ROOT, close
from test_plugins import HOOK, install
from test_probe_runs import examples

TASK = [{**row, "id": f"{copy}-{i}"} for copy in range(12) for i, row in enumerate(ROWS)]
MORTAL = """
import os, signal
import sys
from pathlib import Path
from patchlens import Method, Row
from mortal_helper import FOLDER

class Pid(Row):
    example_id: str
    pid: int

class Mortal(Method):
    tables = (Pid,)
    def run(self, model, prompts):
        if prompts[0].id == "5-4" and not Path(FOLDER, "died").exists():
            Path(FOLDER, "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        yield Pid.columns(example_id=[p.id for p in prompts], pid=os.getpid())
    def follow_ups(self, context):
        return [Pid(example_id=f"later {i}", pid=0) for i in range(6)]
    def run_follow_up(self, model, row):
        if row.example_id == "later 4" and not Path(FOLDER, "died later").exists():
            Path(FOLDER, "died later").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        yield Pid(example_id=row.example_id, pid=os.getpid())
"""


def test_two_workers_give_the_rows_of_a_local_run(tiny):
    Path("mortal.py").write_text(MORTAL)
    Path("mortal_helper.py").write_text(f"FOLDER = {str(Path.cwd())!r}")
    plugins = ["mortal.py", ROOT / "examples/head_swap.py"]
    with patchlens.Lab("ray.duckdb", model=tiny, plugins=plugins, ray="local", workers=2) as lab:
        pids = lab.run("mortal", task=TASK).frame()
        assert Path("died").exists() and Path("died later").exists()
        later = [f"later {i}" for i in range(6)]
        assert sorted(pids["example_id"]) == sorted([*(row["id"] for row in TASK), *later])
        for ids in (later, [row["id"] for row in TASK]):
            assert pids.filter(pids["example_id"].is_in(ids))["pid"].n_unique() > 1

        listening = [
            c.laddr.ip
            for p in psutil.Process().children(recursive=True)
            if p.status() != "zombie"
            for c in p.net_connections()
            if c.status == "LISTEN"
        ]
        assert listening and {address.removeprefix("::ffff:") for address in listening} <= {"127.0.0.1", "::1"}
        living = [p for p in psutil.Process().children(recursive=True) if p.status() != "zombie"]
        programs = {Path(word).name for p in living for word in p.cmdline()[:3]}
        assert "gcs_server" in programs and "dashboard.py" not in programs  # The latter asks for cloud metadata.

        for method, params in (("patching", {"against": "knockout"}), ("swap-heads", {})):
            spread, local = (
                lab.run(method, task=TASK, params=params),
                patchlens.run(method, tiny, TASK, params=params, plugins=plugins),
            )
            close(*(run.frame().sort("example_id", "layer", "head")["value"] for run in (spread, local)))
            assert spread.info["fingerprint"] == local.info["fingerprint"]
        assert lab.run("attribution", task=ROWS, params={"confirm": 2}).frame("attribution_exact").height == 24

        task, params = examples("abc"), {"label": "kind,time", "edits": "scale mlp_out:0 by=2"}
        spread, local = (
            lab.run("probing", task=task, params=params),
            patchlens.run("probing", tiny, task, params=params),
        )
        close(*(run.frame().sort("subset", "label", "layer")["score"] for run in (spread, local)), 1e-3)
        close(*(run.tensor("c/kind/linear/1/weight") for run in (spread, local)), 1e-3)
        with pytest.raises(PatchlensError, match="Did you mean 'subject'"):
            lab.run("patching", task=TASK, params={"positions": "subjet"})


CACHED = "import functools\n@functools.cache\ndef get(): return {}"
LATE = """
from patchlens import Method, Row
import far_helper

class Sum(Row):
    value: int

class Late(Method):
    needs_model = needs_task = False
    tables = (Sum,)
    def run(self, model, prompts):
        from late_helper import get
        yield Sum(value=get() + far_helper.N)
"""


def test_workers_run_the_drivers_code_or_refuse(tmp_path, monkeypatch):
    Path("far").mkdir()
    Path("locked").mkdir()
    Path("locked/__init__.py").write_text("import threading\nLOCK, N = threading.Lock(), 30")
    Path("far/far_helper.py").write_text("N = 10")
    Path("late.py").write_text(LATE)
    Path("late_helper.py").write_text(CACHED.format(1))
    install("drifting", HOOK.format(name="drifting", table="drifting").replace("value=1", "value=N") + "N = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "far")
    with patchlens.Lab(plugins=["late.py"], ray="local", workers=1) as lab:
        assert lab.run("late").frame()["value"].item() == 11
        Path("late_helper.py").write_text(CACHED.format(2))
        sys.modules["far_helper"].N = 20
        assert lab.run("late").frame()["value"].item() == 22

        Path("late_helper.py").write_text("import locked\ndef get(): return locked.N")
        assert lab.run("late").frame()["value"].item() == 50  # A lock cannot be pickled.
        sys.modules["locked"].N = 40
        with pytest.raises(PatchlensError, match="A worker's copy of the module locked differs"):
            lab.run("late")

        Path("late_helper.py").write_text(CACHED.format(3))
        Path("drifting.py").write_text(Path("drifting.py").read_text().replace("N = 1", "N = 2"))
        lab._cluster.replace_all()  # As after a worker's death: the new one imports the edited package.
        with pytest.raises(PatchlensError, match="A worker's method 'drifting' differs from the driver's"):
            lab.run("drifting", save_tiny_model("model"), ROWS)
