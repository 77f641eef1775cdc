"""TransformerLens and nnsight behind one call, each in its fastest form, so that a script is written once for both.

`run(tokens, hooks)` gives the last token's logits, and unembeds no other. `hooks` maps (site, layer), in the order of
the forward pass, to a function that may return a replacement. With `logits=False` the pass ends at the last hook.
"""

import copy
from functools import cache, lru_cache

import torch

import patchlens
from common import python


class TransformerLens:
    def __init__(self, name):
        from transformer_lens.model_bridge import TransformerBridge

        self.bridge = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32).eval()

    def run(self, tokens, hooks, logits=True):
        named = [
            (f"blocks.{layer}.{'' if site.startswith('resid') else 'attn.'}hook_{site}", lambda x, hook, f=f: f(x))
            for (site, layer), f in hooks.items()
        ]
        if logits:
            return self.bridge.run_with_hooks(tokens, fwd_hooks=named, logits_to_keep=1, use_cache=False)[:, -1]
        top = max(layer for _, layer in hooks)
        return self.bridge.run_with_hooks(tokens, fwd_hooks=named, stop_at_layer=top + 1, use_cache=False)

    def generate(self, tokens, count):
        return self.bridge.generate(tokens, count, do_sample=False, stop_at_eos=False, verbose=False)[:, -count:]


class Nnsight:
    def __init__(self, adapter):
        from nnsight import NNsight

        self.raw, self.z_shape = copy.deepcopy(adapter.module), adapter.sites["z"].shape
        self.model, paths = NNsight(self.raw), {module: path for path, module in adapter.module.named_modules()}
        self.parts = [
            [self.model.get(paths[part]) for part in (block, own[adapter.family.attention], own[adapter.family.out])]
            for block, own in zip(adapter.layers, adapter.parts, strict=True)
        ]

    def run(self, tokens, hooks, logits=True):
        self._attend_by("eager" if any(site == "pattern" for site, _ in hooks) else "sdpa")
        found = []
        with self.model.trace(tokens, logits_to_keep=1, use_cache=False) as tracer:
            for (site, layer), hook in hooks.items():
                self._apply(site, hook, *self.parts[layer])
            if logits:
                found.append(self.model.output.logits[:, -1])
            else:
                tracer.stop()
        return found[0] if logits else None

    def _apply(self, site, hook, block, attention, projection):
        if site == "z":
            if (new := hook(projection.input.unflatten(-1, self.z_shape))) is not None:
                projection.input = new.flatten(-2)
        elif site == "pattern":
            hook(attention.output[1])
        else:
            hook(block.input if site == "resid_pre" else block.output)

    def _attend_by(self, kind):
        if self.raw.config._attn_implementation != kind:
            self.raw.set_attn_implementation(kind)

    def generate(self, tokens, count):
        """nnsight hands generation to transformers, and adds nothing when there is no intervention."""
        self._attend_by("sdpa")
        options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "max_new_tokens": count}
        return self.raw.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[:, -count:]


@lru_cache(maxsize=1)
def load(name):
    """A model as patchlens, TransformerLens and nnsight hold it."""
    model = patchlens.load(name, device="cpu")
    both, row = (TransformerLens(name), Nnsight(model.adapter)), {"prompt": [5, 6, 7], "answer": 8}
    patchlens.run("evaluate", model, [row, row])  # Each does its imports and set-up before anything is timed.
    with torch.no_grad():
        for library in both:
            library.run(torch.tensor([row["prompt"]]), {})
    return model, *both


@cache
def startup(name):
    """The seconds that a script takes to import each library and load a model with its tokenizer."""
    scripts = (
        f"import transformer_lens.model_bridge as m; m.TransformerBridge.boot_transformers({name!r}, device='cpu')",
        f"import nnsight, transformers as t; t.AutoTokenizer.from_pretrained({name!r}); "
        f"nnsight.NNsight(t.AutoModelForCausalLM.from_pretrained({name!r}, dtype='float32'))",
    )
    return [python("-c", script, repeats=2) for script in scripts]
