"""What identifies a model, and that each of its options is honoured or refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

import patchlens
from patchlens import PatchlensError
from patchlens.testing import save_tiny_model, tiny_model
from patchlens_models.hub import HuggingFace, Llama2
from patchlens_models.random_weights import random_model


def identity(target, device="cpu", source=HuggingFace, **options):
    return source.configure(options).resolve(target, device, patchlens.Registry())


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    "file, matters",
    [
        ("additional_chat_templates/tools.jinja", True),
        ("words.tiktoken", True),
        ("README.md", False),
        (".git/HEAD", False),
        ("checkpoint-5/config.json", False),
    ],
)
def test_the_files_that_identify_a_folder(tiny, file, matters):
    shutil.copytree(tiny, "model")
    write(f"model/{file}", "one")
    before = identity("model")
    write(f"model/{file}", "two")
    assert (identity("model") != before) == matters


def test_a_shard_outside_the_folder_identifies_it(tiny):
    shutil.copytree(tiny, "model")
    write("model/model.safetensors.index.json", json.dumps({"weight_map": {"a": "../shard.safetensors"}}))
    write("shard.safetensors", "one")
    before = identity("model")
    write("shard.safetensors", "two")
    assert identity("model") != before


def test_code_from_another_repository_leaves_a_model_without_a_revision():
    save_tiny_model("model", auto_map={"AutoModelForCausalLM": "someone/code--modeling.Model"})
    assert "revision" in identity("model")
    assert "revision" not in identity("model", trust_remote_code=True)


def test_transformer_lens_loads_the_commit_that_identifies_it(monkeypatch):
    from transformer_lens.model_bridge import TransformerBridge

    def boot(name, revision=None, **_):
        raise PatchlensError(f"{name} at {revision}")

    monkeypatch.setattr("patchlens_models.hub_files._commit_of", lambda name, revision: "abc")
    monkeypatch.setattr("patchlens_models.hub_files._fetch", lambda *_: None)
    monkeypatch.setattr(TransformerBridge, "boot_transformers", boot)
    with pytest.raises(PatchlensError, match="someone/model at abc"):
        patchlens.load("tl:someone/model")


def test_options_without_effect_are_refused(tiny):
    for target, options in [
        (tiny, {"revision": "main"}),
        (tiny, {"weights": "random", "device_map": "auto"}),
        ("llama2-7b", {"weights": "random", "revision": "main"}),
    ]:
        with pytest.raises(PatchlensError, match=f"option {[*options][-1]} would have no effect"):
            patchlens.load(target, device="meta", **options)
    with pytest.raises(PatchlensError, match="option revision would have no effect"):
        patchlens.run("evaluate", tiny, patchlens.testing.ROWS, model_options={"revision": "main"})
    for loaded in (tiny_model(), patchlens.load(f"tl:{tiny}").adapter.module):
        with pytest.raises(PatchlensError, match="cannot take the option dtype"):
            patchlens.load(loaded, dtype="float16")


@pytest.mark.parametrize("prefix", ["", "tl:"])
def test_end_tokens_are_those_of_the_generation_config(prefix):
    GenerationConfig(eos_token_id=[1, 7]).save_pretrained(save_tiny_model("model"))
    assert list(patchlens.load(f"{prefix}model").adapter.end_tokens) == [1, 7]


def test_random_weights_have_one_identity_on_every_device(tiny):
    options = {"source": Llama2, "weights": "random", "tokenizer": tiny}
    assert identity("llama2-7b", "cuda", **options) == identity("llama2-7b", "cpu", **options)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_random_weights_are_seeded_and_spread_as_transformers_spreads_them(kind, monkeypatch):
    config = AutoConfig.for_model(kind, hidden_size=64, num_hidden_layers=2, num_attention_heads=4, vocab_size=40000)
    config.intermediate_size = 128
    state = torch.get_rng_state()
    ours = random_model(config, "cpu").state_dict()
    assert torch.get_rng_state().equal(state)
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    again = random_model(config, "cpu", dtype=torch.bfloat16).state_dict()
    for name, theirs in AutoModelForCausalLM.from_config(config, dtype=torch.float32).state_dict().items():
        assert again[name].equal(ours[name].bfloat16())
        assert float(ours[name].std()) == pytest.approx(float(theirs.std()), rel=0.1)
    assert len(ours["lm_head.weight"].unique(dim=0)) == 40000  # No two blocks of rows share a seed.


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_random_weights_are_the_same_on_a_gpu(tiny):
    on_cpu, on_gpu = (patchlens.load(tiny, weights="random", device=device) for device in ("cpu", "cuda"))
    assert all(on_gpu.weight(name).cpu().equal(on_cpu.weight(name)) for name in on_cpu.adapter.weights())
