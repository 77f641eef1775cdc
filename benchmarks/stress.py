"""Kills runs at random moments, and runs writers beside readers. Each must end with the rows of an undisturbed run.

Usage: stress.py [KILLS [SEED]]. The tests run a short version.
"""

import multiprocessing
import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import patchlens

PLUGIN = """
import random, time
from patchlens import Example, Method, Row, Saved, Task, View
import torch

class Numbers(Task):
    chunk_size = 5
    n: int
    def examples(self):
        return [Example(str(i), [i]) for i in range(self.n)]

class Draw(Row):
    example_id: str
    k: int
    value: float

class Draws(Method):
    needs_model = False
    tables = (Draw,)
    views = (View("draw_summary", "Rows per run.", "SELECT run_id, count(*) AS n FROM draw GROUP BY ALL"),)
    def run(self, model, prompts):
        for prompt in prompts:
            values = torch.rand(200, generator=torch.Generator().manual_seed(self.seed * 9999 + int(prompt.id)))
            yield Draw.columns(example_id=prompt.id, k=list(range(200)), value=values)
    def finish(self, context):
        yield Saved("rows", torch.tensor(context.sql("SELECT count(*) FROM draw WHERE run_id = $run").item()))
"""
EXAMPLES = 40
ROWS = "SELECT seed, example_id, k, value FROM draw JOIN runs USING (run_id) ORDER BY ALL"
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["patchlens.host.lab", "patchlens_plugins", "polars"])


def write(folder, store, seed, ready=None):
    with patchlens.Lab(folder / store, plugins=[folder / "draws.py"]) as lab:
        if ready:
            ready.set()
        run = lab.run("draws", task="numbers", params={"seed": seed}, task_options={"n": EXAMPLES})
        assert run.tensor("rows") == 200 * EXAMPLES


def check(store):
    """Whatever the moment, chunks are whole and no summary shows a part of a run."""
    broken = patchlens.sql(
        """SELECT run_id FROM runs r WHERE (SELECT count(*) FROM draw d WHERE d.run_id = r.run_id)
        <> 1000 * (SELECT count(*) FROM chunks c WHERE c.run_id = r.run_id)
        UNION ALL SELECT run_id FROM draw_summary WHERE n <> ?""",
        [200 * EXAMPLES],
        store=store,
    )
    assert broken.is_empty(), broken


def read(store, stop):
    while not stop.is_set():
        check(store)


def assert_undisturbed(folder, store, seeds):
    for seed in seeds:
        write(folder, f"calm-{store}", seed)
    assert patchlens.sql(ROWS, store=folder / store).equals(patchlens.sql(ROWS, store=folder / f"calm-{store}"))
    assert patchlens.runs(store=folder / store)["status"].to_list() == ["done"] * len(seeds)


def survive_kills(folder, kills, seed):
    """Returns how many kills left a run unfinished."""
    (folder / "draws.py").write_text(PLUGIN)
    rng, store, run, unfinished = random.Random(seed), folder / "killed.duckdb", 0, 0
    started = time.perf_counter()
    write(folder, "timed.duckdb", 0)
    longest = time.perf_counter() - started
    while kills:
        ready = PROCESSES.Event()
        child = PROCESSES.Process(target=write, args=(folder, store.name, run, ready))
        child.start()
        assert ready.wait(120)
        child.join(rng.uniform(0, longest))
        child.kill()
        child.join()
        assert child.exitcode in (0, -9)
        run, kills = run + (child.exitcode == 0), kills - (child.exitcode != 0)
        if store.exists() and len(statuses := patchlens.runs(store=store)["status"]):
            assert "running" not in statuses
            unfinished += "interrupted" in statuses
            check(store)
    write(folder, store.name, run)
    assert_undisturbed(folder, store.name, range(run + 1))
    return unfinished


def share_a_store(folder, writers, readers):
    """Two of the writers ask for the same run."""
    (folder / "draws.py").write_text(PLUGIN)
    write(folder, "shared.duckdb", 0)
    stop, seeds = PROCESSES.Event(), [1, *range(1, writers)]
    reading = [PROCESSES.Process(target=read, args=(folder / "shared.duckdb", stop)) for _ in range(readers)]
    writing = [PROCESSES.Process(target=write, args=(folder, "shared.duckdb", seed)) for seed in seeds]
    for process in (*reading, *writing):
        process.start()
    for process in writing:
        process.join(300)
    stop.set()
    for process in reading:
        process.join(60)
    codes = [process.exitcode for process in (*reading, *writing)]
    for process in (*reading, *writing):
        process.kill()
    assert codes == [0] * len(codes)
    assert_undisturbed(folder, "shared.duckdb", range(writers))


if __name__ == "__main__":
    kills, seed = [*map(int, sys.argv[1:]), *(50, 0)[len(sys.argv) - 1 :]]
    with TemporaryDirectory() as folder:
        unfinished = survive_kills(Path(folder), kills, seed)
        print(f"Survived {kills} kills, of which {unfinished} left a run unfinished.")
        share_a_store(Path(folder), 4, 4)
        print("4 writers beside 4 readers gave the rows of undisturbed runs.")
