"""Every method gives the CPU's rows, wherever the model lies."""

from functools import cache

import polars.selectors as cs
import pytest
import torch
from accelerate import dispatch_model
from polars.testing import assert_frame_equal

import patchlens
from patchlens.testing import ROWS, tiny_model, tiny_tokenizer
from test_conformance import METHODS

EDITS = [
    {"kind": "scale", "places": "mlp_out:0", "by": 0.5},
    {"kind": "noise", "places": "2.1", "std": 0.1},
    {"kind": "mean", "places": "1.2"},
    {"kind": "resample", "places": "mlp_out:2"},
    {"kind": "zero", "places": "pattern:2.0"},
]
CASES = [
    *(case for case in METHODS if case[0] != "histogram"),  # It uses no model.
    ("generate", {"max_tokens": 3, "edits": EDITS}),
    ("attribution", {"edits": EDITS, "site": "result,mlp_post,pattern"}),
    ("attention", {"knockout": "0.1,mlp_out:1", "knockout_at": "all"}),
    ("patching", {"site": "pattern", "positions": "last", "metric": "logprob"}),
    ("probing", {"label": "size", "layers": "2"}),
]
READERS_OF_WEIGHTS = ("attribution", "logit-lens", "logit-attribution", "spectrum")
TASK = [row | {"size": i * 1.5} for i, row in enumerate(ROWS)]


def split(last, head):
    """As `device_map=auto` fills one device after another. A tied head stays with the embedding."""
    first = dict.fromkeys(("model.embed_tokens", "model.layers.0"), "gpu:0")
    rest = dict.fromkeys(("model.layers.1", "model.layers.2", "model.norm", "model.rotary_emb"), last)
    return first | rest | {"lm_head": head}


# The device map, whether embeddings are tied, the dtype, and whether the device has float64.
PLACEMENTS = {
    "one": ({"": "gpu:1"}, False, torch.float32, True),
    "two": (split("gpu:1", "gpu:1"), False, torch.float32, True),
    "two-tied": (split("gpu:1", "gpu:0"), True, torch.float32, True),
    "offloaded": (split("disk", "disk"), False, torch.float32, True),
    "offloaded-tied": (split("cpu", "gpu:0"), True, torch.float32, True),
    "no-float64": ({"": "gpu:0"}, False, torch.float32, False),
    "no-float64-half": ({"": "gpu:0"}, False, torch.float16, False),
}


@cache
def loaded(placement, on_cpu, folder):
    device_map, tied, dtype, _ = PLACEMENTS[placement]
    tokenizer = tiny_tokenizer()
    raw = tiny_model(vocab_size=len(tokenizer), tie_word_embeddings=tied).to(dtype)
    if not on_cpu:
        dispatch_model(raw, device_map, offload_dir=folder / placement)
    return patchlens.load(raw, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with patchlens.Lab(tmp_path_factory.mktemp("store") / "store.duckdb") as made:
        yield made


def rows_of(lab, model, name, params):
    task = {"spectrum": None, "probing": TASK}.get(name, TASK[:2] + TASK[7:8])
    run = lab.run(name, model, task, params=params)
    # Where two of 300 random logits lie within half precision's rounding, either may come first.
    orders = cs.contains("answer_rank", "top_token") if model.adapter.dtype == torch.float16 else []
    frames = {table: run.frame(table).drop("run_id").drop(orders) for table in run.names(views=False)}
    return {
        table: frame.sort([c for c, kind in frame.schema.items() if not (kind.is_float() or kind.is_nested())])
        for table, frame in frames.items()
    }


_on_the_cpu = {}


@pytest.mark.parametrize(
    "case, placement",
    [
        pytest.param(case, placement, id=f"{name}-{case}-{placement}")
        for case, (name, _) in enumerate(CASES)
        for placement in PLACEMENTS
        if name in READERS_OF_WEIGHTS or not placement.startswith("offloaded")
    ],
)
def test_the_rows_are_the_cpus(lab, cards, tmp_path_factory, case, placement):
    folder = tmp_path_factory.getbasetemp()
    _, tied, dtype, cards.has_float64 = PLACEMENTS[placement]
    if (case, tied, dtype) not in _on_the_cpu:
        _on_the_cpu[case, tied, dtype] = rows_of(lab, loaded(placement, True, folder), *CASES[case])
    right = _on_the_cpu[case, tied, dtype]
    model = loaded(placement, False, folder)
    assert model.device.type == "gpu" and model.adapter.replay_limit and len(model.sites) == 13

    found = rows_of(lab, model, *CASES[case])
    assert any(frame.height for frame in found.values())
    tolerance = 1e-3 if dtype == torch.float32 else 2e-2
    for table, frame in right.items():
        assert_frame_equal(found[table], frame, rel_tol=tolerance, abs_tol=tolerance)
    assert not cards.unfused_attention
