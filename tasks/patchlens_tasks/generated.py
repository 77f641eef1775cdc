"""The task `generated`: what a model wrote in an earlier run, token for token."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer

from patchlens import Example, Lab, PatchlensError, Resolved, Task, option, required


def _generations(name: Any, lab: Lab) -> Any:
    if not isinstance(name, str):
        return name
    run = lab.stored(name)
    if (run.method, run.status) != ("generate", "done"):
        raise PatchlensError(f"{run} is not a finished run of `generate`.")
    return run.sql(
        """SELECT run_id, example_id, e.token_ids AS prompt, e.tokens AS prompt_texts, g AS written
        FROM generations g JOIN examples e USING (run_id, example_id) WHERE run_id = $run
        ORDER BY length(example_id), example_id"""
    ).to_dicts()


class Generated(Task):
    """The continuations of a `generate` run, for a model with the same tokenizer. Each token written is an answer.

    The spans are `prompt` and `generated`.
    """

    run: Annotated[
        list[dict[str, Any]], Resolved(_generations), PlainSerializer(lambda rows: rows and rows[0]["run_id"])
    ] = required("The run's id or label.")
    step: Literal["each"] | int = option("each", "Which written token is the answer: an index, or `each`.")

    def examples(self) -> Iterator[Example]:
        steps = max(len(row["written"]["token_ids"]) for row in self.run)
        if self.step != "each" and not -steps <= self.step < steps:
            raise PatchlensError(f"There is no step {self.step}: the longest continuation has {steps} tokens.")
        for row in self.run:
            name, prompt, written = row["example_id"], row["prompt"], row["written"]["token_ids"]
            texts = dict(zip(prompt, row["prompt_texts"], strict=True))
            texts |= zip(written, row["written"].get("tokens") or (), strict=False)
            for step, token in enumerate(written):
                if self.step in ("each", step, step - len(written)):
                    spans = {"prompt": (0, len(prompt)), "generated": (len(prompt), len(prompt) + step)}
                    yield Example(
                        f"{name}/{step}",
                        prompt + written[:step],
                        token,
                        spans=spans,
                        problem=name,
                        tags={"step": step},
                        token_texts=texts,
                    )
