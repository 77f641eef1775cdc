"""One method finds the vector, and the other uses it."""

import torch

from patchlens import (
    Context,
    Edit,
    Listed,
    Method,
    Model,
    PatchlensError,
    Prompt,
    Results,
    Row,
    Saved,
    SavedTensor,
    option,
    required,
)


class Residual(Row):
    """Each example's residual at the last token."""

    table = "steering_residuals"
    example_id: str
    is_target: bool = required("Whether it is of the class to steer toward.")
    residual: list[float] = required("The vector.")


class SteeringVector(Method):
    """Save, as `vector`, the mean residual of one class less that of all others."""

    tables = (Residual,)
    headline = "SELECT is_target, count(*) AS n FROM steering_residuals WHERE run_id = $run GROUP BY ALL ORDER BY ALL"

    layer: int = required("The layer whose input is read.")
    tag: str = option("mood", "The tag that gives the class.")
    toward: str = option("positive", "The class to steer toward.")

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        yield Residual.columns(
            example_id=[prompt.id for prompt in prompts],
            is_target=[prompt.example.tags.get(self.tag) == self.toward for prompt in prompts],
            residual=model.read(prompts, "resid_pre", layers=[self.layer]).values[:, 0, 0],
        )

    def finish(self, context: Context) -> Results:
        rows = context.sql("FROM steering_residuals WHERE run_id = $run ORDER BY example_id")
        if rows["is_target"].n_unique() < 2:
            raise PatchlensError(f"Some examples, and not all, must have {self.tag}={self.toward}.")
        target, others = (torch.tensor(rows.filter(is_target=side)["residual"].to_list()) for side in (True, False))
        yield Saved("vector", target.mean(0) - others.mean(0))


class Steered(Row):
    """The metric and the continuation under steering."""

    example_id: str
    strength: float = required("The multiple of the vector that is added.")
    value: float
    text: str = required("The continuation.")


class Steer(Method):
    """Add a saved vector at the last token of the prompt, and at each generated token."""

    tables = (Steered,)
    headline = "SELECT strength, avg(value) AS mean FROM steered WHERE run_id = $run GROUP BY ALL ORDER BY ALL"

    vector: SavedTensor = required("The vector, as RUN:vector.")
    layer: int = required("The layer to whose input it is added.")
    strengths: Listed[float] = option((-2.0, 0.0, 2.0), "Multiples of the vector.")
    metric: str = option("positivity", "The metric.")
    max_tokens: int = option(12, "Tokens to generate.", ge=1)

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        assert self.vector is not None
        for strength in self.strengths:
            edits = [
                Edit("resid_pre", self.layer, at=at, value=strength * self.vector, add=True)
                for at in ("last", "generated")
            ]
            yield Steered.columns(
                example_id=[prompt.id for prompt in prompts],
                strength=strength,
                value=model.score(prompts, self.metric, edits[:1]),
                text=[one.text for one in model.generate(prompts, self.max_tokens, edits)],
            )
