"""A model with a user's own code in it gives that model's numbers, or is refused."""

import functools

import pytest
import torch
from torch import nn

import patchlens
from patchlens import PatchlensError
from patchlens.testing import tiny_model
from support import close

PROMPTS = [[3, 4, 5, 6], [3, 4, 9, 9, 8, 7, 6, 5, 4, 3, 11, 12], [3, 4, 5, 7]]
VECTOR = torch.randn(32, generator=torch.Generator().manual_seed(0))


def steered(x, positions):
    x = x.clone()
    x[:, positions] += VECTOR
    return x


class Steering(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.down_proj = inner, inner.down_proj

    def forward(self, x):
        return steered(self.inner(x), -1)


def on_the_last_token(layer):
    layer.mlp.register_forward_hook(lambda _, __, out: steered(out, -1))


def on_tokens_past_those_of_the_checks(layer):
    layer.mlp.register_forward_pre_hook(lambda _, args: steered(args[0], slice(9, None)))


def in_a_module(layer):
    layer.mlp = Steering(layer.mlp)


def in_a_decorated_forward(layer):
    inner = layer.mlp.forward
    layer.mlp.forward = torch.no_grad()(functools.wraps(inner)(lambda x: steered(inner(x), slice(1, None))))


def own_logits(raw):
    with torch.no_grad():
        return torch.stack([raw(torch.tensor([tokens])).logits[0, -1] for tokens in PROMPTS])


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    "alter", [on_the_last_token, on_tokens_past_those_of_the_checks, in_a_module, in_a_decorated_forward]
)
def test_code_that_depends_on_the_position_sees_whole_prompts(alter, late):
    raw = tiny_model()
    loaded_before = patchlens.load(raw)
    alter(raw.model.layers[1])
    model = loaded_before if late else patchlens.load(raw)
    close(model.logits(PROMPTS), own_logits(raw))
    theirs = raw.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=4, do_sample=False, use_cache=False)
    assert list(model.generate(PROMPTS, 4)[0].tokens) == theirs[0, 4:].tolist()


def test_a_hook_on_every_module_counts_too():
    raw = tiny_model()
    model, mlp = patchlens.load(raw), raw.model.layers[1].mlp
    with nn.modules.module.register_module_forward_hook(lambda m, _, out: steered(out, -1) if m is mlp else None):
        close(model.logits(PROMPTS), own_logits(raw))


def test_a_late_hook_costs_what_it_makes_wrong_until_it_is_removed():
    raw = tiny_model()
    model = patchlens.load(raw)
    hook = raw.model.layers[1].self_attn.o_proj.register_forward_hook(lambda _, __, out: out * 2)
    with hook, pytest.raises(PatchlensError, match="does not offer result"):
        model.read(PROMPTS, "result")
    with raw.lm_head.register_forward_hook(lambda _, __, out: out * 2):
        for _ in range(2):
            with pytest.raises(PatchlensError, match="lens equals the output failed"):
                model.logits(PROMPTS)
    close(model.read(PROMPTS, "result").values.sum(3), model.read(PROMPTS, "attn_out").values)
    assert model.adapter.replay_limit


def test_the_hooks_of_transformers_itself_cost_nothing():
    raw = tiny_model()
    model = patchlens.load(raw)
    raw(torch.tensor(PROMPTS[:1]), output_hidden_states=True)
    raw.enable_input_require_grads()
    close(model.logits(PROMPTS), own_logits(raw))
    assert model.adapter.replay_limit and patchlens.load(raw).adapter.replay_limit


def test_the_strength_of_a_fine_tune_may_change_while_text_is_shared():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(tiny_model(), config).eval().requires_grad_(False)
    model = patchlens.load(tuned)
    assert model.adapter.replay_limit
    with model.sharing():
        model.logits(PROMPTS)
        for change in (peft.helpers.rescale_adapter_scale(tuned, 3.0), tuned.disable_adapter()):
            with change:
                close(model.logits(PROMPTS), own_logits(tuned))


@pytest.mark.parametrize("positions", [-1, slice(1, None)])
def test_a_final_norm_that_depends_on_the_position_is_refused(positions):
    raw = tiny_model()
    raw.model.norm.register_forward_hook(lambda _, __, out: steered(out, positions))
    with pytest.raises(PatchlensError, match="lens equals the output failed"):
        patchlens.load(raw)
