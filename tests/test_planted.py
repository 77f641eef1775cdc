"""A model with hand-set weights, whose circuit every method must find.

The prompt is [0, x, y, 14, 15], and the answer is x. Head 0.1 copies x to position 2, and head 1.2 copies it from
there to the last token. All other heads write nothing.
"""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import patchlens
from patchlens import Example

PLANTED = {(0, 1), (1, 2)}
TASK = [
    Example(str(x), [0, x, x + 6, 14, 15], x, x + 1, [0, x + 1, x + 6, 14, 15], {"carrier": (2, 3)})
    for x in range(1, 7)
]


@pytest.fixture(scope="module")
def planted():
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=16, n_positions=8, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("ln_" in name and name.endswith("weight"))
        model.transformer.wte.weight[:, :16] = torch.eye(16)
        model.transformer.wpe.weight[:, 16:24] = torch.eye(8)
        for (layer, head), target, source in zip(sorted(PLANTED), (2, 4), (1, 2), strict=True):
            attention, at = model.transformer.h[layer].attn, 16 * head
            qkv = attention.c_attn.weight
            qkv[16 + target, at], qkv[16 + source, 64 + at] = 12, 12
            attention.c_attn.bias[at + 1], qkv[16, 64 + at + 1] = 10, 3  # Otherwise, rest on the first token.
            qkv[1:16, 128 + at + 1 : 128 + at + 16] = torch.eye(15)
            attention.c_proj.weight[at : at + 16, :16] = torch.eye(16)
    return model


def strongest(frame, column, count=2):
    return set(frame.sort(frame[column].abs(), descending=True).head(count).select("layer", "head").rows())


def test_the_model_does_the_task(planted):
    assert patchlens.run("evaluate", planted, TASK).frame()["correct"].all()


def test_patching_and_ablation_find_both_heads(planted):
    effects = patchlens.run("patching", planted, TASK).frame("patching_summary")
    for layer, head, effect in effects.select("layer", "head", "effect").rows():
        assert effect == pytest.approx(float((layer, head) in PLANTED), abs=0.02)
    changes = patchlens.run("ablation", planted, TASK, params={"positions": "all", "ablate": "zero"}).frame(
        "ablation_summary"
    )
    assert (
        strongest(changes, "change")
        == PLANTED
        == set(changes.filter(changes["change"] < -1e-3).select("layer", "head").rows())
    )


def test_the_lens_finds_who_writes_where(planted):
    run = patchlens.run("logit-lens", planted, TASK, params={"site": "result", "positions": "last,carrier"})
    assert run.frame("answer_writers").select("layer", "head").rows() == [(1, 2)] * 6
    assert set(run.frame().filter(position="carrier", answer_rank=0).select("layer", "head").rows()) == {(0, 1)}


def test_the_flow_tree_is_the_circuit(planted):
    nodes = patchlens.run("flow", planted, TASK).frame()
    columns = "node_id", "parent_id", "layer", "head", "target_position", "source_position", "reads_answer"
    assert nodes.select(columns).rows() == [(0, None, 1, 2, 4, 2, False), (1, 0, 0, 1, 2, 1, True)] * 6
    cut = patchlens.run("flow", planted, TASK, params={"max_nodes": 1}).frame("flow_trees")
    assert cut.select("nodes", "cut").unique().rows() == [(1, True)]
    pruned = patchlens.run("flow", planted, TASK, params={"knockout": "1.2", "ablate": "zero"})
    assert pruned.frame("flow_summary")["without_writer"].item() == 6


def test_paths_attention_and_faithfulness(planted):
    def summary(method, **params):
        return patchlens.run(method, planted, TASK, params=params).frame(f"{method.replace('-', '_')}_summary")

    assert strongest(summary("path-patching"), "relative_change", 1) == {(1, 2)}
    assert summary("path-patching", receivers="1.2", inputs="v").filter(head=1)[
        "relative_change"
    ].item() == pytest.approx(-2, abs=0.05)
    assert summary("path-patching", receivers="1.2", inputs="q")["relative_change"].abs().max() < 0.01
    assert summary("attention").filter(layer=1, head=2)["mean"].item() > 0.99
    curve = summary("faithfulness", ranking="1.2,0.1,0.0").filter(ranking="given").sort("k")
    assert curve["faithfulness"].to_list() == pytest.approx([0, 0, 1, 1], abs=0.02)
