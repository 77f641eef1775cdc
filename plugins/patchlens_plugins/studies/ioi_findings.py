"""What Wang et al. found in GPT-2 small, each beside what the store holds and the rule by which it is judged."""

from collections.abc import Mapping

from patchlens import Finding, Run, Verdict
from patchlens_plugins.common.intervals import Mean, Ratio, summary
from patchlens_plugins.studies.statistics import FEWEST, Interval, all_of, share, too_few

_PREFERRED = 0.95
_DIRECT_EFFECTS = {"9.9": -0.67, "9.6": -0.27, "10.0": -0.21, "10.7": 0.42, "11.10": 0.24}
_TOLERANCE = 0.1
_INHIBITORS = ("7.3", "7.9", "8.6", "8.10")


def findings(runs: Mapping[str, Run], is_gpt2: bool) -> list[Finding]:
    """Only GPT-2 small has the paper's heads."""
    found = [_preference(runs["accuracy"])]
    return [*found, _direct_effects(runs["logits"]), _steering(runs.get("queries"))] if is_gpt2 else found


def _preference(run: Run) -> Finding:
    claim = "The right name is preferred about 99% of the time."
    rule = f"It is preferred in at least {_PREFERRED:.0%} of the prompts."
    preferred = share(run, "SELECT run_id, example_id, (value > 0)::INT AS value FROM evaluation WHERE run_id = $run")
    if preferred is None:
        return too_few(claim, rule)
    means = summary("evaluation", "", Mean("mean", "value", interval=True), per_subset=False)
    mean, low, high = run.sql(f"SELECT mean, mean_low, mean_high FROM ({means}) WHERE run_id = $run").row(0)
    measured = f"{preferred}. The mean logit difference, which is not judged, is {mean:.2f} ({low:.2f} to {high:.2f})."
    return Finding(claim, measured, preferred.at_least(_PREFERRED), rule)


def _direct_effects(run: Run) -> Finding:
    claim = "Direct effects: " + ", ".join(f"{name} {value:+.2f}" for name, value in _DIRECT_EFFECTS.items()) + "."
    rule = f"Each is within {_TOLERANCE} of that."
    changes = _relative_changes(run)
    if not changes.keys() >= _DIRECT_EFFECTS.keys():
        return too_few(claim, rule)
    parts: list[Verdict] = []
    for name, published in _DIRECT_EFFECTS.items():
        parts += [changes[name].at_least(published - _TOLERANCE), changes[name].at_most(published + _TOLERANCE)]
    measured = ", ".join(_shown(name, changes[name]) for name in _DIRECT_EFFECTS)
    return Finding(claim, f"{measured}.", all_of(parts), rule)


def _steering(run: Run | None) -> Finding:
    claim = f"The heads that steer the name movers' queries are {', '.join(_INHIBITORS)}."
    rule = "Through those queries, each of the four lowers the logit difference more than any other head."
    changes = _relative_changes(run) if run else {}
    if not changes:
        return too_few(claim, rule)
    ranked = sorted(changes, key=changes.__getitem__)
    rival = next(name for name in ranked if name not in _INHIBITORS)
    # A head that lies above every receiver cannot reach them.
    leads = [changes[rival].minus(changes.get(name, Interval(0, 0, 0))) for name in _INHIBITORS]
    measured = "The strongest five are " + ", ".join(_shown(name, changes[name]) for name in ranked[:5])
    return Finding(claim, f"{measured}.", all_of(lead.at_least(0) for lead in leads), rule)


def _relative_changes(run: Run) -> dict[str, Interval]:
    """By sender. Empty if there are too few examples."""
    if run.info["task_options"]["n"] < FEWEST:
        return {}
    ratios = summary("path_patching", "layer, head", Ratio("change", "value - clean", "clean"), per_subset=False)
    found = run.sql(
        f"""SELECT layer || '.' || head, change, change_low, change_high FROM ({ratios})
        WHERE run_id = $run AND change_low NOT NULL"""
    )
    return {name: Interval(*estimate) for name, *estimate in found.rows()}


def _shown(name: str, change: Interval) -> str:
    return f"{name} {change.value:+.2f} ({change.low:+.2f} to {change.high:+.2f})"
