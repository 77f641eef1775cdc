"""How well the model does the task."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from patchlens import (
    Example,
    Model,
    PatchlensError,
    Prompt,
    Read,
    Results,
    Row,
    Run,
    View,
    example_ids,
    option,
    required,
)
from patchlens_plugins.common.decoding import decode_answers
from patchlens_plugins.common.intervals import Count, Mean, summary
from patchlens_plugins.interventions.knockout import UnderKnockout

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Evaluation(Row):
    """The model's prediction for each example."""

    example_id: str
    top_token: str = required("The most likely next token.")
    correct: bool = required("Whether greedy decoding gives the whole answer, or its first token if the task says so.")
    first_token_correct: bool = required("Whether the top token is the answer's first.")
    whole_answer_prob: float = required("The probability of all that `correct` asks for.")
    answer_prob: float = required("The probability of the answer's first token.")
    answer_rank: int | None = required("How many other tokens are at least as likely.")
    completion_correct: bool | None = required("Whether greedy decoding gives the whole completion, if there is one.")
    value: float = required("The chosen metric.")


class Evaluate(UnderKnockout):
    """Accuracy and the answer's probability, per example."""

    metric: str = option("logprob", "The metric to store beside them.")

    joins_chunks = True
    tables = (Evaluation,)
    views = (
        View(
            "evaluation_summary",
            "Accuracy and the mean metric, per subset.",
            summary(
                "evaluation",
                "",
                Count("n"),
                Mean("accuracy", "correct::INT", stderr="accuracy_stderr"),
                Mean("whole_answer_prob", "whole_answer_prob"),
                Mean("first_token_accuracy", "first_token_correct::INT"),
                Mean("answer_prob", "answer_prob"),
                Mean("completion_accuracy", "completion_correct::INT"),
                Mean("mean", "value", stderr="stderr"),
            ),
            accuracy="Share of examples whose whole answer greedy decoding gives.",
            accuracy_stderr="Its standard error.",
            whole_answer_prob="The mean probability of the whole answer.",
            first_token_accuracy="Share of examples whose top token is the answer's first.",
            answer_prob="The mean probability of that token.",
            completion_accuracy="Share of completions, such as whole chains of thought, that greedy decoding gives.",
        ),
    )
    headline = """SELECT * EXCLUDE (run_id, answer_prob) FROM evaluation_summary WHERE run_id = $run
        ORDER BY length(subset), subset LIMIT 30"""

    def prompts_for(self, model: Model, examples: Iterable[Example | Prompt]) -> list[Prompt]:
        """Accuracy is judged at the prompt's own end, wherever the metric is read."""
        return model.tokenize(examples)

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        if missing := [prompt.id for prompt in prompts if not prompt.right_answers]:
            raise PatchlensError(f"Example {missing[0]!r} has no answer, which this method needs.")
        tops, rank, first = _first_tokens(model, prompts)
        longer = [e for e, prompt in enumerate(prompts) if model.metric("accuracy").spans_several_tokens(prompt)]
        whole = first.with_whole(model, prompts, longer)
        value = (
            first.logprob
            if self.metric == "logprob"
            else model.score(model.as_scored(prompts, self.metric), self.metric)
        )
        yield Evaluation.columns(
            example_id=example_ids(prompts),
            top_token=model.token_texts(tops),
            correct=whole.is_right,
            first_token_correct=first.is_right,
            whole_answer_prob=whole.logprob.exp(),
            answer_prob=first.logprob.exp(),
            answer_rank=rank,
            completion_correct=_completions(model, prompts),
            value=value,
        )

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import text

        means = run.sql("FROM evaluation_summary WHERE run_id = $run ORDER BY length(subset), subset LIMIT 60")
        unnamed = "no subset" if means.height > 1 else "all"
        figure.set_size_inches(7, max(2.5, 1.2 + 0.25 * means.height))
        panel = figure.subplots()
        panel.barh([text((subset or unnamed)[:40]) for subset in means["subset"]], means["accuracy"])
        panel.set(xlabel="accuracy", xlim=(0, 1), ylim=(means.height - 0.5, -0.5))


class _Scores(NamedTuple):
    """Per example."""

    is_right: torch.Tensor
    logprob: torch.Tensor

    def with_whole(self, model: Model, prompts: list[Prompt], longer: list[int]) -> _Scores:
        """With those of the `longer` examples taken from all of their answers' tokens."""
        is_right, logprob = self.is_right.clone(), self.logprob.clone()
        if longer:
            logprob[longer] = model.score([prompts[e] for e in longer], "logprob_whole").cpu()
        if hopeful := [e for e in longer if is_right[e]]:
            is_right[hopeful] = model.score([prompts[e] for e in hopeful], "accuracy").bool().cpu()
        return _Scores(is_right, logprob)


def _first_tokens(model: Model, prompts: list[Prompt]) -> tuple[list[int], list[int | None], _Scores]:
    """The top tokens, the answers' ranks, and the scores of their first tokens.

    In a list such as `4` and `four`, an answer may begin with a bare space. It then counts up to its next token.
    """
    begun = [replace(p, right_answers=[p.up_to_visible(answer) for answer in p.right_answers]) for p in prompts]
    spaced = [e for e, prompt in enumerate(begun) if max(map(len, prompt.right_answers)) > 1]
    single = [replace(p, right_answers=[answer[:1] for answer in p.right_answers]) for p in prompts]
    final = model.read(prompts, "resid_post", "last", model.n_layers - 1).values[:, 0, 0]
    found = decode_answers(model, final, single)
    tops = found.top[:, 0].tolist()
    is_right = torch.tensor([top in prompt.right_tokens for prompt, top in zip(single, tops, strict=True)])
    rank = [None if e in spaced else rank for e, rank in enumerate(found.rank.tolist())]
    return tops, rank, _Scores(is_right, found.logprob.cpu()).with_whole(model, begun, spaced)


def _completions(model: Model, prompts: list[Prompt]) -> list[bool | None]:
    """Greedy decoding gives a text exactly if each of its tokens is the top one after those before it."""
    verdicts: dict[str, bool] = {}
    if chains := [prompt for prompt in prompts if prompt.completion_tokens]:
        at = [range(len(p.tokens) - 1, len(p.tokens) + len(p.completion_tokens) - 1) for p in chains]
        more = [prompt.completion_tokens[:-1] for prompt in chains]
        (final,) = model.read_many(chains, [Read("resid_post", at, model.n_layers - 1)], more=more)
        for e, prompt in enumerate(chains):
            verdicts[prompt.id] = not model.lens(final.of(e)[0], torch.tensor(prompt.completion_tokens)).rank.any()
    return [verdicts.get(prompt.id) for prompt in prompts]
