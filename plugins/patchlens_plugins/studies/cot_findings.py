"""The paper's five findings, each beside what the store holds."""

from collections.abc import Mapping

import polars as pl

from patchlens import Finding, Run, Verdict
from patchlens_plugins.studies.statistics import FEWEST, too_few, wilson


def findings(runs: Mapping[str, Run]) -> list[Finding]:
    return [
        _shared_heads(runs),
        _mixing(runs["probes"]),
        _writers(runs["flow"]),
        _sources(runs["flow"]),
        _rift(runs["lens"]),
    ]


def _shared_heads(runs: Mapping[str, Run]) -> Finding:
    claim = "1. The same heads serve every subtask: those found for induction, about 40% of all, keep 90% of accuracy."
    if "overlap" not in runs:
        return too_few(claim, 0)
    rows = runs["overlap"].sql(
        """SELECT value, size FROM ablation JOIN examples USING (run_id, example_id)
        WHERE run_id = $run AND set_name = 'induction' AND (tags->>'kind') <> 'induction' AND baseline = 1"""
    )
    if rows.height < FEWEST:
        return too_few(claim, rows.height)
    info, kept = runs["overlap"].info, wilson(float(rows["value"].sum()), rows.height)
    share = 1 - rows["size"][0] / (info["n_layers"] * info["n_heads"])
    measured = (
        f"Induction needs {share:.0%} of the heads. "
        f"They keep {kept} of {rows.height} right answers on the other subtasks."
    )
    verdict = kept.against(0.8)
    return Finding(claim, measured, "mixed" if verdict == "agrees" and share > 0.6 else verdict)


def _mixing(run: Run) -> Finding:
    claim = (
        "2. Related words mix from the first layer on, without any shots. Only an MLP probe shows it, "
        "best near the middle."
    )
    probes = run.frame().filter(subset="0").sort("score", "layer", descending=[True, False])
    mlp, linear = (probes.filter(probe=kind) for kind in ("mlp", "linear"))
    if (count := mlp["n_test"][0]) < FEWEST:
        return too_few(claim, count)
    best, start, line = (wilson(part["score"][0] * count, count) for part in (mlp, mlp.filter(layer=0), linear))
    layer, depth = mlp["layer"][0], run.info["n_layers"]
    measured = (
        f"With no shots, the MLP probe peaks at {best} before layer {layer} of {depth}, "
        f"from {start} on the embeddings. "
        f"Its control gets {mlp['control'][0]:.0%}, and the best linear probe {line}. {count} test pairs."
    )
    as_claimed = 0.25 <= layer / depth <= 0.6 and max(start.high, line.high) < best.low
    return Finding(claim, measured, "differs" if best.value <= start.high else "agrees" if as_claimed else "mixed")


def _writers(run: Run) -> Finding:
    claim = "3. Several heads write the answer in parallel."
    writers = run.frame("flow_trees")["writers"]
    if len(writers) < FEWEST:
        return too_few(claim, len(writers))
    several, none = (wilson(float(mask.sum()), len(writers)) for mask in (writers > 1, writers == 0))
    measured = f"{several} of {len(writers)} examples have two or more answer writers, and {none} have none."
    return Finding(claim, measured, several.against(0.5))


def _sources(run: Run) -> Finding:
    claim = "4. Those pathways collect the answer from the generated text, the question and the shots alike."
    trees = run.frame("flow_trees").filter(pl.col("nodes") > 0).height
    if trees < FEWEST:
        return too_few(claim, trees)
    nodes = run.frame().filter("reads_answer")
    shares = {
        region: wilson(nodes.filter(region=region)["example_id"].n_unique(), trees) for region in run.params["regions"]
    }
    measured = f"Of {trees} trees, those that read the answer in " + ", ".join(
        f"{name}: {share}" for name, share in shares.items()
    )
    used = sum(share.low > 0.02 for share in shares.values())
    return Finding(claim, measured + ".", "agrees" if used == len(shares) else "mixed" if used > 1 else "differs")


def _rift(run: Run) -> Finding:
    claim = "5. There is a rift at the middle layer: answer writers and context abidance appear only after it."
    middle = run.info["n_layers"] // 2
    writers = run.sql(
        f"SELECT avg((layer >= {middle})::INT) AS late FROM answer_writers WHERE run_id = $run GROUP BY example_id"
    )
    abiding = run.sql(
        f"""SELECT sum(abiding * (layer >= {middle})::INT) / sum(abiding) AS late FROM context_abidance
        WHERE run_id = $run GROUP BY example_id HAVING sum(abiding) > 0"""
    )
    if min(writers.height, abiding.height) < FEWEST:
        return too_few(claim, min(writers.height, abiding.height))
    late = [wilson(float(frame["late"].sum()), frame.height) for frame in (writers, abiding)]
    measured = (
        f"Layers {middle} and up hold {late[0]} of an example's answer writers, and {late[1]} of its abiding tokens."
    )
    verdicts: set[Verdict] = {share.against(0.9) for share in late}
    return Finding(claim, f"{measured} {writers.height} examples.", verdicts.pop() if len(verdicts) == 1 else "mixed")
