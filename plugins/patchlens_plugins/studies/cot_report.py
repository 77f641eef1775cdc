"""The cot study's report: counterparts of the paper's figures, each drawn from one query."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import polars as pl

from patchlens import Report, Run, Section
from patchlens.figures import Figure, heatmaps
from patchlens_plugins.circuits.drawing import draw_tree
from patchlens_plugins.studies import cot_figures as figures
from patchlens_plugins.studies import cot_queries as queries
from patchlens_plugins.studies.cot_findings import findings
from patchlens_plugins.studies.statistics import HOW_TO_READ

_NO_ROWS = "SELECT 'This step had no examples.' WHERE false"


def write(runs: Mapping[str, Run], correct_only: bool, knockout_at: str | None) -> Report:
    """A step is missing from `runs` if it had no examples. `knockout_at` is None if no head was pruned."""
    ids = defaultdict(lambda: "false", {name: f"run_id = '{run.run_id}'" for name, run in runs.items()})
    info = runs["accuracy"].info
    heads = info["n_layers"] * info["n_heads"]
    weights = " Random weights." if info["model_options"].get("weights") == "random" else ""
    pruned = "On the whole model, since no head could be pruned."
    if knockout_at:
        where = "the last token" if knockout_at == "last" else knockout_at
        pruned = f"On the pruned model of Table 1, with its heads ablated at {where}."

    def section(
        title: str, caption: str, step: str, sql: str, draw: Callable[[pl.DataFrame, Figure], None] | None = None
    ) -> Section:
        if step not in runs:
            return Section(title, caption + weights, "No examples.", _NO_ROWS)
        sample = runs[step].sql("SELECT count(*), count(DISTINCT problem) FROM examples WHERE run_id = $run")
        count, problems = sample.row(0)
        return Section(title, caption + weights, f"{count} examples from {problems} problems.", sql, draw)

    def by_head(value: str, *by: str, shared: bool = True) -> Callable[[pl.DataFrame, Figure], None]:
        return lambda frame, figure: heatmaps(frame, figure, "head", "layer", value, *by, shared=shared)

    def tree(number: int, wanted: int) -> Section:
        """For the paper's subtask, or if it has no tree, for the next that has."""
        if "flow" not in runs:
            return section(f"Figure {number}. A flow tree", pruned, "flow", _NO_ROWS)
        grown = runs["flow"].sql("SELECT subset::INT FROM flow_summary WHERE run_id = $run AND nodes > 0").to_series()
        subtask = min(grown, key=lambda other: (other < wanted, other), default=wanted)
        sql = f"""FROM flow_nodes WHERE {ids["flow"]} AND example_id = (
            SELECT example_id FROM flow_trees JOIN examples USING (run_id, example_id)
            WHERE {ids["flow"]} AND subset = '{subtask}' AND nodes > 0 ORDER BY abs(nodes - 12), example_id LIMIT 1)"""
        caption = (
            "Each head, the token it writes, the position and token it attends to, "
            f"and what the residual holds there. {pruned}"
        )
        return Section(
            f"Figure {number}. A flow tree for subtask {subtask}",
            caption + weights,
            "The one example whose tree is nearest 12 nodes.",
            sql,
            draw_tree,
        )

    def tokens(title: str, caption: str, spans: str) -> Section:
        if "attention" not in runs:
            return section(title, caption, "attention", _NO_ROWS)
        sql = f"""WITH one AS (FROM examples WHERE {ids["attention"]} ORDER BY subset::INT, example_id LIMIT 1)
            SELECT span, key_index, tokens[key_index + 1] AS token, weight
            FROM attention_patterns JOIN one USING (run_id, example_id), unnest({spans}) s(span)
            WHERE list_contains(json_extract(spans, span)::INT[], key_index) AND key_index > 0 ORDER BY key_index"""
        return Section(
            title,
            f"{caption} Token 0, on which heads rest, is left out.{weights}",
            "One example, of the earliest subtask.",
            sql,
            figures.draw_tokens,
        )

    largest_sets = queries.largest_sets(runs["pruning"]) if "pruning" in runs else _NO_ROWS
    sections = [
        section(
            "Accuracy per subtask",
            "Top-token accuracy given the right chain so far. "
            "'Whole chain' is the share of problems whose whole chain and verdict "
            "are right under greedy decoding. Published for Llama-2 7B: "
            "35.9% on fictional and 52.5% on false ontologies.",
            "accuracy",
            f"""SELECT task_options->>'ontology' AS ontology, subset::INT AS subtask, n, accuracy,
                completion_accuracy AS whole_chain
            FROM evaluation_summary JOIN runs USING (run_id) WHERE {ids["accuracy"]} OR {ids["accuracy-false"]}
            ORDER BY ALL""",
            figures.draw_accuracy,
        ),
        section(
            "Decision scores",
            "All heads are mean-ablated at the last token, and one is restored: "
            "the share of the answer's probability that returns. "
            "Each panel has its own scale.",
            "decision",
            f"SELECT subset AS subtask, layer, head, effect FROM patching_summary WHERE {ids['decision']}",
            by_head("effect", "subtask", shared=False),
        ),
        section(
            "Copy scores",
            "Attention from the last token to the answer's source in the question, on the copy subtasks.",
            "attention",
            f"""SELECT subset AS subtask, layer, head, mean AS attention FROM attention_summary
            WHERE {ids["attention"]} AND key = 'source' AND subset IN ('1', '3', '7')""",
            by_head("attention", "subtask"),
        ),
        section(
            "Induction scores",
            "All heads are mean-ablated at B1, B2 or C, and one is restored: "
            "the share of the KL divergence that goes, averaged over the three.",
            "induction",
            queries.induction_scores(runs["induction"]) if "induction" in runs else _NO_ROWS,
            by_head("score"),
        ),
        section(
            "Figure 2. The heads of one kind, on every subtask",
            "Only the heads that one kind of subtask needs for 90% of its accuracy are kept. "
            "'only' keeps those that no other kind needs, "
            "and has no panel if there are none.",
            "overlap",
            f"""SELECT set_name AS kept, subset::INT AS subtask, relative AS relative_accuracy,
                1 - size / {heads} AS share_of_heads
            FROM ablation_summary WHERE {ids["overlap"]} ORDER BY ALL""",
            figures.draw_overlap,
        ),
        section(
            "Figure 3. Accuracy as heads are pruned",
            "Heads are mean-ablated at the last token, least important first. 'median': "
            "by distance from the median of the subtask's "
            "decision score. 'paper': by distance from the mean of the induction score. "
            "Ranked on other problems than those measured.",
            "pruning",
            f"""SELECT subset AS subtask, set_name AS "order", size AS heads_removed, relative AS relative_accuracy
            FROM ablation_summary WHERE {ids["pruning"]} AND set_name IN ('median', 'paper', 'random')""",
            figures.curves("heads_removed", "relative_accuracy", "order", "subtask"),
        ),
        section(
            "Table 1. The most heads that can go",
            f"The largest set, of {heads} heads, that keeps 90% of accuracy. "
            "For Llama-2 7B the paper gives 475 to 663 of 1,024.",
            "pruning",
            f"""SELECT subset::INT AS subtask, max(n) AS examples, max(size) FILTER (set_name = 'median') AS removed,
                max(relative) FILTER (set_name = 'median') AS relative_accuracy,
                max(size) FILTER (set_name = 'paper') AS in_the_papers_order,
                    max(size) FILTER (set_name = 'random') AS in_random_order
            FROM ({largest_sets}) GROUP BY ALL ORDER BY ALL""",
        ),
        section(
            "Figure 4. Token mixing",
            "Test accuracy in telling related, negated and unrelated words apart from their two residuals, "
            "before each layer. "
            "Layer 0 is the embedding, chance is 1/3, and the control is trained on shuffled labels.",
            "probes",
            f"""SELECT probe, subset AS shots, layer, score AS accuracy FROM probes WHERE {ids["probes"]}
            UNION ALL SELECT probe, 'control', layer, avg(control) FROM probes WHERE {ids["probes"]} GROUP BY ALL""",
            figures.curves("layer", "accuracy", "shots", "probe", size=(4.8, 3.4)),
        ),
        section(
            "Figure 5. Context abidance",
            "The share of tokens, in the question and the chain, "
            f"at which a head's top token makes a bigram of the prompt. {pruned}",
            "lens",
            f"SELECT subset AS subtask, layer, head, abidance FROM context_abidance_summary WHERE {ids['lens']}",
            by_head("abidance", "subtask"),
        ),
        section(
            "Figure 6. Answer writers",
            "The answer's probability in a head's output where it is the top token, and 0 elsewhere, "
            f"averaged over examples. {pruned}",
            "lens",
            f"""SELECT subset AS subtask, layer, head, avg(answer_prob * (answer_rank = 0)::INT) AS probability
            FROM logit_lens JOIN examples USING (run_id, example_id) WHERE {ids["lens"]} GROUP BY ALL""",
            by_head("probability", "subtask"),
        ),
        section(
            "Figure 7. Where the answer is collected",
            "Heads of the flow trees that attend most to an occurrence of the answer, "
            f"by the region in which it lies. {pruned}",
            "flow",
            f"SELECT subset AS subtask, region, layer, head, n FROM answer_sources WHERE {ids['flow']}",
            lambda frame, figure: figures.draw_sources(frame, figure, info["n_layers"], info["n_heads"]),
        ),
        tokens(
            "Figure 9. Attention over the question",
            "The last token's attention, averaged over all heads.",
            "['question']",
        ),
        tokens(
            "Figures 10 to 12. Attention over the shots",
            "The same, for each shot.",
            "list_filter(json_keys(spans), lambda k: k LIKE 'shot%')",
        ),
        tree(13, 1),
        tree(14, 5),
        section(
            "Sizes of the trees",
            "Examples without an answer writer have no tree. A tree is cut if a cap left a head out.",
            "flow",
            "SELECT subset::INT AS subtask, * EXCLUDE (run_id, "
            f"subset) FROM flow_summary WHERE {ids['flow']} ORDER BY 1",
        ),
    ]
    intro = (
        f"The analyses of Dutta et al. (2024) on {info['model']}: "
        f"{info['n_layers']} layers of {info['n_heads']} heads, in {info['dtype']}.{weights} "
        "After the accuracies, they use "
        f"{'only the examples that the model gets right' if correct_only else 'all examples'}. "
        f"{HOW_TO_READ}"
    )
    if "decision" in runs:
        intro += f" Rounding moves logits by about {runs['decision'].info['audit_error'] or 0:.1g}."
    return Report(f"How to think step-by-step: {info['model']}", intro, sections, findings(runs))
