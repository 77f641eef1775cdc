"""Information-flow trees (Dutta et al. 2024, section 6.3)."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from patchlens import Context, Listed, Model, PatchlensError, Prompt, Results, Row, Run, View, option, required
from patchlens_plugins.common.decoding import answers_of
from patchlens_plugins.interventions.knockout import UnderKnockout

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_NODES = 5000


class Node(Row):
    """A head in an example's tree: one row per node and parent."""

    table = "flow_nodes"
    example_id: str
    node_id: int = required("The node, unique within its example.")
    parent_id: int | None = required("The node that reads what this one writes. Null for an answer writer.")
    depth: int = required("Steps from the nearest answer writer.")
    layer: int
    head: int
    target_position: int = required("The token at which the head writes.")
    source_position: int = required("The token to which it attends most.")
    written: str = required("The top token of what it writes.")
    probability: float = required("That token's probability.")
    source_token: str = required("The prompt's token at the source.")
    source_content: str = required("The top token of the residual that the head reads there.")
    region: str | None = required("The region in which the source lies.")
    reads_answer: bool = required("Whether the source is an occurrence of the answer.")


class Tree(Row):
    """One row per example, also if it has no answer writer and so no tree."""

    table = "flow_trees"
    example_id: str
    writers: int = required("Heads that write the answer at the last token, before any cap.")
    nodes: int = required("Nodes in the tree.")
    cut: bool = required("Whether a cap left any head out.")


class Writer(NamedTuple):
    probability: float
    layer: int
    head: int
    token: int
    source: int


class Question(NamedTuple):
    """Which heads below `layer` wrote at `position` what that layer reads there? At the top: which wrote the answer?"""

    example: int
    position: int
    layer: int


@dataclass
class _Growing:
    writers: int = 0
    cut: bool = False
    nodes: dict[tuple[int, int, int], tuple[int, int, Writer]] = field(default_factory=dict)  # Number and depth.
    links: list[tuple[tuple[int, int, int], int | None]] = field(default_factory=list)


class Flow(UnderKnockout):
    """From each head that writes the answer, follow attention back through the heads that wrote what it reads.

    A node's children are the earlier heads whose result, at the token to which it attends most, has the same top token
    as the residual there. A branch ends at layer 0 or position 0. Shared subtrees are expanded once.
    """

    widths: Listed[int] = option(
        (8, 4, 3, 2, 1),
        "The most answer writers, then the most children at each depth. The last repeats.",
        min_length=1,
    )
    max_nodes: int = option(200, f"The most nodes in a tree, up to {MAX_NODES}.", ge=1, le=MAX_NODES)
    regions: Listed[str] = option(
        ("few_shot", "question", "generated"), "Spans by which to class sources, if the task has them."
    )
    norm: bool = option(True, "Apply the final norm before unembedding.")

    tables = (Node, Tree)
    views = (
        View(
            "flow_summary",
            "The size of the trees, per subset.",
            """SELECT run_id, subset, count(*) AS n, count_if(writers = 0) AS without_writer, avg(writers) AS writers,
                avg(nodes) AS nodes, count_if(cut) AS cut FROM flow_trees JOIN examples USING (run_id, example_id)
                GROUP BY ALL""",
            without_writer="Examples in which no head writes the answer.",
            writers="Answer writers per example.",
            nodes="Nodes per example.",
            cut="Trees that a cap made smaller.",
        ),
        View(
            "answer_sources",
            "Heads of the trees that attend to an occurrence of the answer, by region.",
            """SELECT run_id, subset, region, layer, head, count(DISTINCT example_id) AS n
            FROM flow_nodes JOIN examples USING (run_id, example_id) WHERE reads_answer GROUP BY ALL""",
        ),
    )
    headline = (
        "SELECT * EXCLUDE (run_id) FROM flow_summary WHERE run_id = $run ORDER BY length(subset), subset LIMIT 30"
    )

    def prepare(self, context: Context) -> Any:
        if min(self.widths) < 0:
            raise PatchlensError("No width of a tree can be negative.")
        spans = {name for example in context.examples for name in example.spans}
        strange = [name for name in self.regions if name not in spans]
        if strange and self.regions != Flow.model_fields["regions"].default:
            raise PatchlensError(
                f"No example has the region {strange[0]!r}. The spans are: {', '.join(sorted(spans))}."
            )

    def run(self, model: Model, prompts: list[Prompt]) -> Results:
        answers = answers_of(prompts).to(model.device)
        keys, trees = model.token_keys(prompts), [_Growing() for _ in prompts]
        known: dict[object, tuple[int, list[Writer]]] = {}

        def key(question: Question) -> object:
            e, position, layer = question
            return (keys[e][position], layer) if layer < model.n_layers else question

        frontier: list[tuple[Question, int | None]]
        frontier, depth = [(Question(e, len(p.tokens) - 1, model.n_layers), None) for e, p in enumerate(prompts)], 0
        while frontier:
            new = {key(question): question for question, _ in frontier if key(question) not in known}
            replies = self._ask(model, prompts, answers, list(new.values()))
            known |= {key(question): reply for question, reply in replies.items()}
            asked, frontier, width = frontier, [], self.widths[min(depth, len(self.widths) - 1)]
            for question, parent in asked:
                tree, (_, writers) = trees[question.example], known[key(question)]
                tree.writers += len(writers) if parent is None else 0
                for rank, writer in enumerate(writers):
                    name = writer.layer, writer.head, question.position
                    if rank >= width or (name not in tree.nodes and len(tree.nodes) == self.max_nodes):
                        tree.cut = True
                        continue
                    if name not in tree.nodes:
                        frontier.append((Question(question.example, writer.source, writer.layer), len(tree.nodes)))
                        tree.nodes[name] = len(tree.nodes), depth, writer
                    tree.links.append((name, parent))
            depth += 1

        for e, (prompt, tree) in enumerate(zip(prompts, trees, strict=True)):
            yield Tree(example_id=prompt.id, writers=tree.writers, nodes=len(tree.nodes), cut=tree.cut)
            occurrences = {*prompt.spans.get("answer", ()), *prompt.spans.get("answer_in_shots", ())}
            for name, parent in tree.links:
                number, depth, writer = tree.nodes[name]
                content, _ = known[key(Question(e, writer.source, writer.layer))]
                texts = model.token_texts([writer.token, prompt.tokens[writer.source], content])
                yield Node(
                    example_id=prompt.id,
                    node_id=number,
                    parent_id=parent,
                    depth=depth,
                    layer=writer.layer,
                    head=writer.head,
                    target_position=name[2],
                    source_position=writer.source,
                    written=texts[0],
                    probability=writer.probability,
                    source_token=texts[1],
                    source_content=texts[2],
                    region=next((name for name in self.regions if writer.source in prompt.spans.get(name, ())), None),
                    reads_answer=writer.source in occurrences or prompt.tokens[writer.source] == prompt.answer,
                )

    def _ask(
        self, model: Model, prompts: list[Prompt], answers: torch.Tensor, questions: list[Question]
    ) -> dict[Question, tuple[int, list[Writer]]]:
        """For each question, the token in question and the heads that write it, the most confident first."""
        layers_at: list[dict[int, list[int]]] = [{} for _ in prompts]
        for e, position, layer in questions:
            layers_at[e].setdefault(position, []).append(layer)
        replies: dict[Question, tuple[int, list[Writer]]] = {}
        layers = range(min(model.n_layers, max((question.layer + 1 for question in questions), default=1)))
        wanted, sites = [sorted(at) for at in layers_at], ["result", "pattern", "resid_pre"]
        for examples, at, (results, patterns, residuals) in model.stream(prompts, sites, wanted, layers):
            cells = [
                (i, p, Question(e, position, layer))
                for i, e in enumerate(examples)
                for p, position in enumerate(at[i])
                for layer in layers_at[e][position]
            ]
            i, p, tops = torch.tensor([(i, p, question.layer) for i, p, question in cells], device=model.device).T
            if tops[0] == model.n_layers:
                tokens = answers[[question.example for _, _, question in cells]]
            else:
                tokens = model.lens(residuals[i, tops, p], torch.tensor(0), norm=self.norm).top[:, 0]
                tops = tops * torch.tensor([question.position > 0 for _, _, question in cells], device=model.device)
            replies |= {
                question: (token, list[Writer]())
                for (_, _, question), token in zip(cells, tokens.tolist(), strict=True)
            }
            cell, layer = (torch.arange(len(layers), device=model.device) < tops[:, None]).nonzero().T
            if not len(cell):
                continue
            vectors = results[i[cell], layer, p[cell]]
            row, head = (model.top_among(vectors, tokens[cell, None, None], norm=self.norm) >= 0).nonzero().T
            if not len(row):
                continue
            cell, layer = cell[row], layer[row]
            probability = model.lens(vectors[row, head], tokens[cell], norm=self.norm).logprob.exp()
            padding = patterns.new_tensor([patterns.shape[-1] - len(prompts[e].tokens) for e in examples]).long()
            source = (patterns[i[cell], layer, p[cell], head].argmax(-1) - padding[i[cell]]).clamp(0)
            for c, *parts in zip(
                *(x.tolist() for x in (cell, probability, layer, head, tokens[cell], source)), strict=True
            ):
                replies[cells[c][2]][1].append(Writer(*parts))
        return {question: (token, sorted(writers, reverse=True)) for question, (token, writers) in replies.items()}

    @staticmethod
    def plot(run: Run, figure: Figure) -> None:
        """The largest tree that can be read at a glance."""
        from patchlens_plugins.circuits.drawing import draw_tree

        query = """FROM flow_nodes WHERE run_id = $run AND example_id =
            (SELECT example_id FROM flow_trees WHERE run_id = $run AND nodes > 0 ORDER BY abs(nodes - 16), example_id
            LIMIT 1)"""
        draw_tree(run.sql(query), figure)
