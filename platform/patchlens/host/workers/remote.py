"""A job that runs on Ray actors. Each loads the model once. The driver loads none, and alone touches the store."""

from __future__ import annotations

import secrets
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import ray
import torch

from patchlens.contracts.task import Example
from patchlens.errors import PatchlensError
from patchlens.host.discovery.registry import Registry
from patchlens.host.progress import say
from patchlens.host.running.chunks import Outcome
from patchlens.host.running.job import Ask, Job
from patchlens.host.running.loading import ModelRequest
from patchlens.host.workers.parcel import files_of, pack, unpack

if TYPE_CHECKING:
    from patchlens.host.workers.cluster import Cluster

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

    def run_follow_up(self, key: str, payload: bytes, index: int) -> Outcome:
        ((_, outcome),) = self._take_up(key, payload).run_follow_ups([index])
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


class _Shares:
    """Work that waits. A worker gets neighbours in order, since what it holds for one often serves the next."""

    def __init__(self, numbers: Sequence[int], workers: int) -> None:
        cuts = [len(numbers) * worker // workers for worker in range(workers + 1)]
        self._shares = [deque(numbers[start:end]) for start, end in pairwise(cuts)]

    def __bool__(self) -> bool:
        return any(self._shares)

    def take(self, worker: int) -> int:
        """A worker that is through with its share takes over the later half of the largest."""
        own = self._shares[worker]
        if not own:
            largest = max(self._shares, key=len)
            for _ in range((len(largest) + 1) // 2):
                own.appendleft(largest.pop())
        return own.popleft()

    def put_back(self, worker: int, number: int) -> None:
        self._shares[worker].appendleft(number)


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

    def follow_ups(self, examples: Sequence[Example], ask: Ask) -> list[Any]:
        named: list[Any] = self._step("follow_ups", examples, ask)
        return named

    def finish(self, examples: Sequence[Example], ask: Ask) -> Outcome:
        outcome: Outcome = self._step("finish", examples, ask)
        return outcome

    def compute(self, todo: Mapping[int, Sequence[Example]]) -> Iterator[tuple[list[int], Outcome]]:
        def start(actor: Any, number: int) -> Any:
            return actor.compute.remote(*self.packed, todo[number])

        return (([number], outcome) for number, outcome in self._spread("chunk", list(todo), start))

    def run_follow_ups(self, indices: Sequence[int]) -> Iterator[tuple[int, Outcome]]:
        return self._spread("follow-up", indices, lambda actor, index: actor.run_follow_up.remote(*self.packed, index))

    def _spread(
        self, kind: str, numbers: Sequence[int], start: Callable[[Any, int], Any]
    ) -> Iterator[tuple[int, Outcome]]:
        """Have each piece of work started on some actor, and yield them as they finish."""
        self.packed, actors = self._pack(), self.cluster.actors  # Packed again, with what the last step gave.
        waiting, idle = _Shares(numbers, len(actors)), list(range(len(actors)))
        running: dict[Any, tuple[int, int]] = {}
        finished: list[tuple[int, Outcome]] = []
        while waiting or running or finished:
            while waiting and idle:
                worker = idle.pop()
                number = waiting.take(worker)
                running[start(actors[worker], number)] = worker, number
            if finished:  # Only now, so that no worker waits for the store.
                yield finished.pop()
                continue
            (ready,), _ = ray.wait(list(running))
            worker, number = running.pop(ready)
            idle.append(worker)
            try:
                finished.append((number, ray.get(ready)))
            except ray.exceptions.RayError as error:
                self._recover(error, worker, f"{kind} {number}")
                waiting.put_back(worker, number)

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
