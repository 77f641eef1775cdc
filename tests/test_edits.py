"""An edit does what it says, or is refused."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import by_hand
import patchlens
from patchlens import Activations, Edit, Example, PatchlensError
from patchlens.testing import ROWS
from support import close, family_model

SHORT, LONG = [5, 9, 33, 2], [7, 8, 40, 41, 17, 3]


@pytest.fixture(scope="module")
def llama():
    return patchlens.load(family_model("llama2"))


@pytest.mark.parametrize("at", [2, -2, "last", "middle", "middle[0]", [[0, 3], [4]]])
def test_a_value_that_was_read_everywhere_is_picked_by_position(llama, at):
    raw, spans = family_model("llama2"), {"middle": (1, 3)}
    prompts = llama.tokenize([Example("a", SHORT, spans=spans), Example("b", LONG, spans=spans)])
    others = llama.tokenize([Example("c", [*LONG, 6], spans={"middle": (3, 5)}), Example("d", LONG[::-1], spans=spans)])
    assert torch.equal(
        llama.logits(prompts, [Edit("resid_pre", 1, at=at, value=llama.read(prompts, "resid_pre", "all"))]).argmax(-1),
        llama.logits(prompts).argmax(-1),
    )
    found = llama.logits(prompts, [Edit("resid_pre", 1, at=at, value=llama.read(others, "resid_pre", "all"))])
    for e, (prompt, other) in enumerate(zip(prompts, others, strict=True)):
        ours, theirs = (at[e] if isinstance(at, list) else list(one.positions(at)) for one in (prompt, other))
        value = by_hand.run(raw, other.tokens)[1]["resid_pre", 1][theirs]
        close(found[e], by_hand.run(raw, prompt.tokens, [("resid_pre", 1, ours, None, value)])[0][-1])


def test_patterns_are_padded_at_the_front_on_both_axes(llama):
    prompts = llama.tokenize([SHORT, LONG])
    read, wanted = llama.read(prompts, "pattern", "all"), by_hand.run(family_model("llama2"), SHORT)[1]["pattern", 1]
    close(read.values[0, 1, 2:, :, 2:], wanted)
    close(read.of(0)[1], wanted)
    assert not read.values[0, :, :2].any() and not read.values[0, ..., :2].any()
    for value in (read, Activations(read.values.clone(), "pattern", read.layers)):
        close(llama.logits(prompts, [Edit("pattern", at="all", value=value)]), llama.logits(prompts))


def test_a_prompt_or_a_variant_given_ten_times_gets_ten_samples(llama):
    (prompt,) = llama.tokenize(Example("a", SHORT, 3))
    noise = Edit("embed", at="all", value=lambda x, context: x + torch.randn(x.shape, generator=context.generator))
    samples = llama.score([prompt] * 10, "logprob", [noise])
    assert len(samples.unique()) == len(llama.sweep(prompt, [noise] * 10, "logprob").values.unique()) == 10
    close(patchlens.load(family_model("llama2"), replay=False).score([prompt] * 10, "logprob", [noise]), samples)
    assert len({one.tokens for one in llama.generate([prompt] * 10, 5, temperature=1.0)}) == 10


def test_what_people_type_in_python_works(llama):
    wanted = llama.logits([SHORT], [Edit("z", 1, 2)])
    for edits in ([Edit("z", "1.2")], Edit("z", 1, torch.tensor(2)), [Edit("z", "z:1.2")]):
        assert torch.equal(llama.logits([SHORT], edits), wanted)
    assert llama.read([SHORT], "z", layers=2).layers == llama.read([SHORT], "z", layers=[2, 2]).layers == [2]
    assert [(e.layer, e.head) for e in llama.each(Edit("z", units=[(0, 1), (2, 3)]))] == [(0, 1), (2, 3)]
    lazy = Edit("z", units=zip([1], [2], strict=True), only=iter([0]))
    assert torch.equal(llama.logits([SHORT], [lazy]), wanted)
    twice = Edit("z", units=[(1, None), (1, 2)], value=1.0, add=True)
    assert torch.equal(llama.logits([SHORT], [twice]), llama.logits([SHORT], [Edit("z", 1, value=1.0, add=True)]))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda model: Edit("z", only=[2]), "`only` lists indices of examples, here 0 to 1"),
        (lambda model: Edit("z", only=[True, False]), "`only` lists indices"),
        (lambda model: Edit("z", 1.2), "whole number"),
        (lambda model: Edit("z", "1.2", 3), "twice"),
        (lambda model: Edit("z", 1, units=[(0, 1)]), "not both"),
        (lambda model: Edit("z", value="other prompt"), "cannot write"),
        (lambda model: Edit("z", at=0, value=model.read([SHORT, LONG], "z", [[1, 2], [1, 2]])), "cannot be matched"),
        (lambda model: Edit("z", at="all", value=model.read([LONG, LONG], "z", "all")), "cannot be matched"),
        (lambda model: Edit("z", value=model.read([SHORT, LONG], "z", [[], [1]])), "cannot be matched"),
        (lambda model: Edit("embed", at=1, value=Activations(torch.ones(1, 1, 4, 32), "embed", [0])), "its value 4"),
        (lambda model: Edit("pattern", value=torch.ones(3)), "4 tokens, and the pattern 3 keys"),
        (lambda model: Edit("pattern", value=model.read([LONG, LONG], "pattern")), "4 tokens and the corrupt one 6"),
    ],
)
def test_what_cannot_be_honoured_is_refused(llama, make, message):
    with pytest.raises(PatchlensError, match=message):
        llama.logits([SHORT, LONG], [make(llama)])


def test_threads_on_one_model_get_right_results(tiny):
    raw = copy.deepcopy(family_model("llama2"))
    models = [patchlens.load(raw), patchlens.load(raw, replay=False)]

    def work(i):
        model, example = models[i % 2], Example("a", [*LONG[: 2 + i % 4], 10 + i], 3, 4)
        (trace,) = model.trace(example, ["z"], "logit_diff")
        swept = model.sweep(example, model.each(Edit("z", at="all")), "kl").values
        return torch.cat([swept.flatten(), trace.gradients["z", 0].flatten()])

    wanted = [work(i) for i in range(24)]
    with ThreadPoolExecutor(8) as threads:
        for ours, right in zip(threads.map(work, range(24)), wanted, strict=True):
            close(ours, right)
    assert raw.config._attn_implementation == "eager"


def test_threads_that_run_on_one_model_keep_their_own_seeds(model):
    def work(seed):
        params = {"seed": seed, "ablate": "resample"}
        return patchlens.run("ablation", model, ROWS, params=params, store=f"{seed}.duckdb").frame()["value"]

    with ThreadPoolExecutor(3) as threads:
        for seed, ours in enumerate(list(threads.map(work, range(3)))):
            close(ours, work(seed))
