"""Published results on GPT-2 small, and agreement with TransformerLens."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import patchlens

pytestmark = pytest.mark.hub
GPT2 = "openai-community/gpt2"


@pytest.fixture(scope="module")
def gpt2():
    return patchlens.load(GPT2)


def plain_logit_differences():
    """Of our IOI prompts, by transformers alone. The published mean, 3.5, belongs to the paper's own templates."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(GPT2), AutoTokenizer.from_pretrained(GPT2)
    differences = []
    for example in patchlens.Registry().task("ioi").examples():
        (right,), (wrong,) = (tokenizer.encode(f" {name}") for name in (example.answer, example.wrong_answer))
        with torch.no_grad():
            logits = model(**tokenizer(example.prompt, return_tensors="pt"), logits_to_keep=1).logits[0, -1]
        differences.append(float(logits[right] - logits[wrong]))
    return differences


def test_ioi(gpt2):
    run = patchlens.run("path-patching", gpt2, "ioi")
    clean = run.frame().filter(layer=0, head=0)["clean"]
    assert clean.to_list() == pytest.approx(plain_logit_differences(), abs=1e-3)
    assert (clean > 0).mean() >= 0.97
    effects = {
        (i, h): value
        for i, h, value in run.frame("path_patching_summary").select("layer", "head", "relative_change").rows()
    }
    published = {(9, 9): -0.67, (9, 6): -0.27, (10, 0): -0.21, (10, 7): 0.42, (11, 10): 0.24}
    assert {head: effects[head] for head in published} == pytest.approx(published, abs=0.1)


def test_induction_heads(gpt2):
    run = patchlens.run("attention", gpt2, "induction", params={"keys": "source,previous"}, task_options={"n": 32})
    ranked = run.frame("attention_summary").sort("mean", descending=True)
    assert {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)} <= set(
        ranked.filter(key="source").head(8).select("layer", "head").rows()
    )
    assert ranked.filter(key="previous").select("layer", "head").row(0) == (4, 11)


def test_greater_than(gpt2):
    run = patchlens.run("evaluate", gpt2, "greater-than", params={"metric": "greater_than"})
    assert run.frame()["value"].mean() == pytest.approx(0.82, abs=0.08)
    (prompt,) = gpt2.tokenize(patchlens.Registry().task("greater-than", {"n": 1}).examples())
    assert gpt2.token_texts(prompt.corrupt.tokens[i] for i in prompt.corrupt.positions("year")) == ["01"]


@pytest.mark.parametrize("name, tolerance", [(GPT2, 1e-3), ("EleutherAI/pythia-70m", 2e-2)])
def test_agreement_with_transformer_lens(name, tolerance):
    """To within `tolerance` logits. Pythia's logits are near 1,000, so float32 resolves them less finely."""
    from transformer_lens.model_bridge import TransformerBridge

    bridge, model = TransformerBridge.boot_transformers(name, device="cpu"), patchlens.load(name)
    with patchlens.Lab(model=model) as lab:
        task = lab.task("ioi", {"n": 1})
        steps = ("patching", {"layers": 3}), ("logit-lens", {}), ("logit-attribution", {"difference": True})
        patching, lens, shares = (lab.run(method, task=task, params=params).frame() for method, params in steps)
    (prompt,) = model.tokenize(task.examples())
    clean, corrupt = torch.tensor([prompt.tokens]), torch.tensor([prompt.corrupt.tokens])

    def near(ours, theirs):
        assert (torch.tensor(ours.to_list()) - torch.stack(theirs).flatten()).abs().max() < tolerance

    with torch.no_grad():
        cache, patched = bridge.run_with_cache(clean)[1], []
        for head in range(model.n_heads):

            def restore(z, hook, head=head):
                return z.index_copy(2, torch.tensor([head]), cache[hook.name][:, :, [head]])

            logits = bridge.run_with_hooks(corrupt, fwd_hooks=[("blocks.3.attn.hook_z", restore)])[0, -1]
            patched.append(logits[prompt.answer] - logits[prompt.wrong_answer])
        near(patching["value"], patched)

        residuals = [cache["resid_post", layer] for layer in range(model.n_layers)]
        near(
            lens["answer_prob"].log(),
            [bridge.unembed(bridge.ln_final(x))[0, -1].log_softmax(-1)[prompt.answer] for x in residuals],
        )

        direction = (bridge.W_U[:, prompt.answer] - bridge.W_U[:, prompt.wrong_answer]) * bridge.ln_final.weight
        results = [
            torch.einsum("hd,hdm->hm", cache["z", layer][0, -1], weight) for layer, weight in enumerate(bridge.W_O)
        ]
        scale = cache["ln_final.hook_scale"][0, -1]
        near(
            shares.filter(site="result")["share"], [(x - x.mean(-1, keepdim=True)) / scale @ direction for x in results]
        )


def test_whole_chains_are_right_exactly_if_greedy_decoding_gives_them():
    model = patchlens.load("HuggingFaceTB/SmolLM2-135M")
    text = model.generate("One, two, three,", 6)[0].text
    task = [
        patchlens.Example(str(i), "One, two, three,", "four", completion=c)
        for i, c in enumerate((text, text + " zebra"))
    ]
    assert patchlens.run("evaluate", model, task).frame()["completion_correct"].to_list() == [True, False]
