import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import patchlens
import stress
from patchlens import PatchlensError
from patchlens.testing import save_tiny_model
from patchlens_store import Store, StoreError


def test_kills_at_random_moments(tmp_path):
    stress.survive_kills(tmp_path, 4, seed=0)
    assert patchlens.sql("SELECT min(n) FROM draw_summary", store="killed.duckdb").item() == 8000


def test_writers_beside_readers(tmp_path):
    stress.share_a_store(tmp_path, 3, 2)
    assert patchlens.runs(store="shared.duckdb").height == 3


def test_a_full_disk(tmp_path):
    """A limit on the size of files makes writes fail as a full disk does."""
    Path("draws.py").write_text(stress.PLUGIN)
    command = [
        sys.executable,
        "-m",
        "patchlens",
        "run",
        "draws",
        "--plugin",
        "draws.py",
        "--task",
        "numbers",
        "-T",
        "n=40",
    ]
    stress.write(tmp_path, "store.duckdb", 1)
    size = Path("store.duckdb").stat().st_size

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size // 16, size // 16))

    done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert done.returncode == 1 and "Could not write the store" in done.stderr and "Traceback" not in done.stderr
    assert patchlens.runs()["status"][1] in ("failed", "interrupted")
    stress.check(tmp_path / "store.duckdb")
    stress.write(tmp_path, "store.duckdb", 0)
    stress.assert_undisturbed(tmp_path, "store.duckdb", [0, 1])


def with_little_room(size, *arguments):
    """Run Python where no file can grow past `size` bytes."""

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return subprocess.run([sys.executable, *arguments], preexec_fn=limit, capture_output=True, text=True)


def test_a_run_that_is_in_the_log_alone_is_reported_and_spoils_no_new_store(tmp_path, capsys):
    Path("draws.py").write_text(stress.PLUGIN)
    stress.write(tmp_path, "store.duckdb", 1)
    run = ["-m", "patchlens", "run", "draws", "--plugin", "draws.py", "--task", "numbers", "-T", "n=5"]
    done = with_little_room(256 * 1024, *run)
    assert done.returncode == 0 and done.stderr.count("store.duckdb.wal alone") == 1, done.stderr
    assert patchlens.runs()["status"].to_list() == ["done", "done"]

    Path("store.duckdb").rename("moved.duckdb")
    shutil.copy("store.duckdb.wal", "moved.duckdb.wal")
    stress.write(tmp_path, "store.duckdb", 2)
    assert patchlens.runs().height == 1 and "It was renamed" in capsys.readouterr().err
    assert next(Path().glob("*.old")).read_bytes() == Path("moved.duckdb.wal").read_bytes()

    patchlens.label("last", "kept", store="moved.duckdb")
    assert not Path("moved.duckdb.wal").exists() and patchlens.runs(store="moved.duckdb").height == 2


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_an_export_to_a_full_disk_names_the_cause_and_can_be_repeated(tmp_path, form):
    Path("draws.py").write_text(stress.PLUGIN)
    stress.write(tmp_path, "store.duckdb", 1)
    done = with_little_room(20_000, "-m", "patchlens", "export", "--format", form)
    assert done.stderr.startswith(f"Error: Could not write export/draw.{form}:") and "too large" in done.stderr
    assert Path(f"export/draw.{form}") in patchlens.export(out="export", format=form)


def test_a_store_that_cannot_be_opened_for_a_look_is_left_to_duckdb(monkeypatch):
    """On Windows, `open` fails so while a writer has the file."""
    Store(create_missing=True)
    Path("table.csv").write_text("a,b\n1,2\n")

    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refuse)
        assert Store().records("SELECT count(*) AS n FROM runs") == [{"n": 0}]
        with pytest.raises(StoreError, match="not a valid DuckDB database"):
            Store("table.csv")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung").resolve(),)


def test_loading_a_checkpoint_runs_no_code_from_it():
    folder = Path(save_tiny_model("pickled"))
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(PatchlensError, match="Could not load"):
        patchlens.load(folder)

    folder = Path(save_tiny_model("custom"))
    (folder / "code.py").write_text("open('sprung', 'w')")
    (folder / "config.json").write_text(
        '{"model_type": "mine", "auto_map": {"AutoConfig": "code.C", "AutoModelForCausalLM": "code.M"}}'
    )
    with pytest.raises(PatchlensError, match="trust_remote_code"):
        patchlens.load(folder)
    assert not Path("sprung").exists()


def test_a_gated_model_says_what_to_do(monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def refuse(*_, **__):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(
        PatchlensError, match="(?s)it is gated.*huggingface.co/meta-llama/Llama-2-7b-hf and run `hf auth login`"
    ):
        patchlens.run("evaluate", "llama2-7b", "ioi")
    with pytest.raises(PatchlensError, match="Did you mean 'knapsack'"):
        patchlens.run("evaluate", "knapsak", "knapsack")


def test_llama2_with_random_weights_has_the_real_shape(tiny):
    model = patchlens.load("llama2-7b", weights="random", tokenizer=tiny, device="meta")
    assert sum(parameter.numel() for parameter in model.adapter.module.parameters()) == 6_738_415_616
    assert (model.n_layers, model.n_heads, model.adapter.dtype) == (32, 32, torch.bfloat16)
