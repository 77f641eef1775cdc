"""The task `prontoqa`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from patchlens import Example, Listed, PatchlensError, option
from patchlens_tasks.prontoqa.formats import read_entries, read_problems
from patchlens_tasks.prontoqa.generator import MAX_SHOTS, Generator
from patchlens_tasks.prontoqa.problem import Problem, subtasks

_REFERENCE_PROBLEMS = 12
_MAX_PROMPTS = 100_000
_MAX_SHOTS_IN_ALL = 1_000_000
_MAX_REPEATS = 2000  # After this many known problems in a row, the options have hardly any others to give.
_SHOT_OPTIONS = ("hops", "shot_distractors", "negation", "articles", "order", "seed")


class Prontoqa(Generator):
    """Few-shot chains of thought over a small ontology. Each problem gives one example per subtask: ten at two hops.

    The spans are `few_shot`, `shot0`.., `question`, `generated`, `source`, `answer`, `answer_in_shots`, and for
    induction subtasks `B1`, `B2` and `C`. The corrupt prompt replaces the answer word in the question and the chain.
    """

    chunk_size = 40

    n: int = option(20, "The number of problems. Of a shorter file, the default takes all.", ge=1)
    start: int = option(0, "Problems to skip, so that two runs can have different ones.", ge=0, le=100_000)
    shots: int = option(6, "Solved problems before each question.", ge=0, le=MAX_SHOTS)
    subtasks: Listed[int] = option((), "Which subtasks to give. Default: all.")
    path: Path | None = option(None, "Read problems from this JSON file. Shots are generated unless it has its own.")

    def unused_options(self) -> Mapping[str, str]:
        unused = {}
        if self.path:
            unused["distractors"] = "generated problems, not those of a path"
        if not self.shots:
            unused["shot_distractors"] = "shots above 0"
        return unused

    def _check_size(self, prompts: int) -> None:
        if prompts > _MAX_PROMPTS:
            raise PatchlensError(
                f"These problems make {prompts:,} prompts, and the limit is {_MAX_PROMPTS:,}. Lower n."
            )
        if prompts * self.shots > _MAX_SHOTS_IN_ALL:
            raise PatchlensError(
                f"These {prompts:,} prompts hold {prompts * self.shots:,} shots, and the limit is "
                f"{_MAX_SHOTS_IN_ALL:,}. Lower n or shots."
            )

    def _generated(self) -> list[tuple[str, Problem]]:
        self._check_size(self.n * (4 * self.hops + 2))
        distinct: dict[Problem, None] = {}
        draws = latest_new = 0
        while len(distinct) < self.start + self.n:
            problem = self.problem(draws, self.distractors)
            if problem not in distinct:
                distinct[problem], latest_new = None, draws
            elif draws - latest_new > _MAX_REPEATS:
                raise PatchlensError(f"These options allow only about {len(distinct):,} different problems.")
            draws += 1
        return [(str(number), problem) for number, problem in enumerate(distinct)][self.start :]

    def _from_file(self, path: Path) -> list[tuple[str, Problem]]:
        """The file's problems. An option that they cannot follow is refused."""
        entries = read_entries(path)
        needed = self.start + (self.n if "n" in self.model_fields_set else 1)
        if needed > len(entries):
            raise PatchlensError(f"{path} has {len(entries):,} problems, but start and n ask for {needed:,}.")
        problems = read_problems(path, entries[self.start : self.start + self.n])
        self._check_size(sum(2 * len(problem.chain) for _, problem in problems))
        for name, problem in problems:
            if "shots" in self.model_fields_set and 0 < len(problem.shots) < self.shots:
                raise PatchlensError(f"{path}, entry {name}: shots is {self.shots}, but it has {len(problem.shots)}.")
        if not self.shots or all(problem.shots for _, problem in problems):
            for key in _SHOT_OPTIONS:
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise PatchlensError(
                        f"The option {key} would have no effect: beside a path it shapes generated shots, "
                        "and these problems get none."
                    )
        return problems

    def _styled_like(self, problems: list[tuple[str, Problem]]) -> "Prontoqa":
        """The generator whose problems are worded like those of the file."""
        text = " ".join(fact for _, problem in problems for fact in problem.facts)
        hops = min(5, max((problem.hops for _, problem in problems), default=self.hops))
        found = {"articles": " is a " in text or " is an " in text, "negation": " not " in text, "hops": hops}
        return self.model_copy(update={key: value for key, value in found.items() if key not in self.model_fields_set})

    def examples(self) -> Iterator[Example]:
        problems = self._from_file(self.path) if self.path else self._generated()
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
        like = self._styled_like(self._from_file(self.path)) if self.path else self
        return like.model_copy(update={"ontology": "false", "n": _REFERENCE_PROBLEMS, "start": 0, "path": None})
