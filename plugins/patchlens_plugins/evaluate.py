"""How well the model does the task."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from patchlens import Model, Prompt, Read, Results, Row, Run, View, example_ids, option, required
from patchlens_plugins.decoding import answers_of, decode
from patchlens_plugins.knockout import UnderKnockout

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Evaluation(Row):
    """The model's prediction for each example."""

    example_id: str
    top_token: str = required("The most likely next token.")
    correct: bool = required("Whether that is the answer's first token.")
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
            """SELECT run_id, subset, count(*) AS n, avg(correct::INT) AS accuracy, avg(answer_prob) AS answer_prob,
                avg(completion_correct::INT) AS completion_accuracy, avg(value) AS mean,
                stddev_samp(value) / sqrt(count(value)) AS stderr
            FROM evaluation JOIN examples USING (run_id, example_id) GROUP BY ALL""",
            accuracy="Share of examples whose top token is the answer's first.",
            answer_prob="The mean probability of that token.",
            completion_accuracy="Share of completions, such as whole chains of thought, that greedy decoding gives.",
        ),
    )
    headline = (
        "SELECT * EXCLUDE (run_id) FROM evaluation_summary WHERE run_id = $run ORDER BY length(subset), subset LIMIT 30"
    )

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        answers, edits, last = answers_of(prompts), self.standing(model, prompts), [model.n_layers - 1]
        found = decode(model, model.read(prompts, "resid_post", "last", last, edits).values[:, 0, 0], answers)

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
            top_token=model.token_texts(found.top[:, 0].tolist()),
            correct=found.top[:, 0].cpu() == answers,
            answer_prob=found.logprob.exp(),
            answer_rank=found.rank,
            completion_correct=[whole.get(prompt.id) for prompt in prompts],
            value=found.logprob if self.metric == "logprob" else model.score(prompts, self.metric, edits),
        )

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import text

        summary = run.sql("FROM evaluation_summary WHERE run_id = $run ORDER BY length(subset), subset")
        panel = figure.subplots()
        panel.bar([text(subset or "all") for subset in summary["subset"]], summary["accuracy"])
        panel.set(xlabel="subset", ylabel="accuracy", ylim=(0, 1))
