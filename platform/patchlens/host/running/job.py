"""The steps of a run that need the model. They happen in this process, or in a Ray worker."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from patchlens.contracts.method import Context, Method, Prepared
from patchlens.contracts.task import Example, Task
from patchlens.engine.model import Model
from patchlens.engine.passes.precision import is_half
from patchlens.engine.text.prompts import Prompt, UnequalPair
from patchlens.errors import PatchlensError
from patchlens.host.progress import say
from patchlens.host.running import chunks
from patchlens.host.running.loading import ModelRequest

# Calls a method of the stored run, `sql` or `tensor`, with one argument.
Ask = Callable[[str, str], Any]
_TOKENS_KEPT = 2**20
_JOINED_TOKENS = 4096


@dataclass
class Job:
    method: Method
    task: Task | None
    request: ModelRequest | None
    _checked: dict[str, Prompt] = field(default_factory=dict)  # By example, until its chunk comes.
    _lengths: dict[str, int] = field(default_factory=dict)

    def begin(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Load the model, and refuse any example that it cannot run. Returns the model's columns of `runs`."""
        if self.request is None:
            return {}
        model = self.request.shared_model()
        self._check_fit(model)
        room = _TOKENS_KEPT
        for example in examples:
            prompt = model.encoder.encode(example)
            self._lengths[example.id] = len(prompt.tokens)
            if (room := room - len(prompt.tokens)) >= 0:
                self._checked[example.id] = prompt
        model.seed = self.method.seed
        model.executor.audit.start()
        dtype = str(model.adapter.dtype).removeprefix("torch.")
        return {"device": str(model.device), "dtype": dtype, "n_layers": model.n_layers, "n_heads": model.n_heads}

    def prepare(self, examples: Sequence[Example], ask: Ask) -> Prepared:
        self.method._prepared = Prepared()
        standing = [edit.model_copy() for edit in self.method.standing_edits()]
        for edit in standing:
            edit._prepared = edit.prepare(self._context(examples, ask))
        self.method._prepared = Prepared(standing)
        return Prepared(standing, self.method.prepare(self._context(examples, ask)))

    def compute(self, todo: Mapping[int, Sequence[Example]]) -> Iterator[tuple[list[int], chunks.Outcome]]:
        """Yield the numbers of one chunk or of several, with what they gave."""
        for numbers in self._joined(todo):
            inputs = [self._checked.pop(example.id, example) for number in numbers for example in todo[number]]
            try:
                outcome = chunks.compute(self.method, self._model, inputs)
            except UnequalPair as error:
                raise PatchlensError(f"{error}{self._count_unequal()}") from None
            yield numbers, outcome

    def _joined(self, todo: Mapping[int, Sequence[Example]]) -> Iterator[list[int]]:
        """A chunk of short prompts is too small a batch for the matrix products to reach their full rate."""
        numbers, tokens = list[int](), 0
        for number, examples in todo.items():
            size = sum(self._lengths.get(example.id, _JOINED_TOKENS) for example in examples)
            if numbers and (not self.method.joins_chunks or tokens + size > _JOINED_TOKENS):
                yield numbers
                numbers, tokens = [], 0
            numbers, tokens = [*numbers, number], tokens + size
        yield from [numbers] if numbers else ()

    def follow_ups(self, examples: Sequence[Example], ask: Ask) -> list[Any]:
        self._count_left_out(len(examples), ask)
        return list(self.method.follow_ups(self._context(examples, ask)))

    def run_follow_ups(self, indices: Sequence[int]) -> Iterator[tuple[int, chunks.Outcome]]:
        for index in indices:
            yield index, chunks.follow_up(self.method, self._model, index)

    def finish(self, examples: Sequence[Example], ask: Ask) -> chunks.Outcome:
        outcome = chunks.collect(self.method, self.method.finish(self._context(examples, ask)))
        outcome.audit_error = self._model.executor.audit.error if self._model else None
        if self._model and outcome.audit_error and is_half(self._model.adapter.dtype):
            say(
                f"In half precision, rounding moved a logit by up to {outcome.audit_error:.2g} in a sample of the "
                "prompts. A change of that size in one example is no finding."
            )
        return outcome

    def _check_fit(self, model: Model) -> None:
        """A toy model's ids mean nothing in a task of another size, even where they lie in its vocabulary."""
        made_for, given = model.adapter.dimensions, self.task.dimensions() if self.task else None
        if self.task and made_for and given and tuple(made_for) != tuple(given):
            raise PatchlensError(
                f"The model was trained on a task with the input vocabulary, output vocabulary and context "
                f"{tuple(made_for)}, but {self.task.name} has {tuple(given)}. Use the task options of its training."
            )

    def _count_unequal(self) -> str:
        assert self.task and self._model
        pairs = [example for example in self.task.examples() if example.corrupt_prompt is not None or example.swaps]
        count = sum(not chunks.is_equal_pair(self._model.encoder.encode(example)) for example in pairs)
        return (
            f" {count} of {len(pairs)} pairs differ in length: -P skip_unequal=true leaves them out." if count else ""
        )

    def _count_left_out(self, given: int, ask: Ask) -> None:
        filters = " and ".join(name for name in ("correct_only", "skip_unequal") if getattr(self.method, name))
        if not filters or not given:
            return
        used = ask("sql", "SELECT count(*) FROM examples WHERE run_id = $run").item()
        if not used:
            raise PatchlensError(f"With {filters}, none of the {given} examples is left.")
        if used < given:
            say(f"{self.method.name}: {filters} left out {given - used} of {given} examples.")

    @property
    def _model(self) -> Model | None:
        """The model, under the standing edits once those are prepared."""
        standing, intact = self.method._prepared.standing, self.request.model if self.request else None
        if intact is None or not standing:
            return intact
        return intact.under(lambda prompts: [edit for kind in standing for edit in kind.edits(intact, prompts)])

    def _context(self, examples: Sequence[Example], ask: Ask) -> Context:
        model, task = cast(Model, self._model), cast(Task, self.task)
        tokenize = partial(self.method.prompts_for, model)
        return Context(model, task, examples, partial(ask, "sql"), partial(ask, "tensor"), tokenize)
