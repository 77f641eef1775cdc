"""Takes a method through its steps, or a trainer through its stages, and records what each gives."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patchlens.contracts.method import Method, Trainer
from patchlens.contracts.task import Example, Task
from patchlens.errors import PatchlensError
from patchlens.host.progress import progress
from patchlens.host.running import chunks

if TYPE_CHECKING:
    from patchlens.host.running.attempt import Attempt
    from patchlens.host.running.job import Job
    from patchlens.host.running.recorder import Recorder
    from patchlens.host.stored import Run
    from patchlens.host.workers.remote import RemoteJob


def run_method(
    method: Method,
    job: Job | RemoteJob,
    parts: Sequence[list[Example]],
    attempt: Attempt,
    row: dict[str, Any],
    stored: Callable[[], Run],
) -> None:
    examples = [example for part in parts for example in part]
    with attempt.record(row | {"seed": method.seed, "n_chunks": len(parts)} | job.begin(examples)) as recorder:

        def ask(kind: str, argument: str) -> Any:
            recorder.wait()
            return getattr(stored(), kind)(argument)

        method._prepared = job.prepare(examples, ask)
        todo = {number: part for number, part in enumerate(parts) if number not in recorder.done}
        with progress(method.name, len(examples), len(examples) - sum(map(len, todo.values()))) as advance:
            for numbers, outcome in job.compute(todo):
                recorder.commit(outcome, numbers)
                advance(sum(len(parts[number]) for number in numbers))
        method._prepared = method._prepared._replace(follow_ups=job.follow_ups(examples, ask))
        _run_follow_ups(method, job, recorder, len(parts), stored)
        recorder.finish(job.finish(examples, ask))


def _run_follow_ups(
    method: Method, job: Job | RemoteJob, recorder: Recorder, n_chunks: int, stored: Callable[[], Run]
) -> None:
    """The store counts them as further chunks, numbered after those of the examples."""
    count = len(method._prepared.follow_ups)
    if max(recorder.done, default=0) >= n_chunks and (earlier := stored().info["n_chunks"] - n_chunks) != count:
        raise PatchlensError(
            f"{method.name} named {earlier} follow-ups before it stopped, and now {count}. Start over with --force."
        )
    if not count:
        return
    recorder.commit(chunks.Outcome(), (), n_chunks=n_chunks + count)
    todo = [index for index in range(count) if n_chunks + index not in recorder.done]
    with progress(f"{method.name}: follow-ups", count, count - len(todo)) as advance:
        for index, outcome in job.run_follow_ups(todo):
            recorder.commit(outcome, [n_chunks + index])
            advance(1)


def run_trainer(trainer: Trainer, task: Task, folder: Path, device: str, attempt: Attempt) -> None:
    row = {"model": str(folder), "device": device, "n_chunks": trainer.stages(), "seed": getattr(trainer, "seed", None)}
    with attempt.record(row) as recorder, progress(f"train {task.name}", trainer.stages()) as advance:
        started = time.perf_counter()
        for stage, results in enumerate(trainer.train(task, folder, device)):
            outcome = chunks.collect(trainer, results)
            outcome.seconds, started = time.perf_counter() - started, time.perf_counter()
            if stage not in recorder.done:
                recorder.commit(outcome, [stage])
            advance(1)
        recorder.finish(chunks.Outcome())
