"""A job that runs on Ray actors. Each loads the model once. The driver loads none, and alone touches the store."""

from __future__ import annotations

import secrets
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import ray
import torch

from patchlens.contracts.task import Example
from patchlens.errors import PatchlensError
from patchlens.host.chunks import Outcome
from patchlens.host.job import Ask, Job
from patchlens.host.loading import ModelRequest
from patchlens.host.parcel import files_of, pack, unpack
from patchlens.host.progress import say
from patchlens.host.registry import Registry

if TYPE_CHECKING:
    from patchlens.host.cluster import Cluster

_TRIES = 3


class Worker:
    """An actor with two threads: one for a step, and one to pass that step's questions to the driver."""

    def __init__(self, threads: int) -> None:
        self.threads, self.key = threads, ""
        self.job: Job
        self.held: tuple[object, ModelRequest] | None = None
        self.questions: SimpleQueue[tuple[str, str] | None] = SimpleQueue()
        self.answers: SimpleQueue[Any] = SimpleQueue()

    def _take_up(self, key: str, payload: bytes) -> Job:
        torch.set_num_threads(self.threads)
        if key != self.key:
            parcel, registry = unpack(payload)
            method, task, wanted = parcel.method, parcel.task, parcel.model
            if wanted and (self.held is None or self.held[0] != wanted):
                self.held, request = None, ModelRequest(registry, wanted.target, wanted.options, wanted.device)
                if files_of(request) != wanted.files:
                    raise PatchlensError(f"A worker's copy of {wanted.target} differs from the driver's.")
                self.held = wanted, request
            if wanted and self.held:
                self.held[1].model.metrics = registry.all("metric")
            self.job = Job(method, task, self.held[1] if wanted and self.held else None)
            self.job.begin(())
            self.key = key
        return self.job

    def load(self, key: str, payload: bytes) -> None:
        self._take_up(key, payload)

    def compute(self, key: str, payload: bytes, examples: Sequence[Example]) -> Outcome:
        ((_, outcome),) = self._take_up(key, payload).compute({0: examples})
        return outcome

    def step(self, key: str, payload: bytes, name: str, examples: Sequence[Example]) -> Any:
        try:
            job = self._take_up(key, payload)
            return job.begin(examples) if name == "begin" else getattr(job, name)(examples, self._ask)
        finally:
            self.questions.put(None)

    def _ask(self, kind: str, argument: str) -> Any:
        self.questions.put((kind, argument))
        if isinstance(answer := self.answers.get(), Exception):
            raise answer
        return answer

    def next_question(self, *answer: object) -> tuple[str, str] | None:
        for value in answer:
            self.answers.put(value)
        return self.questions.get()


class RemoteJob:
    """Has the steps of `Job`."""

    def __init__(self, job: Job, cluster: Cluster, registry: Registry) -> None:
        self.job, self.cluster, self.registry = job, cluster, registry
        self.deaths: Counter[object] = Counter()

    def begin(self, examples: Sequence[Example]) -> dict[str, Any]:
        self.packed = self._pack()
        # The other workers load the model meanwhile.
        others = [actor.load.remote(*self.packed) for actor in self.cluster.actors[1:]]
        row: dict[str, Any] = self._step("begin", examples, None)
        for other in others:
            ray.wait([other])
        return row

    def prepare(self, examples: Sequence[Example], ask: Ask) -> Any:
        return self._step("prepare", examples, ask)

    def finish(self, examples: Sequence[Example], ask: Ask) -> Outcome:
        outcome: Outcome = self._step("finish", examples, ask)
        return outcome

    def compute(self, todo: Mapping[int, Sequence[Example]]) -> Iterator[tuple[list[int], Outcome]]:
        """Yield chunks as they finish."""
        self.packed, actors = self._pack(), self.cluster.actors  # Packed again, with what `prepare` gave.
        waiting, idle = deque(todo), list(range(len(actors)))
        running: dict[Any, tuple[int, int]] = {}
        finished: list[tuple[list[int], Outcome]] = []
        while waiting or running or finished:
            while waiting and idle:
                worker, number = idle.pop(), waiting.popleft()
                running[actors[worker].compute.remote(*self.packed, todo[number])] = worker, number
            if finished:  # Only now, so that no worker waits for the store.
                yield finished.pop()
                continue
            (ready,), _ = ray.wait(list(running))
            worker, number = running.pop(ready)
            idle.append(worker)
            try:
                finished.append(([number], ray.get(ready)))
            except ray.exceptions.RayError as error:
                self._recover(error, worker, f"chunk {number}")
                waiting.appendleft(number)

    def _step(self, name: str, examples: Sequence[Example], ask: Ask | None) -> Any:
        while True:
            actor, answer = self.cluster.actors[0], list[object]()
            try:
                result = actor.step.remote(*self.packed, name, examples)
                while (question := ray.get(actor.next_question.remote(*answer))) and ask:
                    try:
                        answer = [ask(*question)]
                    except Exception as error:
                        answer = [error]
                return ray.get(result)
            except ray.exceptions.RayError as error:
                self._recover(error, 0, name)

    def _recover(self, error: Exception, worker: int, what: str) -> None:
        """Replace a dead worker. What a plugin raised is raised here."""
        if isinstance(error, ray.exceptions.RayTaskError):
            raise error.cause from (None if isinstance(error.cause, PatchlensError) else error)
        self.deaths[what] += 1
        if self.deaths[what] == _TRIES:
            raise PatchlensError(f"{_TRIES} workers died at {what}: {error}") from None
        say(f"A worker died. Starting another for {what}.")
        self.cluster.replace(worker)

    def _pack(self) -> tuple[str, Any]:
        """The job under a new key, in Ray's object store."""
        return secrets.token_hex(8), ray.put(pack(self.job, self.registry))
