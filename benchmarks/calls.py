"""Calls on the model object, without a store."""

import torch

import libraries
import patchlens
import scripts
from common import GPT2, PYTHIA, agree, fastest, header, row, times, tolerance
from patchlens import Edit, Read


def _ioi(model, count):
    return model.tokenize(patchlens.Registry().task("ioi", {"n": count}).examples())


def _calls(model, prompts):
    """Each call, and the same on a library."""
    tokens, layers = scripts.tokens_of(prompts), range(model.n_layers)

    def zeroed(z):
        z[:, -1, 1] = 0
        return z

    def our_gradients():
        (found,) = model.gradients(prompts, [Read("z", "all")], "logit_diff")
        return found.gradients[0].values

    def their_gradients(library):
        seen = []
        with torch.enable_grad():
            logits = library.run(tokens, {("z", layer): lambda z: seen.append(z) or z for layer in layers})
            return torch.stack(torch.autograd.grad(scripts.logit_diff(logits, prompts).sum(), seen), 1)

    return {
        "logits": (lambda: model.logits(prompts), lambda library: library.run(tokens, {})),
        "score": (
            lambda: model.score(prompts, "logit_diff", [Edit("z", 2, 1)]),
            lambda library: scripts.logit_diff(library.run(tokens, {("z", 2): zeroed}), prompts),
        ),
        "read": (
            lambda: model.read(prompts, "z", "all").values,
            lambda library: torch.stack(scripts.all_z(library, model.adapter, prompts), 1),
        ),
        "gradients": (our_gradients, their_gradients),
        "generate": (
            lambda: torch.tensor([model.generate(prompts, scripts.GENERATED)[0].tokens]),
            lambda library: library.generate(tokens, scripts.GENERATED),
        ),
    }


@torch.no_grad()
def one_prompt():
    header("Milliseconds", "patchlens", "TransformerLens", "nnsight", "Gain", "Difference")
    for name in (PYTHIA, GPT2):
        model, *both = libraries.load(name)
        for call, (ours, script) in _calls(model, _ioi(model, 1)).items():
            seconds, values = fastest(ours)
            theirs, found = zip(*(fastest(script, library) for library in both), strict=True)
            milliseconds = [1e3 * taken for taken in (seconds, *theirs)]
            error = agree(values, found[1], tolerance(name))
            row(f"{name.partition('/')[2]}, `{call}`", *milliseconds, times(min(theirs) / seconds), error)


def steering():
    """100 heads and 100 vectors, at the same layers and the last token of 32 prompts."""
    model = libraries.load(GPT2)[0]
    prompts, heads = _ioi(model, 32), model.each(Edit("z"))[:100]
    vectors = torch.randn(100, *model.site("resid_pre").shape, generator=torch.Generator().manual_seed(0))
    steered = [Edit("resid_pre", head.layer, value=x, add=True) for head, x in zip(heads, vectors, strict=True)]
    by_heads, by_vectors = (fastest(model.sweep, prompts, edits, "logit_diff")[0] for edits in (heads, steered))
    header("100 heads", "100 steering vectors", "Ratio")
    row(f"{by_heads:.2f} s", f"{by_vectors:.2f} s", f"{by_vectors / by_heads:.2f}")
