"""The task `prontoqa`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from patchlens import Example, Listed, PatchlensError, option
from patchlens_tasks.prontoqa.formats import read_problems
from patchlens_tasks.prontoqa.generator import Generator
from patchlens_tasks.prontoqa.problem import Problem, subtasks

_REFERENCE_PROBLEMS = 12


class Prontoqa(Generator):
    """Few-shot chains of thought over a small ontology. Each problem gives one example per subtask: ten at two hops.

    The spans are `few_shot`, `shot0`.., `question`, `generated`, `source`, `answer`, `answer_in_shots`, and for
    induction subtasks `B1`, `B2` and `C`. The corrupt prompt replaces the answer word in the question and the chain.
    """

    chunk_size = 40

    n: int = option(20, "The number of problems.", ge=1, le=100_000)
    start: int = option(0, "Problems to skip, so that two runs can have different ones.", ge=0, le=100_000)
    shots: int = option(6, "Solved problems before each question.", ge=0, le=64)
    subtasks: Listed[int] = option((), "Which subtasks to give. Default: all.")
    path: Path | None = option(None, "Read problems from this JSON file. Shots are generated unless it has its own.")

    def _generated(self) -> list[tuple[str, Problem]]:
        distinct: dict[Problem, None] = {}
        for i in range(20 * (self.start + self.n)):
            distinct[self.problem(i, self.distractors)] = None
            if len(distinct) == self.start + self.n:
                return [(str(number), problem) for number, problem in enumerate(distinct)][self.start :]
        raise PatchlensError(f"These options allow only about {len(distinct)} different problems.")

    def _styled_like(self, problems: list[tuple[str, Problem]]) -> "Prontoqa":
        """The generator whose problems are worded like those of the file."""
        text = " ".join(fact for _, problem in problems for fact in problem.facts)
        hops = min(5, max((problem.hops for _, problem in problems), default=self.hops))
        found = {"articles": " is a " in text or " is an " in text, "negation": " not " in text, "hops": hops}
        return self.model_copy(update={key: value for key, value in found.items() if key not in self.model_fields_set})

    def examples(self) -> Iterator[Example]:
        problems = read_problems(self.path, self.start, self.n) if self.path else self._generated()
        shots = (self._styled_like(problems) if self.path else self).make_shots(self.shots)
        count = max((2 * len(problem.chain) for _, problem in problems), default=0)
        if beyond := [subtask for subtask in self.subtasks if not 0 <= subtask < count]:
            raise PatchlensError(f"There is no subtask {beyond[0]}: these problems have 0 to {count - 1}.")
        for number, (name, problem) in enumerate(problems, self.start):
            try:
                made = list(
                    subtasks(replace(problem, shots=problem.shots[: self.shots] or shots), name, number, self.nouns())
                )
            except PatchlensError as error:
                raise PatchlensError(f"{self.path}, entry {name}: {error}") from None
            yield from (example for example in made if not self.subtasks or example.tags["subtask"] in self.subtasks)

    def reference(self) -> "Prontoqa":
        """False-ontology problems of the same form, whatever `n` and `start` are."""
        like = self._styled_like(read_problems(self.path, self.start, self.n)) if self.path else self
        return like.model_copy(update={"ontology": "false", "n": _REFERENCE_PROBLEMS, "start": 0, "path": None})
