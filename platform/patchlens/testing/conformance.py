"""Checks that raise AssertionError, with the reason, if a plugin breaks its contract."""

import io
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
from polars.testing import assert_frame_equal

import patchlens
from patchlens import Lab, Method, Model, Run, Task
from patchlens.contracts.options import summary
from patchlens.engine.checks import checks
from patchlens.host.discovery.registry import PluginLike
from patchlens.host.running.chunks import examples_of
from patchlens.testing.tiny import ROWS, save_tiny_model


def check_method(
    method: str | type[Method],
    params: Mapping[str, Any] | None = None,
    *,
    task: object = None,
    task_options: Mapping[str, Any] | None = None,
    plugins: Iterable[PluginLike] = (),
    family: str = "llama",
) -> dict[str, pl.DataFrame]:
    """On a tiny model, it gives rows or tensors, the same ones on both executors, and a figure. Returns its frames."""
    with TemporaryDirectory() as folder, Lab(Path(folder) / "store.duckdb", plugins=plugins, device="cpu") as lab:
        chosen: Method = lab.configure("method", method, params)
        assert summary(type(chosen)), "The method needs a docstring, for its help."
        model = save_tiny_model(Path(folder) / "model", family) if chosen.needs_model else None
        fast, plain = (
            lab.run(
                method,
                model,
                ROWS if task is None and chosen.needs_task else task,
                params=params,
                task_options=task_options,
                model_options={"replay": replay} if model else None,
                force=True,
            )
            for replay in (True, False)
        )
        frames = _frames(fast)
        saved = fast.sql("SELECT name FROM tensors WHERE run_id = $run")
        assert any(frame.height for frame in (saved, *frames.values())), "The method gave no rows."
        for name, frame in _frames(plain).items():
            if name in fast.names(views=False):
                assert_frame_equal(frames[name], frame, rel_tol=1e-3, abs_tol=1e-3)
        fast.headline()
        fast.plot().savefig(io.BytesIO(), format="png")
        return frames


def _frames(run: Run) -> dict[str, pl.DataFrame]:
    frames = {name: run.frame(name).drop("run_id") for name in (*run.names(views=False), *run.names(views=True))}
    keys = {
        name: [c for c, kind in frame.schema.items() if not (kind.is_float() or kind.is_nested())]
        for name, frame in frames.items()
    }
    return {
        name: frame.sort(keys[name], maintain_order=True) if keys[name] else frame for name, frame in frames.items()
    }


def check_task(task: str | type[Task] | Task, options: Mapping[str, Any] | None = None) -> list[patchlens.Example]:
    """Its examples differ, are the same in another process, and turn into tokens. Returns them."""
    with TemporaryDirectory() as folder, Lab(Path(folder) / "store.duckdb") as lab:
        made = lab.task(task, options)
        examples = examples_of(made)
        assert summary(type(made)), "The task needs a docstring, for its help."
        assert len({repr((e.prompt, e.spans, e.answer)) for e in examples}) == len(examples), "Some examples are equal."
        assert examples == examples_of(made), "The examples change from call to call."
        if "<locals>" not in type(made).__qualname__ and type(made).__module__ != "__main__":
            script = (
                "import pickle, sys; pickle.dump(list(pickle.load(sys.stdin.buffer).examples()), sys.stdout.buffer)"
            )
            environment = os.environ | {"PYTHONHASHSEED": "random", "PYTHONPATH": os.pathsep.join(sys.path)}
            other = subprocess.run(
                [sys.executable, "-c", script],
                input=pickle.dumps(made),
                stdout=subprocess.PIPE,
                env=environment,
                check=True,
            )
            assert pickle.loads(other.stdout) == examples, "The examples differ in another process."
        sample = examples[:20]
        text = " ".join(f"{e.prompt} {e.answer}" for e in sample if isinstance(e.prompt, str))
        sizes: dict[str, Any] = {} if text else {"vocab_size": 2**16}
        model = patchlens.load(
            save_tiny_model(Path(folder) / "model", text=text, max_position_embeddings=2**15, **sizes)
        )
        for prompt in model.tokenize(sample):
            assert bool(prompt.right_answers) == (prompt.example.answer is not None), (
                f"The answer of {prompt.id} has no tokens."
            )
            if prompt.example.corrupt_prompt is not None or prompt.example.swaps:
                assert prompt.corrupt.tokens, f"The corrupt prompt of {prompt.id} has no tokens."
        return examples


def check_adapter(model: object, **options: Any) -> Model:
    """What `patchlens check` checks, for anything that `patchlens.load` takes. Returns the loaded model."""
    loaded = patchlens.load(model, **options)
    failed = [f"{check.name}: {check.problem}" for check in checks.check_adapter(loaded.adapter) if check.problem]
    assert not failed, "; ".join(failed)
    return loaded
