"""Llama-2 7B's shape on prompts of 640 tokens. Only shapes are computed, so this shows memory and no results."""

import random

import pytest
from llama import CAP, GIB, llama_7b

import patchlens
from patchlens import Example, PatchlensError, Registry

# A method, its options, and how many tokens the two sides of a pair share.
CASES = [
    ("evaluate", {}, 1),
    ("generate", {"max_tokens": 2}, 1),
    ("patching", {"positions": "last"}, 590),
    ("ablation", {"ablate": "zero"}, 1),
    ("path-patching", {"receivers": "1.0,2.0,3.0,4.0", "inputs": "q,k,v"}, 590),
    ("attribution", {}, 1),
    ("attribution", {"level": "edges"}, 590),
    ("faithfulness", {"ranking": "9.9,9.6", "sizes": "1"}, 1),
    ("logit-lens", {"site": "result,resid_post"}, 1),
    ("logit-attribution", {}, 1),
    ("attention", {}, 1),
    ("flow", {}, 1),
    ("probing", {"label": "parity", "layers": "31", "epochs": 2}, 1),
]


def pairs(count, length, shared):
    """Pairs of unrelated prompts, whose two sides part after `shared` tokens."""
    draw = random.Random(0)
    prompts = [draw.choices(range(3, 32000), k=length) for _ in range(count)]
    return [
        Example(str(i), tokens, 1, 2, [*tokens[:shared], 0, *tokens[shared + 1 :]], tags={"parity": "ab"[i % 2]})
        for i, tokens in enumerate(prompts)
    ]


@pytest.fixture(scope="module")
def large():
    return llama_7b()


@pytest.mark.parametrize("name, params, shared", CASES, ids=[name for name, _, _ in CASES])
def test_it_finishes(large, cards, name, params, shared):
    run = patchlens.run(name, large, pairs(12 if name == "probing" else 1, 640, shared), params=params)
    assert run.info["status"] == "done"
    assert 12.5 * GIB < cards.peak <= CAP


def test_no_method_that_runs_the_model_is_left_out():
    entries = Registry().entries["method"]
    built_in = {name for name in entries if entries[name].origin.startswith("patchlens ")}
    assert built_in - {name for name, _, _ in CASES} == {"histogram", "spectrum"}


def test_a_prompt_that_cannot_fit_is_refused(large):
    with pytest.raises(
        PatchlensError, match=r"one example at a time: the limit is the \d+\.\d GiB that are free on gpu:0"
    ):
        patchlens.run("attribution", large, pairs(1, 4000, 1), params={"level": "edges"})
