from patchlens import Edit, Method, Row, option


class HeadSwap(Row):
    """The metric when one head takes its output from the corrupt prompt."""

    example_id: str
    layer: int
    head: int
    value: float


class SwapHeads(Method):
    """Swap each head's output for its output on the corrupt prompt."""

    tables = (HeadSwap,)
    metric: str = option("logit_diff", "What to measure.")
    position: str = option("all", "Where to swap.")

    def run(self, model, prompts):
        swap = Edit("z", at=self.position, value=[prompt.corrupt for prompt in prompts])
        sweep = model.sweep(prompts, model.each(swap), self.metric)
        yield HeadSwap.columns(**sweep.columns("layer", "head"))
