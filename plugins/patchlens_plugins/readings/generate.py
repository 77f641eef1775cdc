"""Generation."""

from collections.abc import Iterable

from patchlens import Example, Model, Prompt, Results, Row, option, required
from patchlens_plugins.interventions.knockout import UnderKnockout


class Generation(Row):
    """What the model wrote after each prompt."""

    table = "generations"
    example_id: str
    text: str = required("The continuation.")
    token_ids: list[int] = required("Its tokens, exactly as they were chosen.")
    tokens: list[str] = required("Those tokens as text.")


class Generate(UnderKnockout):
    """Continue each prompt. The task `generated` then studies what was written."""

    max_tokens: int = option(32, "The most tokens to write.", ge=1)
    temperature: float = option(0.0, "0 is greedy. Sampling is seeded per example.", ge=0)
    stop: str | None = option(None, "End once this text has been written.", min_length=1)

    joins_chunks = True
    tables = (Generation,)
    headline = "SELECT example_id, left(text, 100) AS text FROM generations WHERE run_id = $run LIMIT 10"

    def prompts_for(self, model: Model, examples: Iterable[Example | Prompt]) -> list[Prompt]:
        return model.tokenize(examples, answers=False)

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        for one in model.generate(
            prompts, self.max_tokens, temperature=self.temperature, seed=self.seed, stop=self.stop
        ):
            texts = model.token_texts(one.tokens)
            yield Generation(example_id=one.prompt.id, text=one.text, token_ids=list(one.tokens), tokens=texts)
