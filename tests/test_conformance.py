"""The built-in plugins pass the checks that the test kit offers to others."""

import pytest

from patchlens import Example, Method, Registry, Row, Task
from patchlens.testing import check_adapter, check_method, check_task
from support import FAMILIES, family_model

METHODS = [
    ("evaluate", {"metric": "logit_diff", "knockout": "0.1"}),
    ("generate", {"max_tokens": 4, "temperature": 1, "knockout": "0.1", "knockout_at": "all"}),
    ("patching", {"positions": "all,last,subject"}),
    ("patching", {"positions": "each", "site": "resid_pre", "direction": "noise"}),
    ("patching", {"positions": "each", "against": "knockout", "ablate": "position_mean", "metric": "kl"}),
    ("ablation", {"ablate": "resample", "positions": "subject"}),
    ("ablation", {"mode": "growing", "random_order": True, "heads": "1.1,0.2,2.0"}),
    ("ablation", {"mode": "complement", "heads": "1.1,2", "positions": "all"}),
    ("path-patching", {}),
    ("path-patching", {"receivers": "2.1,1.0", "inputs": "q,v"}),
    ("attribution", {"confirm": 3, "steps": 2}),
    ("attribution", {"confirm": 3, "level": "edges"}),
    ("faithfulness", {"ranking": "2.1,0.3,1.0"}),
    ("logit-lens", {"site": "result,resid_post", "abidance": True, "top_k": 2}),
    ("logit-lens", {"positions": "each"}),
    ("logit-attribution", {"difference": True}),
    ("attention", {"queries": "last,all", "patterns": "heads"}),
    ("flow", {}),
    ("probing", {"label": "region", "probe": "linear,mlp", "epochs": 3, "layers": "1,2"}),
    ("spectrum", {"weight": "W_E,model.layers.0.mlp.up_proj.weight"}),
    ("histogram", {}),
]
TASKS = {"prontoqa": {"n": 2}, "prontoqa-pairs": {"n": 18}, "knapsack": {"rows": 50}, "modular": {"p": 7}}


@pytest.mark.parametrize("name, params", METHODS)
def test_methods(name, params):
    assert check_method(name, params)


def test_no_method_is_left_out():
    entries = Registry().entries["method"]
    assert {name for name, _ in METHODS} == {name for name in entries if entries[name].origin.startswith("patchlens ")}


@pytest.mark.parametrize("name", [*TASKS, "ioi", "induction", "greater-than"])
def test_tasks(name):
    assert len(check_task(name, TASKS.get(name))) >= 20


@pytest.mark.parametrize("name", FAMILIES)
def test_adapters(name):
    model = check_adapter(family_model(name))
    assert model.adapter.replay_limit
    assert len(model.sites) == (12 if name == "neox" else 13)


def test_the_checks_can_fail():
    class Number(Row):
        value: float

    class Unsteady(Method):
        """Differs between the executors."""

        tables = (Number,)

        def run(self, model, prompts):
            yield Number(value=model.adapter.replay_limit)

    class Repeats(Task):
        """Gives one prompt twice."""

        def examples(self):
            return [Example("a", "x"), Example("b", "x")]

    with pytest.raises(AssertionError, match="value"):
        check_method(Unsteady)
    with pytest.raises(AssertionError, match="equal"):
        check_task(Repeats)
    adapter = check_adapter(family_model("llama2")).adapter
    adapter.logit_scale = 2
    with pytest.raises(AssertionError, match="lens"):
        check_adapter(adapter)
