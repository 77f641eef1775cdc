"""Dutta et al. 2024, "How to think step-by-step", on any causal language model."""

import sys
from typing import Any

from patchlens import Lab, Report, Run, Study, option
from patchlens_plugins.studies import cot_queries as queries

_SIZES = {
    "quick": {"n": 20, "induction_n": 6, "pairs": 720, "probe_epochs": 20},
    "paper": {"n": 400, "induction_n": 100, "pairs": 37_596, "probe_epochs": 120},
}
_NOTHING_RIGHT = (
    "The model gets no example right, so only the probes can be run. Try more shots or a larger model, "
    "or analyse the wrong answers too with -P correct_only=false."
)


class Cot(Study):
    """The chain-of-thought paper: which heads do each subtask, where tokens mix, and how answers reach the output."""

    default_model = "HuggingFaceTB/SmolLM2-135M"

    n: int | None = option(None, "Problems. Default: 20, or 400 at paper scale. The paper gives no number.", ge=2)
    induction_n: int | None = option(None, "Problems for the costly induction sweep. Default: 6, or 100.", ge=1)
    pairs: int | None = option(None, "Word pairs per number of shots, for probes. Default: 720, or 37,596.", ge=18)
    probe_epochs: int | None = option(None, "Epochs of each probe. Default: 20, or 120.", ge=1)
    shots: int = option(6, "Solved problems before each question.", ge=0)
    correct_only: bool = option(True, "Analyse only the examples that the model gets right.")
    knockout_at: str = option("last", "Where pruned heads stay ablated for the lens and the trees: last or all.")

    def run(self, lab: Lab) -> Report:
        from patchlens_plugins.studies.cot_report import write

        size = {name: getattr(self, name) or default for name, default in _SIZES[self.scale].items()}
        half, runs = size["n"] // 2, dict[str, Run]()

        def step(name: str, method: str, params: dict[str, Any], **task: Any) -> None:
            params = {"correct_only": self.correct_only, **params}
            task = {"n": size["n"], "shots": self.shots, **task}
            runs[name] = lab.run(method, task="prontoqa", params=params, task_options=task, step=name)

        def has_examples(condition: str = "true") -> bool:
            """Whether a step on the examples that meet a condition would have any to use. If not, it is left out."""
            return not runs["accuracy"].sql(queries.usable(condition, self.correct_only)).is_empty()

        def has_rows(query: str) -> bool:
            return not lab.sql(query).is_empty()

        step("accuracy", "evaluate", {"correct_only": False})
        step("accuracy-false", "evaluate", {"correct_only": False}, ontology="false")
        pruned: dict[str, str] = {}
        if has_examples():
            step("decision", "patching", {"against": "knockout", "positions": "last", "metric": "prob"})
            step("attention", "attention", {"keys": "source,few_shot,question,generated", "patterns": "mean"})
            induction_n = min(size["induction_n"], half)
            if has_examples(f"number < {induction_n} AND subset IN ('5', '9')"):
                induction = {"against": "knockout", "positions": "B1,B2,C", "metric": "kl"}
                step("induction", "patching", induction, n=induction_n, subtasks="5,9")

            # Heads are ranked on the first half of the problems, and the rankings are measured on the second.
            orders, held_out = queries.orders(runs, half), {"n": size["n"] - half, "start": half}
            if has_examples(f"number >= {half}") and has_rows(orders):
                growing = {"mode": "growing", "heads": queries.in_order(orders), "random_order": True}
                step("pruning", "ablation", growing | {"metric": "accuracy"}, **held_out)
                if has_rows(kept := queries.kept_by_kind(orders, runs["pruning"])):
                    step("overlap", "ablation", {"mode": "complement", "heads": kept, "metric": "accuracy"}, **held_out)
                if has_rows(removed := queries.pruned(orders, runs["pruning"])):
                    pruned = {"knockout": removed, "knockout_at": self.knockout_at}

            step("lens", "logit-lens", {"site": "result", "abidance": True, **pruned})
            step("flow", "flow", pruned)
        else:
            print(_NOTHING_RIGHT, file=sys.stderr)

        probes: dict[str, Any]
        probes = {"label": "relation", "site": "resid_pre", "positions": "first,second", "probe": "linear,mlp"}
        probes["epochs"] = size["probe_epochs"]
        if self.scale == "paper":  # The paper gives its learning rate, but no batch size.
            probes |= {"learning_rate": 5e-5, "batch_size": 2048}
        pairs = {"n": size["pairs"], "shots": list(range(min(4, self.shots) + 1))}
        runs["probes"] = lab.run("probing", task="prontoqa-pairs", params=probes, task_options=pairs, step="probes")
        return write(runs, self.correct_only, pruned.get("knockout_at"))
