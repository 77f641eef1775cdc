"""The steps of a run that need the model. They happen in this process, or in a Ray worker."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from patchlens.contracts.method import Context, Method
from patchlens.contracts.task import Example, Task
from patchlens.engine.model import Model
from patchlens.engine.prompts import Prompt
from patchlens.host import chunks
from patchlens.host.loading import ModelRequest

# Calls a method of the stored run, `sql` or `tensor`, with one argument.
Ask = Callable[[str, str], Any]
_TOKENS_KEPT = 2**20


@dataclass
class Job:
    method: Method
    task: Task | None
    request: ModelRequest | None
    _checked: dict[str, Prompt] = field(default_factory=dict)  # By example, until its chunk comes.

    def begin(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Load the model, and refuse any example that it cannot run. Returns the model's columns of `runs`."""
        if self.request is None:
            return {}
        model = self.request.shared_model()
        room = _TOKENS_KEPT
        for example in examples:
            (prompt,) = model.tokenize(example)
            if (room := room - len(prompt.tokens)) >= 0:
                self._checked[example.id] = prompt
        model.seed = self.method.seed
        model.executor.audit.start()
        dtype = str(model.adapter.dtype).removeprefix("torch.")
        return {"device": str(model.device), "dtype": dtype, "n_layers": model.n_layers, "n_heads": model.n_heads}

    def prepare(self, examples: Sequence[Example], ask: Ask) -> Any:
        return self.method.prepare(self._context(examples, ask))

    def compute(self, todo: Mapping[int, Sequence[Example]]) -> Iterator[tuple[int, chunks.Outcome]]:
        for number, examples in todo.items():
            inputs = [self._checked.pop(example.id, example) for example in examples]
            yield number, chunks.compute(self.method, self._model, inputs)

    def finish(self, examples: Sequence[Example], ask: Ask) -> chunks.Outcome:
        outcome = chunks.collect(self.method, self.method.finish(self._context(examples, ask)))
        outcome.audit_error = self._model.executor.audit.error if self._model else None
        return outcome

    @property
    def _model(self) -> Model | None:
        return self.request.model if self.request else None

    def _context(self, examples: Sequence[Example], ask: Ask) -> Context:
        model, task = cast(Model, self._model), cast(Task, self.task)
        return Context(model, task, examples, partial(ask, "sql"), partial(ask, "tensor"))
