"""Finds the circuit for indirect object identification (Wang et al. 2022), and checks that it is enough."""

from typing import Any

from patchlens import Lab, Report, Run, Study, option


class IoiStudy(Study):
    """Work back from the logits by path patching: name movers, the heads that steer them, and those heads' sources."""

    name = "ioi"
    default_model = "openai-community/gpt2"

    n: int | None = option(None, "Prompts. Default: 48 (200 for the two cheapest steps), or 500 at paper scale.", ge=2)
    threshold: float = option(0.05, "The relative change from which a head belongs to the circuit.", gt=0)

    def run(self, lab: Lab) -> Report:
        from patchlens_plugins.studies.ioi_report import write

        n, runs = self.n or {"quick": 48, "paper": 500}[self.scale], dict[str, Run]()

        def step(name: str, method: str, params: dict[str, Any], **task: Any) -> None:
            runs[name] = lab.run(method, task="ioi", params=params, task_options={"n": n, **task}, step=name)

        many = self.n or max(n, 200)
        step("accuracy", "evaluate", {"metric": "logit_diff"}, n=many)
        step("logits", "path-patching", {}, n=many)
        receivers = {"logits": ["logits"]}
        for name, previous, inputs in (("queries", "logits", "q"), ("values", "queries", "v")):
            strongest = runs[previous].sql(
                f"""SELECT layer || '.' || head AS name FROM path_patching_summary
                WHERE run_id = $run AND layer > 0 AND relative_change <= -{self.threshold}
                ORDER BY relative_change LIMIT 4"""
            )
            if strongest.is_empty():
                break
            receivers[name] = strongest["name"].to_list()
            step(name, "path-patching", {"receivers": ",".join(receivers[name]), "inputs": inputs})
        step("shares", "logit-attribution", {"difference": True})
        step("attention", "attention", {"keys": "IO,S1,S2"})
        step("attribution", "attribution", {"site": "z", "steps": 4, "confirm": 20})
        ranking = (
            f"SELECT layer, head FROM attribution_summary WHERE run_id = '{runs['attribution'].run_id}' ORDER BY "
            "abs(estimate) DESC, layer, head"
        )
        step("faithfulness", "faithfulness", {"ranking": ranking}, seed=1)
        return write(runs, receivers, self.threshold)
