"""The paper's five findings, each beside what the store holds and the rule by which it is judged."""

from collections.abc import Mapping

from patchlens import Finding, Run, Verdict
from patchlens_plugins.common.intervals import t_quantile
from patchlens_plugins.studies.cot_queries import KEPT_ACCURACY
from patchlens_plugins.studies.statistics import FEWEST, Interval, all_of, clustered, share, too_few

_MOST_HEADS = 0.5  # The largest share that is still "about 40%".
_GAIN = 0.05  # The least difference in a probe's accuracy that matters.
_MIDDLE = (0.25, 0.6)  # As shares of the depth. The paper's peak is in layers 10 to 15 of 32.
_LEAST_USE = 0.05  # The share of trees from which a region counts as a source.
_NEARLY_ALL = 0.9


def findings(runs: Mapping[str, Run]) -> list[Finding]:
    """A step is missing from `runs` if it had no examples."""
    return [
        _shared_heads(runs.get("overlap")),
        _mixing(runs["probes"]),
        _writers(runs.get("flow")),
        _sources(runs.get("flow")),
        _rift(runs.get("lens")),
    ]


def _shared_heads(run: Run | None) -> Finding:
    claim = "1. The same heads serve every subtask: those found for induction, about 40% of all, keep 90% of accuracy."
    rule = (
        f"Induction needs at most {_MOST_HEADS:.0%} of the heads, "
        f"and they keep at least {KEPT_ACCURACY:.0%} of the right answers on the other subtasks."
    )
    others = """SELECT run_id, example_id, value, size FROM ablation JOIN examples USING (run_id, example_id)
        WHERE run_id = $run AND set_name = 'induction' AND (tags->>'kind') <> 'induction' AND baseline = 1"""
    if run is None or (kept := share(run, others)) is None:
        return too_few(claim, rule)
    needed = 1 - run.sql(others)["size"][0] / (run.info["n_layers"] * run.info["n_heads"])
    measured = (
        f"Induction needs {needed:.0%} of the heads. They keep {kept} of the right answers on the other subtasks."
    )
    are_few: Verdict = "agrees" if needed <= _MOST_HEADS else "differs"
    return Finding(claim, measured, all_of([are_few, kept.at_least(KEPT_ACCURACY)]), rule)


def _mixing(run: Run) -> Finding:
    claim = (
        "2. Related words mix from the first layer on, without any shots. Only an MLP probe shows it, "
        "best near the middle."
    )
    points = f"{100 * _GAIN:.0f} points"
    rule = (
        f"The first layer adds at least {points} to the MLP probe's accuracy on the embeddings. No layer adds more "
        f"than that to the linear probe's. No layer beats the best at {_MIDDLE[0]:.0%} to {_MIDDLE[1]:.0%} of the "
        "depth by more than that."
    )
    accuracies = _probe_accuracies(run)
    mlp, linear, depth = accuracies["mlp"], accuracies["linear"], run.info["n_layers"]
    middle = [layer for layer in mlp if _MIDDLE[0] <= layer / depth <= _MIDDLE[1]]
    if not middle:
        return too_few(claim, rule)
    best_middle = max(mlp[layer] for layer in middle)
    best_elsewhere = max(mlp[layer] for layer in mlp if layer not in middle)
    best_linear = max(linear.values())
    measured = (
        f"With no shots, the MLP probe gets {mlp[0]} on the embeddings and {mlp[1]} after the first layer. Its best is "
        f"{best_middle} near the middle, and {best_elsewhere} elsewhere. The linear probe gets {linear[0]} on the "
        f"embeddings, and {best_linear} at best."
    )
    parts = [
        mlp[1].minus(mlp[0]).at_least(_GAIN),
        best_linear.minus(linear[0]).at_most(_GAIN),
        best_elsewhere.minus(best_middle).at_most(_GAIN),
    ]
    return Finding(claim, measured, all_of(parts), rule)


def _probe_accuracies(run: Run) -> dict[str, dict[int, Interval]]:
    """Without shots, by kind of probe and the layer before which it reads. No layers if there are too few examples."""
    found = run.sql(
        f"""WITH tested AS (
            SELECT count(DISTINCT problem) AS problems FROM probe_samples JOIN examples USING (run_id, example_id)
            WHERE run_id = $run AND subset = '0' AND split = 'test')
        SELECT probe, layer, score, stderr, n_test, problems, {t_quantile("(problems - 1)")} FROM probes, tested
        WHERE run_id = $run AND subset = '0' AND n_test >= {FEWEST} AND stderr NOT NULL"""
    )
    accuracies: dict[str, dict[int, Interval]] = {"mlp": {}, "linear": {}}
    for probe, layer, *estimate in found.rows():
        accuracies[probe][layer] = clustered(*estimate)
    return accuracies


def _writers(run: Run | None) -> Finding:
    claim = "3. Several heads write the answer in parallel."
    rule = "At least half of the examples have two or more answer writers."
    query = "SELECT run_id, example_id, (writers {})::INT AS value FROM flow_trees WHERE run_id = $run"
    if run is None or (several := share(run, query.format(">= 2"))) is None:
        return too_few(claim, rule)
    measured = f"{several} of the examples have two or more answer writers, and {share(run, query.format('= 0'))} none."
    return Finding(claim, measured, several.at_least(0.5), rule)


def _sources(run: Run | None) -> Finding:
    claim = "4. Those pathways collect the answer from each of the generated text, the question and the shots."
    rule = f"Each of the three is read by at least {_LEAST_USE:.0%} of the trees."
    if run is None:
        return too_few(claim, rule)
    shares = {}
    for region in run.params["regions"]:
        found = share(
            run,
            f"""SELECT run_id, example_id, max((reads_answer AND region IS NOT DISTINCT FROM '{region}')::INT) AS value
            FROM flow_nodes WHERE run_id = $run GROUP BY ALL""",
        )
        if found is None:
            return too_few(claim, rule)
        shares[region] = found
    measured = "Trees that read the answer in " + ", ".join(f"{name}: {found}" for name, found in shares.items())
    return Finding(claim, f"{measured}.", all_of(found.at_least(_LEAST_USE) for found in shares.values()), rule)


def _rift(run: Run | None) -> Finding:
    claim = "5. There is a rift at the middle layer: answer writers and context abidance appear only after it."
    rule = f"The upper half of the layers holds at least {_NEARLY_ALL:.0%} of each."
    if run is None:
        return too_few(claim, rule)
    middle = run.info["n_layers"] // 2
    writers = share(
        run,
        f"""SELECT run_id, example_id, avg((layer >= {middle})::INT) AS value FROM answer_writers
        WHERE run_id = $run GROUP BY ALL""",
    )
    abiding = share(
        run,
        f"""SELECT run_id, example_id, sum(abiding * (layer >= {middle})::INT) / sum(abiding) AS value
        FROM context_abidance WHERE run_id = $run GROUP BY ALL HAVING sum(abiding) > 0""",
    )
    if writers is None or abiding is None:
        return too_few(claim, rule)
    measured = (
        f"Layers {middle} and up hold {writers} of an example's answer writers, and {abiding} of its abiding tokens."
    )
    return Finding(claim, measured, all_of([writers.at_least(_NEARLY_ALL), abiding.at_least(_NEARLY_ALL)]), rule)
