"""Each method's numbers as a TransformerLens user would get them.

Each function takes prompts of one length, and returns the numbers in the order of patchlens's rows. Only the hook
points that an analysis needs are cached.
"""

import torch


def _tokens(prompts):
    return torch.tensor([prompt.tokens for prompt in prompts])


def _cache(bridge, prompts, *endings):
    return bridge.run_with_cache(_tokens(prompts), names_filter=lambda name: name.endswith(endings), return_type=None)[
        1
    ]


def _unembed(bridge, x):
    return bridge.unembed(bridge.ln_final(x[None]))[0]


def _results(bridge, cache, position, layers):
    """[example, layer, head, d_model]."""
    return torch.stack(
        [torch.einsum("ehd,hdm->ehm", cache["z", i][:, position], bridge.blocks[i].attn.W_O) for i in range(layers)], 1
    )


def _difference(logits, prompts):
    return torch.stack([row[-1, p.answer] - row[-1, p.wrong_answer] for row, p in zip(logits, prompts, strict=True)])


def _with_z(bridge, prompts, change):
    hooks = [(f"blocks.{i}.attn.hook_z", lambda z, hook, i=i: change(i, z)) for i in range(bridge.cfg.n_layers)]
    return bridge.run_with_hooks(_tokens(prompts), fwd_hooks=hooks)


def evaluate(bridge, prompts):
    return bridge(_tokens(prompts))[:, -1].softmax(-1)[range(len(prompts)), [prompt.answer for prompt in prompts]]


def logit_lens(bridge, prompts):
    results = _results(bridge, _cache(bridge, prompts, "hook_z"), -1, bridge.cfg.n_layers).flatten(1, 2)
    return torch.stack([_unembed(bridge, x).softmax(-1)[:, p.answer] for x, p in zip(results, prompts, strict=True)])


def attention(bridge, prompts):
    cache = _cache(bridge, prompts, "hook_pattern")
    last = torch.stack([cache["pattern", i][:, :, -1] for i in range(bridge.cfg.n_layers)], 1)
    return torch.stack([x[..., list(p.spans["source"])].sum(-1) for x, p in zip(last, prompts, strict=True)])


def flow(bridge, prompts):
    """The number of nodes. Each position's heads are decoded once."""
    (prompt,), cache, decoded = prompts, _cache(bridge, prompts, "hook_z", "hook_pattern", "hook_resid_pre"), {}
    nodes, frontier, widths = set(), [(len(prompt.tokens) - 1, bridge.cfg.n_layers, prompt.answer)], [8, 4, 3, 2]
    while frontier:
        asked, frontier, width = frontier, [], widths.pop(0) if widths else 1
        for position, below, token in asked:
            if len(decoded.get(position, [()])[0]) < below:
                best = _unembed(bridge, _results(bridge, cache, position, below).flatten(0, 2)).softmax(-1).max(-1)
                decoded[position] = [x.view(below, -1) for x in best]
            probabilities, tops = (x[:below] for x in decoded[position])
            writers = sorted(
                ((float(probabilities[i, h]), i, h) for i, h in (tops == token).nonzero().tolist()), reverse=True
            )
            for _, layer, head in writers[:width]:
                source = int(cache["pattern", layer][0, head, position].argmax())
                if (layer, head, position) not in nodes and layer and source:
                    frontier.append(
                        (source, layer, int(_unembed(bridge, cache["resid_pre", layer][0, [source]]).argmax()))
                    )
                nodes.add((layer, head, position))
    return torch.tensor([len(nodes)])


def pruning_point(bridge, prompts):
    """One point of the curve: the first half of the layers at zero, at the last token."""

    def change(layer, z):
        z[:, -1] *= layer >= bridge.cfg.n_layers // 2
        return z

    return _with_z(bridge, prompts, change)[:, -1].log_softmax(-1)[range(len(prompts)), [p.answer for p in prompts]]


def direct_effect(bridge, prompts, caches):
    """One head, 9.9."""

    def change(layer, z):
        z = caches[0]["z", layer].clone()
        if layer == 9:
            z[:, :, 9] = caches[1]["z", 9][:, :, 9]
        return z

    return _difference(_with_z(bridge, prompts, change), prompts)


def faithfulness_point(bridge, prompts, caches):
    """One point of the curve: only 9.9 is kept."""

    def change(layer, z):
        new = caches[1]["z", layer].clone()
        if layer == 9:
            new[:, :, 9] = z[:, :, 9]
        return new

    return _difference(_with_z(bridge, prompts, change), prompts)


def both_caches(bridge, prompts):
    return _cache(bridge, prompts, "hook_z"), _cache(bridge, [prompt.corrupt for prompt in prompts], "hook_z")


def attribution(bridge, prompts):
    clean, seen = _cache(bridge, prompts, "hook_z"), []
    with torch.enable_grad():
        logits = _with_z(bridge, [prompt.corrupt for prompt in prompts], lambda _, z: seen.append(z) or z)
        gradients = torch.autograd.grad(_difference(logits, prompts).sum(), seen)
    return torch.stack(
        [((clean["z", i] - z) * g).sum((1, 3)) for i, (z, g) in enumerate(zip(seen, gradients, strict=True))], 1
    )


def logit_attribution(bridge, prompts):
    cache = _cache(bridge, prompts, "hook_z", "ln_final.hook_scale")
    results = _results(bridge, cache, -1, bridge.cfg.n_layers)
    directions = (
        bridge.W_U.T[[prompt.answer for prompt in prompts]]
        * bridge.ln_final.weight
        / cache["ln_final.hook_scale"][:, -1]
    )
    return torch.einsum("elhm,em->elh", results - results.mean(-1, keepdim=True), directions)


def generate(bridge, prompts):
    return bridge.generate(_tokens(prompts), max_new_tokens=16, do_sample=False, stop_at_eos=False, verbose=False)[
        :, -16:
    ]
