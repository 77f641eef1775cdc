"""The knapsack paper's claims, each beside what the store holds."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from patchlens import Finding, Run, Verdict

_GROKKED = 0.99


def _verdict(holds: bool) -> Verdict:
    return "agrees" if holds else "differs"


def _end(run: Run) -> dict[str, Any]:
    return run.frame("training_summary").row(0, named=True)


def findings(runs: Mapping[str, Run]) -> list[Finding]:
    return [
        _grokking(runs),
        _modular(runs["modular"]),
        *_attention(runs["attention"]),
        *_spectra(runs),
        _lens(runs["lens"]),
        _probes(runs["probes"]),
        _patching(runs),
    ]


def _grokking(runs: Mapping[str, Run]) -> Finding:
    ends = {name: _end(run) for name, run in runs.items() if name.startswith(("row-", "problem-"))}
    measured = "; ".join(
        f"{name}: {end['test_accuracy']:.1%} after {end['epoch']:,} epochs" for name, end in ends.items()
    )
    best = {
        split: max(end["test_accuracy"] for name, end in ends.items() if name.startswith(split))
        for split in ("row", "problem")
    }
    verdict: Verdict = "differs" if best["problem"] > _GROKKED else "mixed" if best["row"] > 0.9 else "agrees"
    return Finding("The model does not grok knapsack.", f"Test accuracy, by split and seed. {measured}.", verdict)


def _modular(run: Run) -> Finding:
    grokked, end = run.frame().filter(pl.col("test_accuracy") > _GROKKED)["epoch"], _end(run)
    when = (
        f"It first passes 99% at epoch {min(grokked):,}."
        if len(grokked)
        else "It has not grokked yet: the paper scale trains for longer."
    )
    measured = f"Test accuracy is {end['test_accuracy']:.1%} after {end['epoch']:,} epochs. {when}"
    return Finding("The same network groks modular subtraction.", measured, "agrees" if len(grokked) else "mixed")


def _attention(run: Run) -> list[Finding]:
    query = (
        "SELECT avg(weight) AS weight FROM attention_patterns WHERE run_id = $run AND query_index = 8 GROUP BY "
        "key_index ORDER BY key_index"
    )
    mass = run.sql(query)["weight"].to_list()
    weights, prices = sum(mass[:4]), sum(mass[4:8])
    return [
        Finding(
            "The capacity gets more attention than any other token.",
            f"From the last token, it gets {mass[8]:.1%}, and the largest other {max(mass[:8]):.1%}.",
            _verdict(mass[8] > max(mass[:8])),
        ),
        Finding(
            "Prices get more attention than weights.",
            f"From the last token, prices get {prices:.1%} and weights {weights:.1%}.",
            _verdict(prices > weights),
        ),
    ]


def _spectra(runs: Mapping[str, Run]) -> list[Finding]:
    ours, noise, modular = (
        runs[step].frame("spectrum_summary").filter(matrix=matrix).row(0, named=True)
        for step, matrix in (("spectrum", "model"), ("spectrum", "random"), ("spectrum-modular", "model"))
    )
    rank, power = "effective_rank", "fourier_concentration"
    return [
        Finding(
            "The embedding's spectrum is like a random matrix's, while the modular model's drops sharply.",
            f"Effective rank {ours[rank]:.1f} of 11, against {noise[rank]:.1f} at random. "
            f"The modular model has {modular[rank]:.1f} of 113.",
            _verdict(ours[rank] > 0.8 * noise[rank]),
        ),
        Finding(
            "Its principal components are not sinusoids.",
            f"Their strongest frequency holds {ours[power]:.0%} of the power, "
            f"against {noise[power]:.0%} at random and {modular[power]:.0%} in the modular model.",
            _verdict(ours[power] < 0.8),
        ),
    ]


def _lens(run: Run) -> Finding:
    summary = run.sql("SELECT site, arg_max(top_share, layer) FROM logit_lens_summary WHERE run_id = $run GROUP BY ALL")
    before, middle, after = (dict(summary.rows())[site] for site in ("resid_pre", "resid_mid", "resid_post"))
    measured = (
        f"On test rows the answer is the top token for {before:.0%} after the embedding, "
        f"{middle:.0%} after attention and {after:.0%} after the MLP."
    )
    return Finding("The MLP does most to shape the answer.", measured, _verdict(after - middle > middle - before))


def _probes(run: Run) -> Finding:
    probes, weights = run.frame().filter(layer=0), pl.col("label").str.starts_with("W")
    seen, ahead = (probes.filter(side, token_index=3)["score"].to_list() for side in (weights, ~weights))
    last = probes.filter(token_index=8).group_by("label").agg(pl.col("score").max())["score"].to_list()
    measured = (
        f"At the fourth token, the four inputs seen so far have R² from {min(seen):.2f} to {max(seen):.2f}, and the "
        f"five that causal masking hides at most {max(ahead):.3f}. At the last token, which makes the prediction, the "
        f"best head for each of the nine has {min(last):.2f} to {max(last):.2f}."
    )
    claim = "The model stores four inputs perfectly, and the other five not at all."
    holds = sum(score > 0.99 for score in last) == 4 and sum(score < 0.05 for score in last) == 5
    return Finding(claim, measured, _verdict(holds), "At the last token, four have R² over 0.99, and five under 0.05.")


def _patching(runs: Mapping[str, Run]) -> Finding:
    query = (
        "SELECT avg(value), avg(clean) FROM patching JOIN patching_baselines USING (run_id, "
        "example_id) WHERE run_id = $run AND layer = 0"
    )
    (capacity, clean), (weight, _), (price, _) = (
        runs[f"patch-{name}"].sql(query).row(0) for name in ("capacity", "weight", "price")
    )
    measured = (
        f"On training rows, the loss goes from {clean:.3f} to {capacity:.1f}. Another weight gives {weight:.1f}, "
        f"and another price {price:.1f}."
    )
    return Finding(
        "The model depends on the capacity: patching it raises the loss, in the paper from 0 to 23.9.",
        measured,
        _verdict(capacity > clean + 1),
        "The loss rises by more than 1.",
    )
