"""The queries by which the cot study's sweeps decide which heads its later runs ablate."""

from collections.abc import Mapping

from patchlens import Run

KEPT_ACCURACY = 0.9


def usable(condition: str, correct_only: bool) -> str:
    """The examples of the accuracy run that a later step can use. The condition may name the problem's `number`."""
    return f"""SELECT example_id, (tags->>'problem')::INT AS number
    FROM evaluation JOIN examples USING (run_id, example_id)
    WHERE run_id = $run AND (correct OR NOT {correct_only}) AND {condition}"""


def induction_scores(run: Run) -> str:
    return f"""SELECT layer, head, avg(effect) AS score FROM (
        SELECT layer, head, avg(value - corrupt) / nullif(avg(clean - corrupt), 0) AS effect
        FROM patching JOIN patching_baselines USING (run_id, example_id, position)
        WHERE run_id = '{run.run_id}' GROUP BY layer, head, position) GROUP BY ALL"""


def orders(runs: Mapping[str, Run], half: int) -> str:
    """Every pruning order, least important head first, from the problems below `half`.

    `median` is per subtask. `paper` is the induction score's distance from its mean. The three kinds use the rule of
    `median` on their own score. Without a run of induction, its two orders are left out.
    """
    restored = f"""FROM patching JOIN patching_baselines USING (run_id, example_id, position)
        JOIN examples e USING (run_id, example_id)
        WHERE run_id = '{runs["decision"].run_id}' AND (tags->>'problem')::INT < {half}"""
    effect = "avg(value - corrupt) / nullif(avg(clean - corrupt), 0)"
    scores = [
        f"SELECT 'median' AS set_name, e.subset, layer, head, {effect} AS score {restored} GROUP BY ALL",
        f"SELECT 'decision', NULL, layer, head, {effect} {restored} AND (tags->>'kind') = 'decision' GROUP BY ALL",
        f"""SELECT 'copy', NULL, layer, head, avg(mass) FROM attention JOIN examples USING (run_id, example_id)
            WHERE run_id = '{runs["attention"].run_id}' AND key = 'source' AND (tags->>'kind') = 'copy'
                AND (tags->>'problem')::INT < {half} GROUP BY ALL""",
    ]
    if "induction" in runs:
        induction = induction_scores(runs["induction"])
        scores.append(
            f"SELECT name, NULL, layer, head, score FROM ({induction}), unnest(['induction', 'paper']) t(name)"
        )
    return f"""WITH scores AS ({" UNION ALL ".join(scores)}),
    distances AS (
        SELECT *, abs(score - CASE set_name WHEN 'paper' THEN avg(score) OVER w ELSE median(score) OVER w END) AS
        distance
        FROM scores WHERE score NOT NULL WINDOW w AS (PARTITION BY set_name, subset))
    SELECT set_name, subset, layer, head,
        row_number() OVER (PARTITION BY set_name, subset ORDER BY round(distance, 10), layer, head) AS place
    FROM distances"""


def in_order(orders: str) -> str:
    """The orders as an option of heads takes them: as a sequence of rows."""
    return f"SELECT set_name, subset, layer, head FROM ({orders}) ORDER BY set_name, subset, place"


def largest_sets(pruning: Run) -> str:
    """For each order and subtask, the most heads that can go while relative accuracy stays at 0.9."""
    return f"""SELECT set_name, subset, max(size) AS size, arg_max(relative, size) AS relative, any_value(n) AS n
    FROM ablation_summary WHERE run_id = '{pruning.run_id}' AND relative >= {KEPT_ACCURACY} GROUP BY ALL"""


def pruned(orders: str, pruning: Run) -> str:
    return f"""SELECT subset, layer, head FROM ({orders}) JOIN ({largest_sets(pruning)}) USING (set_name, subset)
    WHERE set_name = 'median' AND place <= size ORDER BY ALL"""


def kept_by_kind(orders: str, pruning: Run) -> str:
    """The heads that each kind keeps for its own subtasks, and those that no other kind keeps."""
    return f"""WITH sizes AS (
        SELECT set_name, max(size) AS size FROM (
            SELECT set_name, size FROM ablation JOIN examples USING (run_id, example_id)
            WHERE run_id = '{pruning.run_id}' AND set_name = (tags->>'kind')
            GROUP BY ALL HAVING avg(baseline) > 0 AND avg(value) >= {KEPT_ACCURACY} * avg(baseline)) GROUP BY ALL),
    kept AS (SELECT set_name, layer, head FROM ({orders}) JOIN sizes USING (set_name) WHERE place > size)
    FROM kept UNION ALL SELECT any_value(set_name) || ' only', layer, head FROM kept GROUP BY layer, head
    HAVING count(*) = 1
    ORDER BY ALL"""
