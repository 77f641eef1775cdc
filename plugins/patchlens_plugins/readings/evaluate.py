"""How well the model does the task."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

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
from patchlens_plugins.common.decoding import decode, decode_answers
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
    answer_rank: int = required("How many other tokens are at least as likely.")
    completion_correct: bool | None = required("Whether greedy decoding gives the whole completion, if there is one.")
    value: float = required("The chosen metric.")


class Evaluate(UnderKnockout):
    """Accuracy and the answer's probability, per example."""

    metric: str = option("logprob", "The metric to store beside them.")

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

    def _score(self, model: Model, prompts: list[Prompt], metric: str) -> torch.Tensor:
        scored = model.as_scored(prompts, metric)
        return model.score(scored, metric, self.standing(model, scored)).cpu()

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        if missing := [prompt.id for prompt in prompts if not prompt.right_answers]:
            raise PatchlensError(f"Example {missing[0]!r} has no answer, which this method needs.")
        last = [model.n_layers - 1]
        final = model.read(prompts, "resid_post", "last", last, self.standing(model, prompts))
        found = decode_answers(model, final.values[:, 0, 0], prompts)
        tops = found.top[:, 0].tolist()
        begins_right = torch.tensor(
            [
                any(answer[0] == top for answer in prompt.right_answers)
                for prompt, top in zip(prompts, tops, strict=True)
            ]
        )

        correct, logprob = begins_right.clone(), found.logprob.cpu().clone()
        if longer := [e for e, prompt in enumerate(prompts) if model.metric("accuracy").spans_several_tokens(prompt)]:
            logprob[longer] = self._score(model, [prompts[e] for e in longer], "logprob_whole")
        if hopeful := [e for e in longer if begins_right[e]]:
            correct[hopeful] = self._score(model, [prompts[e] for e in hopeful], "accuracy").bool()

        # Greedy decoding gives a text exactly if each of its tokens is the top one after those before it.
        whole: dict[str, bool] = {}
        if chains := [prompt for prompt in prompts if prompt.completion_tokens]:
            at = [range(len(p.tokens) - 1, len(p.tokens) + len(p.completion_tokens) - 1) for p in chains]
            more = [prompt.completion_tokens[:-1] for prompt in chains]
            (final,) = model.read_many(chains, [Read("resid_post", at, last)], self.standing(model, chains), more=more)
            for e, prompt in enumerate(chains):
                whole[prompt.id] = not decode(model, final.of(e)[0], torch.tensor(prompt.completion_tokens)).rank.any()

        yield Evaluation.columns(
            example_id=example_ids(prompts),
            top_token=model.token_texts(tops),
            correct=correct,
            first_token_correct=begins_right,
            whole_answer_prob=logprob.exp(),
            answer_prob=found.logprob.exp(),
            answer_rank=found.rank,
            completion_correct=[whole.get(prompt.id) for prompt in prompts],
            value=found.logprob if self.metric == "logprob" else self._score(model, prompts, self.metric),
        )

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import text

        means = run.sql("FROM evaluation_summary WHERE run_id = $run ORDER BY length(subset), subset")
        panel = figure.subplots()
        panel.bar([text(subset or "all") for subset in means["subset"]], means["accuracy"])
        panel.set(xlabel="subset", ylabel="accuracy", ylim=(0, 1))
