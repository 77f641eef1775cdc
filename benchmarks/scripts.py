"""Each method's numbers, as a careful user of TransformerLens or nnsight would get them.

A script takes a library, the adapter (for weights alone) and prompts of one length, and returns the numbers in the
order of patchlens's rows. It keeps only the activations and positions that it needs.
"""

import torch

GENERATED = 16
POSITIONS = {"last": slice(-1, None), "all": slice(None), "each": slice(-2, -1)}


def tokens_of(prompts):
    return torch.tensor([prompt.tokens for prompt in prompts])


def _cache(library, adapter, prompts, **picks):
    """For each site, a list by layer of what its function picks from the activation."""
    found = {site: [] for site in picks}
    hooks = {
        (site, layer): lambda x, site=site: found[site].append(picks[site](x))
        for layer in range(adapter.n_layers)
        for site in picks
    }
    library.run(tokens_of(prompts), hooks, logits=False)
    return found.values()


def all_z(library, adapter, prompts):
    (z,) = _cache(library, adapter, prompts, z=lambda z: z)
    return z


def _last(x):
    return x[:, -1]


def _unembed(adapter, x):
    return adapter.head(adapter.final_norm(x))


def _results(adapter, z):
    """[example, head, d_head] for each layer, to [example, layer, head, d_model]."""
    results = []
    for parts, x in zip(adapter.parts, z, strict=False):
        out = parts[adapter.family.out]
        weight = out.weight.T if isinstance(out, torch.nn.Linear) else out.weight
        results.append(torch.einsum("ehd,hdm->ehm", x, weight.view(*x.shape[1:], -1)))
    return torch.stack(results, 1)


def _pick(values, tokens):
    """[..., example, vocabulary] to [..., example]."""
    return values[..., range(len(tokens)), tokens]


def logit_diff(logits, prompts):
    return _pick(logits, [p.answer for p in prompts]) - _pick(logits, [p.wrong_answer for p in prompts])


def logprob(logits, prompts):
    return _pick(logits.log_softmax(-1), [prompt.answer for prompt in prompts])


def sweep(library, prompts, masks, change, metric=logit_diff, every_layer=False):
    """[example, variant]. The batch holds one copy of the prompts for each [layer, head] mask."""

    def hook(z, layer):
        copies = z.unflatten(0, (len(masks), -1))
        return change(copies, masks[:, layer, None, None, :, None], layer).expand_as(copies).flatten(0, 1)

    layers = [layer for layer in range(masks.shape[1]) if every_layer or masks[:, layer].any()]
    hooks = {("z", layer): lambda z, layer=layer: hook(z, layer) for layer in layers}
    logits = library.run(tokens_of(prompts).repeat(len(masks), 1), hooks)
    return metric(logits.unflatten(0, (len(masks), -1)), prompts).T


def patching(library, prompts, masks, clean, at):
    def change(z, mask, layer):
        z[:, :, at] = torch.where(mask, clean[layer][:, at], z[:, :, at])
        return z

    return sweep(library, [prompt.corrupt for prompt in prompts], masks, change)


def ablation(library, prompts, masks):
    def change(z, mask, _):
        z[:, :, -1:] *= ~mask
        return z

    return sweep(library, prompts, masks, change, logprob)


def path_patching(library, prompts, masks, clean, corrupt):
    return sweep(library, prompts, masks, lambda _, mask, i: corrupt[i].where(mask, clean[i]), every_layer=True)


def faithfulness(library, prompts, masks, corrupt):
    return sweep(library, prompts, masks, lambda z, mask, layer: corrupt[layer].where(mask, z))


def evaluate(library, adapter, prompts):
    return logprob(library.run(tokens_of(prompts), {}), prompts).exp()


def logit_lens(library, adapter, prompts):
    (z,) = _cache(library, adapter, prompts, z=_last)
    results, answers = _results(adapter, z).flatten(1, 2).transpose(0, 1), [prompt.answer for prompt in prompts]
    parts = results.split(max(1, 256 // len(prompts)))
    return torch.cat([_pick(_unembed(adapter, part).softmax(-1), answers) for part in parts]).T


def attention(library, adapter, prompts):
    (mass,) = _cache(library, adapter, prompts, pattern=lambda pattern: pattern[:, :, -1, :1].sum(-1))
    return torch.stack(mass, 1)


def flow(library, adapter, prompts):
    residuals, z, sources = _cache(
        library, adapter, prompts, resid_pre=lambda x: x, z=lambda z: z, pattern=lambda pattern: pattern.argmax(-1)
    )
    return torch.tensor([_nodes(adapter, prompt, e, residuals, z, sources) for e, prompt in enumerate(prompts)])


def _nodes(adapter, prompt, e, residuals, z, sources):
    """The size of one tree. Each position's heads are decoded once."""
    nodes, decoded = set(), {}
    frontier, widths = [(len(prompt.tokens) - 1, adapter.n_layers, prompt.answer)], [8, 4, 3, 2]
    while frontier:
        asked, frontier, width = frontier, [], widths.pop(0) if widths else 1
        for position, below, token in asked:
            if len(decoded.get(position, [()])[0]) < below:
                results = _results(adapter, [x[[e], position] for x in z[:below]])[0]
                decoded[position] = _unembed(adapter, results).softmax(-1).max(-1)
            probabilities, tops = (x[:below] for x in decoded[position])
            writers = [(float(probabilities[i, h]), i, h) for i, h in (tops == token).nonzero().tolist()]
            for _, layer, head in sorted(writers, reverse=True)[:width]:
                source = int(sources[layer][e, head, position])
                if (layer, head, position) not in nodes and layer and source:
                    frontier.append((source, layer, int(_unembed(adapter, residuals[layer][e, source]).argmax())))
                nodes.add((layer, head, position))
    return len(nodes)


def attribution(library, adapter, prompts):
    clean, seen = all_z(library, adapter, prompts), []
    hooks = {("z", layer): lambda z: seen.append(z) or z for layer in range(adapter.n_layers)}
    with torch.enable_grad():
        logits = library.run(tokens_of(prompt.corrupt for prompt in prompts), hooks)
        gradients = torch.autograd.grad(logit_diff(logits, prompts).sum(), seen)
    return torch.stack([((a - b) * g).sum((1, 3)) for a, b, g in zip(clean, seen, gradients, strict=True)], 1)


def logit_attribution(library, adapter, prompts):
    z, residuals = _cache(library, adapter, prompts, z=_last, resid_post=_last)
    results, final, norm = _results(adapter, z), residuals[-1], adapter.final_norm
    if isinstance(norm, torch.nn.LayerNorm):
        results, final = (x - x.mean(-1, keepdim=True) for x in (results, final))
    directions = adapter.head.weight[[prompt.answer for prompt in prompts]] * norm.weight
    return torch.einsum("elhm,em->elh", results, directions / (final.square().mean(-1, keepdim=True) + 1e-5).sqrt())


def generate(library, adapter, prompts):
    return library.generate(tokens_of(prompts), GENERATED)


def features(library, adapter, prompts):
    (residuals,) = _cache(library, adapter, prompts, resid_post=_last)
    return torch.stack(residuals, 1)


def probes(features, target, is_test, ridge):
    """The test R² of a ridge regression per layer, fitted beside one on shuffled labels."""
    x, y = features.transpose(0, 1).double(), target.double()
    x = (x - x[:, ~is_test].mean(1, keepdim=True)) / x[:, ~is_test].std(1, keepdim=True, correction=0)
    train, seen = x[:, ~is_test], y[~is_test] - y[~is_test].mean()
    both, is_wide = torch.stack([seen, seen[torch.randperm(len(seen))]], 1), len(seen) < x.shape[-1]
    gram = train @ train.mT if is_wide else train.mT @ train
    gram += ridge * len(seen) * torch.eye(gram.shape[-1])
    weights = train.mT @ torch.linalg.solve(gram, both) if is_wide else torch.linalg.solve(gram, train.mT @ both)
    errors = (x[:, is_test] @ weights)[..., 0] + y[~is_test].mean() - y[is_test]
    return 1 - errors.square().mean(1) / y[is_test].var(correction=0)


def spectrum(weight):
    """Both libraries leave this to torch. Returns the singular values, having computed all that the method stores."""
    for matrix in (torch.randn_like(weight), weight):
        directions, _, _ = torch.linalg.svd(matrix - matrix.mean(0), full_matrices=False)
        torch.fft.rfft(directions, dim=0).abs().square().max(0)
        values = torch.linalg.svdvals(matrix)
    return values
