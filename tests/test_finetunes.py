"""LoRA fine-tunes and quantised checkpoints give the numbers of the plain model that they stand for."""

import copy
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import patchlens
from patchlens import Edit, Example, PatchlensError, Read
from patchlens.testing import ROWS, check_adapter, save_tiny_model, tiny_model, tiny_tokenizer
from support import close

TOKENS = [[0, 7, 9, 23, 5, 11, 40], [0, 8, 9, 3]]
ADAPTERS = {
    "zeros": ("llama", {"init_lora_weights": True}),
    "plain": ("llama", {"lora_dropout": 0.5}),
    "dora": ("llama", {"use_dora": True}),
    "rslora": ("llama", {"use_rslora": True, "lora_bias": True, "target_modules": ["q_proj", "o_proj"]}),
    "ends": ("llama", {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
    "whole-ends": ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "gpt2": ("gpt2", {"fan_in_fan_out": True}),
    "gemma2": ("gemma2", {"target_modules": ["embed_tokens", "o_proj", "down_proj"]}),
}


def lora(**settings):
    return peft.LoraConfig(
        **{"r": 2, "lora_alpha": 3, "target_modules": "all-linear", "init_lora_weights": False} | settings
    )


def tuned(base, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(base, lora(**settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "magnitude" in name or "modules_to_save" in name:
                parameter.mul_(1 + 0.2 * torch.randn_like(parameter))
            elif "lora_embedding" in name:
                parameter.mul_(0.2)
    return model


def merged(model):
    return copy.deepcopy(model).merge_and_unload().eval()


def assert_same(ours, theirs):
    assert ours.sites == theirs.sites
    assert len(ours.sites) == 13 and ours.adapter.replay_limit
    reads = [Read(site, "all") for site in theirs.sites]
    for a, b in zip(ours.read_many(TOKENS, reads), theirs.read_many(TOKENS, reads), strict=True):
        close(a.values, b.values)
    close(*(model.logits(TOKENS, [Edit("result", 1, 2)]) for model in (ours, theirs)))
    for name in theirs.adapter.weights():
        if name.startswith("W_") or name.endswith(".weight"):
            close(ours.weight(name), theirs.weight(name))


def shares(model, **options):
    run = patchlens.run("logit-attribution", model, ROWS[:3], model_options=options)
    return run.frame().sort("example_id", "site", "layer", "head")["share"]


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_lora_equals_the_merged_model(name):
    kind, settings = ADAPTERS[name]
    base = save_tiny_model("base", kind, tie_word_embeddings=False, attention_bias=True)
    model = tuned(AutoModelForCausalLM.from_pretrained(base), **settings)
    model.save_pretrained("adapter")
    right = merged(model)
    for target in (model, "adapter"):
        assert_same(patchlens.load(target), patchlens.load(right))
        close(shares(target), shares(right))


@pytest.mark.parametrize("name", ["dora", "ends"])
def test_a_lora_in_bfloat16_keeps_every_site_and_passes_the_audit(name):
    base = save_tiny_model("base", tie_word_embeddings=False)
    tuned(AutoModelForCausalLM.from_pretrained(base), **ADAPTERS[name][1]).save_pretrained("adapter")
    assert len(check_adapter("adapter", dtype="bfloat16").sites) == 13
    close(shares("adapter", dtype="bfloat16"), shares("adapter"), 0.2)


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(
            target_modules=["o_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False
        ),
        peft.LoHaConfig(target_modules=["o_proj"], init_weights=False),
        peft.OFTConfig(target_modules=["o_proj"], oft_block_size=8, init_weights=False),
        peft.TrainableTokensConfig(token_indices=[7, 9], init_weights=False),
    ],
)
def test_other_kinds_of_adapter_equal_the_merged_model(config):
    model = peft.get_peft_model(tiny_model(), config)
    assert_same(patchlens.load(model), patchlens.load(merged(model)))


def test_a_lora_on_a_tied_embedding_leaves_the_unembedding_alone():
    base = save_tiny_model("base", tie_word_embeddings=True)
    model = tuned(AutoModelForCausalLM.from_pretrained(base), target_modules=["embed_tokens"]).eval()
    model.save_pretrained("adapter")
    close(patchlens.load("adapter").logits(TOKENS[:1]), model(torch.tensor(TOKENS[:1])).logits[:, -1].detach())


def test_adapters_that_are_switched_after_loading_are_followed():
    base = tiny_model()
    raw = copy.deepcopy(base)
    for name in ("a", "b"):
        raw.add_adapter(lora(target_modules=["o_proj", "down_proj", "lm_head"]), name)
    model = check_adapter(raw)
    for active in (["a"], ["b"], ["a", "b"], []):
        raw.set_adapter(active) if active else raw.disable_adapters()
        right = copy.deepcopy(base)
        for path, module in raw.named_modules():
            for name in active if hasattr(module, "base_layer") else ():
                right.get_submodule(path).weight.data += module.get_delta_weight(name).detach()
        assert_same(model, patchlens.load(right))


def test_a_peft_model_comes_back_as_it_was():
    raw = tuned(tiny_model(), lora_dropout=0.5, target_modules=["o_proj", "lm_head"]).train()

    def state():
        modules = [
            (m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in raw.modules()
        ]
        return modules, [(name, p.requires_grad, p.grad, p._version) for name, p in raw.named_parameters()]

    raw(torch.tensor(TOKENS[:1]))
    before, model = state(), patchlens.load(raw)
    model.sweep(TOKENS, model.each(Edit("result")), "kl")
    traces = [next(m.trace(Example("a", TOKENS[0], 3), ["z"], "logprob")) for m in (model, patchlens.load(merged(raw)))]
    close(*(trace.gradients["z", 0] for trace in traces))
    assert state() == before


def test_an_adapter_that_adds_tokens_brings_its_tokenizer():
    raw, tokenizer = AutoModelForCausalLM.from_pretrained(save_tiny_model("base")), tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    raw.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = tuned(raw).eval()
    model.save_pretrained("adapter", save_embedding_layers=True)
    tokenizer.save_pretrained("adapter")
    right = model(torch.tensor([[0, len(tokenizer) - 1]])).logits[:, -1]
    close(patchlens.load("adapter").logits("<new>"), right.detach())


def test_a_changed_base_model_is_another_run():
    tuned(AutoModelForCausalLM.from_pretrained(save_tiny_model("base"))).save_pretrained("adapter")
    first = patchlens.run("evaluate", "adapter", ROWS)
    assert patchlens.run("evaluate", "adapter", ROWS).reused
    shutil.rmtree("base")
    save_tiny_model("base", seed=1)
    second = patchlens.run("evaluate", "adapter", ROWS)
    assert not second.reused and not second.frame()["value"].equals(first.frame()["value"])


def test_an_adapter_and_its_base_on_the_hub(monkeypatch, tmp_path):
    """The Hub's cache stands in for the Hub."""
    model = tuned(AutoModelForCausalLM.from_pretrained(save_tiny_model("base")))
    model.peft_config["default"].base_model_name_or_path = "someone/base"
    model.save_pretrained("adapter", save_embedding_layers=False)
    for name, commit in (("base", "b" * 40), ("adapter", "a" * 40)):
        cached = tmp_path / "hub" / f"models--someone--{name}"
        shutil.copytree(name, cached / "snapshots" / commit)
        (cached / "refs").mkdir()
        (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_same(patchlens.load("someone/adapter"), patchlens.load(merged(model)))
    assert patchlens.run("evaluate", "someone/adapter", ROWS).info["model_revision"] == f"{'a' * 40}+{'b' * 40}"


@pytest.mark.parametrize(
    "config, message",
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "adds virtual tokens"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "adds virtual tokens"),
        (lora(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "only after certain tokens"),
    ],
)
def test_what_cannot_be_served_gets_a_message(tiny, config, message):
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), config)
    model.save_pretrained("adapter")
    for target in (model, "adapter"):
        with pytest.raises(PatchlensError, match=message):
            patchlens.load(target)


def test_an_adapter_for_another_base_is_refused(tiny):
    tuned(AutoModelForCausalLM.from_pretrained(tiny)).save_pretrained("adapter")
    path = Path("adapter/adapter_config.json")
    cases = [
        (save_tiny_model("short", num_hidden_layers=2), "does not fit its base"),
        ("./gone", "needs its base model"),
    ]
    for base, message in cases:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base}))
        with pytest.raises(PatchlensError, match=message):
            patchlens.load("adapter")


def quantised(**settings):
    base = save_tiny_model("base", hidden_size=64, head_dim=16, intermediate_size=128, attention_bias=True)
    config = BitsAndBytesConfig(**settings)
    model = AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )
    model.save_pretrained("quantised")
    tiny_tokenizer().save_pretrained("quantised")
    return model


def test_a_4_bit_model_equals_its_dequantised_weights():
    raw = quantised(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    right = AutoModelForCausalLM.from_pretrained("quantised", dtype=torch.float32, device_map="cpu").dequantize()
    for target in (raw, "quantised"):
        assert_same(patchlens.load(target), patchlens.load(right))
        close(shares(target), shares(right))
    own = raw(torch.tensor(TOKENS[:1])).logits[:, -1].detach()  # On some processors, this repacks the weights.
    close(check_adapter(raw).logits(TOKENS[:1]), own, 0.05)


def test_a_lora_on_a_4_bit_model():
    raw = quantised(load_in_4bit=True)
    right = AutoModelForCausalLM.from_pretrained("quantised", dtype=torch.float32, device_map="cpu").dequantize()
    model = tuned(raw)
    model.save_pretrained("adapter")
    assert_same(patchlens.load(model), patchlens.load(merged(peft.PeftModel.from_pretrained(right, "adapter"))))


def test_an_8_bit_model_gets_a_message_whose_advice_works():
    raw = quantised(load_in_8bit=True)
    for target in (raw, "quantised"):
        with pytest.raises(PatchlensError, match="8-bit model cannot be run.*dequantize"):
            patchlens.load(target)
    assert len(check_adapter(raw.dequantize(torch.float32)).sites) == 13
