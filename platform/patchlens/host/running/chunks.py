"""Chunks: what is computed at once, committed at once, and sent to one worker."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import cast

import safetensors.torch

from patchlens.contracts.method import Method, Producer, Results
from patchlens.contracts.rows import Row, Rows, Saved
from patchlens.contracts.task import Example, Task
from patchlens.engine.model import Model
from patchlens.engine.text.prompts import Prompt
from patchlens.errors import PatchlensError


class ExampleRow(Row):
    table = "examples"
    example_id: str
    prompt: str | None
    answer: str | None
    wrong_answer: str | None
    subset: str | None
    problem: str | None
    tags: str
    token_ids: list[int]
    tokens: list[str]
    answer_ids: list[int]
    corrupt_ids: list[int] | None
    spans: str


@dataclass
class Outcome:
    """All that one chunk or follow-up gave."""

    rows: list[Rows] = field(default_factory=list)
    tensors: dict[str, bytes] = field(default_factory=dict)
    audit_error: float | None = None
    seconds: float = 0.0


def examples_of(task: Task) -> list[Example]:
    examples, seen = list(task.examples()), set()
    if not examples:
        raise PatchlensError(f"The task {task.name} has no examples.")
    for example in examples:
        if not isinstance(example.id, str) or example.id in seen:
            raise PatchlensError(f"The task {task.name} needs distinct text as ids, but gave {example.id!r}.")
        seen.add(example.id)
    return examples


def split(examples: Sequence[Example], size: int) -> list[list[Example]]:
    """Chunks of about `size` examples, which keep a problem's adjacent examples together."""
    chunks: list[list[Example]] = [[]]
    for _, problem in groupby(examples, lambda example: example.problem or (example.id,)):
        if len(chunks[-1]) >= size:
            chunks.append([])
        chunks[-1].extend(problem)
    return chunks


def compute(method: Method, model: Model | None, examples: Sequence[Example | Prompt]) -> Outcome:
    started = time.perf_counter()
    prompts = _usable(method, model, examples) if model else [Prompt(cast(Example, example)) for example in examples]
    outcome = collect(method, method.run(cast(Model, model), prompts) if prompts or not examples else ())
    if prompts:
        outcome.rows.append(_columns(ExampleRow, [_example_row(prompt, model) for prompt in prompts]))
    outcome.audit_error = model.executor.audit.error if model else None
    outcome.seconds = time.perf_counter() - started
    return outcome


def follow_up(method: Method, model: Model | None, index: int) -> Outcome:
    started = time.perf_counter()
    outcome = collect(method, method.run_follow_up(cast(Model, model), method._prepared.follow_ups[index]))
    outcome.audit_error = model.executor.audit.error if model else None
    outcome.seconds = time.perf_counter() - started
    return outcome


def _usable(method: Method, model: Model, examples: Sequence[Example | Prompt]) -> list[Prompt]:
    if method.correct_only and examples:
        prompts = model.tokenize(examples)
        right = model.under(None).score(prompts, "accuracy").tolist()
        examples = [prompt for prompt, is_right in zip(prompts, right, strict=True) if is_right]
    prompts = method.prompts_for(model, examples)
    return [prompt for prompt in prompts if is_equal_pair(prompt)] if method.skip_unequal else prompts


def is_equal_pair(prompt: Prompt) -> bool:
    return len(prompt.tokens) == len(prompt.corrupt.tokens)


def collect(producer: Producer, results: Results | None) -> Outcome:
    outcome, singles = Outcome(), defaultdict(list)
    declared = [table.table for table in producer.tables]
    for result in results or ():
        if isinstance(result, Saved):
            tensor = result.tensor.detach().cpu().contiguous()
            outcome.tensors[result.name] = safetensors.torch.save({"tensor": tensor})
        elif not isinstance(result, Row | Rows) or result.table not in declared:
            what = f"rows of {result.table!r}" if isinstance(result, Row | Rows) else f"a {type(result).__name__}"
            raise PatchlensError(f"{producer.name} yielded {what}, but its `tables` are {declared}.")
        elif isinstance(result, Row):
            singles[type(result)].append(vars(result))
        else:
            outcome.rows.append(result)
    outcome.rows += [_columns(table, records) for table, records in singles.items()]
    return outcome


def _columns(table: type[Row], records: Iterable[dict[str, object]]) -> Rows:
    return table.columns(**{name: [record[name] for record in records] for name in table.model_fields})


def _example_row(prompt: Prompt, model: Model | None) -> dict[str, object]:
    example, corrupt = prompt.example, vars(prompt).get("corrupt")  # Only if the method asked for it.
    wrong = (corrupt or prompt).example.wrong_answer
    return {
        "example_id": example.id,
        "prompt": example.prompt if isinstance(example.prompt, str) else None,
        "answer": _answer_text(example.answer),
        "wrong_answer": _answer_text(wrong),
        "subset": example.subset,
        "problem": example.problem,
        "tags": json.dumps(dict(example.tags), default=str),
        "token_ids": prompt.tokens,
        "tokens": model.token_texts(prompt.tokens) if model else [],
        "answer_ids": prompt.answer_tokens,
        "corrupt_ids": corrupt and corrupt.tokens,
        "spans": json.dumps(dict(prompt.spans)),
    }


def _answer_text(answer: object) -> str | None:
    if isinstance(answer, list | tuple):
        return _answer_text(answer[0]) if len(answer) == 1 else json.dumps(answer, ensure_ascii=False, default=int)
    return None if answer is None else str(answer)
