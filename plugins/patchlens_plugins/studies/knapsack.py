"""The knapsack paper: "Mechanistic interpretability analysis of a single-layer transformer on 0-1 knapsack"."""

from typing import Any

from patchlens import Lab, Listed, Report, Run, Study, option

_EPOCHS = {
    "quick": {"epochs": 5000, "other_epochs": 3000, "modular_epochs": 2000},
    "paper": {"epochs": 100_000, "other_epochs": 20_000, "modular_epochs": 30_000},
}
_SEED = 999
_ROWS = {"all": 6336, "train": 1900, "test": 4436}  # Of the task, and of each side of its split.


class KnapsackStudy(Study):
    """Train the one-layer knapsack model, and a modular one for contrast, and repeat the paper's analyses."""

    name = "knapsack"

    epochs: int | None = option(None, "Of the paper's model. Default: 5,000, or 100,000 at paper scale.", ge=1)
    other_epochs: int | None = option(
        None, "Of the split by problem, and of further seeds. Default: 3,000, or 20,000.", ge=1
    )
    modular_epochs: int | None = option(None, "Of the modular model. Default: 2,000, too few to grok, or 30,000.", ge=1)
    seeds: Listed[int] | None = option(None, "Further seeds, for both splits. Default: none, or 1 and 2.")
    rows: int = option(2048, "Rows on which the model is analysed.", ge=64, le=_ROWS["all"])

    def run(self, lab: Lab) -> Report:
        from patchlens_plugins.studies.knapsack_report import write

        epochs = {name: getattr(self, name) or default for name, default in _EPOCHS[self.scale].items()}
        seeds = self.seeds if self.seeds is not None else (1, 2) if self.scale == "paper" else ()
        folder, runs = lab.out / "models", dict[str, Run]()
        for seed in dict.fromkeys((_SEED, *seeds)):
            for split in ("row", "problem"):
                name = f"{split}-{seed}"
                params = {"seed": seed, "epochs": epochs["other_epochs" if runs else "epochs"]}
                runs[name] = lab.train(
                    "knapsack", folder / name, params=params, task_options={"split": split}, step=name
                )
        runs["modular"] = lab.train(
            "modular", folder / "modular", params={"epochs": epochs["modular_epochs"]}, step="modular"
        )

        trained = {"model": folder / f"row-{_SEED}", "model_options": {"epoch": epochs["epochs"]}}
        model: dict[str, Any] = trained if lab.model is None else {}

        def step(name: str, method: str, params: dict[str, Any], **task: Any) -> None:
            options = {"rows": min(self.rows, _ROWS[task.get("only", "all")]), **task}
            runs[name] = lab.run(method, task="knapsack", params=params, task_options=options, step=name, **model)

        inputs = "W1,W2,W3,W4,P1,P2,P3,P4,capacity"
        for generator in ("exhaustive", "random"):
            step(generator, "histogram", {"tags": inputs}, generator=generator, rows=None)
        step("attention", "attention", {"queries": "all", "keys": inputs, "patterns": "heads"})
        step("lens", "logit-lens", {"site": "resid_pre,resid_mid,resid_post"}, only="test")
        # The paper regresses without a penalty, and holds out whole rows, which may begin like training rows.
        probes = {"site": "z", "positions": "each", "label": inputs, "ridge": 1e-13, "held_out": "prompt"}
        step("probes", "probing", probes, rows=None)
        for corrupt, position in (("capacity", "capacity"), ("weight", "weights"), ("price", "prices")):
            patch = {"site": "resid_pre", "positions": position, "direction": "noise", "metric": "loss"}
            step(f"patch-{corrupt}", "patching", patch, corrupt=corrupt, only="train")
        step("ablation", "ablation", {"metric": "accuracy"}, only="test")
        runs["spectrum"] = lab.run("spectrum", params={"rows": 11}, step="spectrum", **model)
        contrast = {"epoch": epochs["modular_epochs"]}
        runs["spectrum-modular"] = lab.run(
            "spectrum", folder / "modular", params={"rows": 113}, model_options=contrast, step="spectrum-modular"
        )
        return write(lab, runs)
