"""How a task's tags are distributed."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from patchlens import Context, Listed, Method, Model, PatchlensError, Prompt, Results, Row, Run, View, option, required

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Count(Row):
    """How often a tag has a value, within one chunk."""

    table = "tag_counts"
    tag: str = required("The tag.")
    value: str = required("Its value, as text.")
    n: int


class Histogram(Method):
    """Count the values of a task's tags. It needs no model."""

    needs_model = False

    tags: Listed[str] = option((), "The tags. Default: all.")

    tables = (Count,)
    views = (
        View(
            "histogram",
            "How often each tag has each value.",
            "SELECT run_id, tag, value, sum(n)::BIGINT AS n FROM tag_counts GROUP BY ALL",
            value="The value, as text.",
        ),
    )
    headline = "SELECT tag, value, n FROM histogram WHERE run_id = $run ORDER BY n DESC, tag, value LIMIT 10"

    def prepare(self, context: Context) -> None:
        known = dict.fromkeys(tag for example in context.examples for tag in example.tags)
        if missing := [tag for tag in self.tags if tag not in known]:
            raise PatchlensError(f"The examples have no tag {missing[0]!r}. They have: {', '.join(known) or 'none'}.")

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        tags = [prompt.example.tags for prompt in prompts]
        counts = Counter((tag, str(own[tag])) for own in tags for tag in own if not self.tags or tag in self.tags)
        yield from (Count(tag=tag, value=value, n=n) for (tag, value), n in counts.items())

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        from patchlens.figures import facets, text

        counts = run.sql("FROM histogram WHERE run_id = $run ORDER BY try_cast(value AS DOUBLE), value")
        for panel, part in facets(counts, figure, "tag", size=(2.6, 2.2)):
            step = -(-part.height // 8) or 1
            panel.bar(range(part.height), part["n"])
            panel.set_xticks(
                range(0, part.height, step), [text(value[:12]) for value in part["value"][::step]], rotation=45
            )
