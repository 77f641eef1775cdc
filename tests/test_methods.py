"""Each analysis against a slow, direct computation."""

import itertools

import numpy as np
import polars as pl
import pytest
import torch

import by_hand
import patchlens
from patchlens import Edit, Example, PatchlensError
from patchlens.testing import ROWS
from support import FAMILIES, close, family_model

HEADS = list(itertools.product(range(3), range(4)))
COT = {"n": 2, "shots": 1}


@pytest.fixture(scope="module")
def raw(model):
    return model.adapter.module


@pytest.fixture(scope="module")
def prompts(model):
    return model.tokenize(patchlens.Registry().task("file", {"rows": ROWS}).examples())


def difference(prompt, logits):
    return float(logits[-1, prompt.answer] - logits[-1, prompt.wrong_answer])


def cot_prompts(model, task):
    return model.tokenize(task.examples())


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_patching(lab, raw, prompts, direction):
    run = lab.run("patching", task=ROWS, params={"direction": direction, "positions": "all,each"})
    values, ends = [], []
    for prompt in prompts:
        target, source = (prompt.corrupt, prompt) if direction == "denoise" else (prompt, prompt.corrupt)
        logits, cache = by_hand.run(raw, source.tokens)
        write = "z", 1, range(len(prompt.tokens)), 2, cache["z", 1][:, 2]
        values.append(difference(prompt, by_hand.run(raw, target.tokens, [write])[0]))
        ends.append((difference(prompt, by_hand.run(raw, target.tokens)[0]), difference(prompt, logits)))
    close(run.frame().filter(position="all", layer=1, head=2)["value"], values)
    (start, goal), summary = np.mean(ends, 0), run.frame("patching_summary").filter(layer=1, head=2)
    row = summary.filter(position="all").row(0, named=True)
    close(
        [row["effect"], row["stderr"]],
        [(np.mean(values) - start) / (goal - start), np.std(values, ddof=1) / 12**0.5],
        1e-3,
    )

    one = by_hand.run(raw, target.tokens, [("z", 1, [4], 2, cache["z", 1][[4], 2])])[0]
    close(
        run.frame().filter(position="each", layer=1, head=2, token_index=4, example_id="11")["value"],
        [difference(prompt, one)],
    )
    assert set(summary.filter(position="each")["n"]) == {4}  # The three templates are never averaged together.


def test_decision_and_induction_scores(lab, model, raw):
    task = lab.task("prontoqa", COT | {"subtasks": "5"})
    params = {"against": "knockout", "positions": "last,B2", "metric": "kl"}
    rows = lab.run("patching", task=task, params=params).frame().filter(example_id="1/5", layer=1, head=3)
    prompt, reference = cot_prompts(model, task)[1], cot_prompts(model, task.reference())
    assert all("umpus" not in p.example.prompt for p in reference)
    caches, (clean, own) = [by_hand.run(raw, p.tokens)[1] for p in reference], by_hand.run(raw, prompt.tokens)
    for position in ("last", "B2"):
        at = list(prompt.positions(position))
        means = [
            torch.cat([c["z", i][list(p.positions(position))] for p, c in zip(reference, caches, strict=True)]).mean(0)
            for i in range(3)
        ]
        writes = [*(("z", i, at, None, means[i]) for i in range(3)), ("z", 1, at, 3, own["z", 1][at, 3])]
        patched = by_hand.run(raw, prompt.tokens, writes)[0][-1].log_softmax(-1)
        wanted = torch.nn.functional.kl_div(patched, clean[-1].softmax(-1), reduction="sum")
        assert rows.filter(position=position)["value"].item() == pytest.approx(float(wanted), rel=1e-3, abs=5e-6)


@pytest.mark.parametrize("ablate", ["zero", "mean", "position_mean", "corrupt"])
def test_ablation_of_a_set_and_its_complement(lab, raw, prompts, ablate):
    caches, prompt = [by_hand.run(raw, p.tokens)[1] for p in prompts], prompts[5]
    length, corrupt = len(prompt.tokens), by_hand.run(raw, prompt.corrupt.tokens)[1]

    def value(layer, head):
        z = [cache["z", layer][:, head] for cache in caches]
        from_end = [torch.stack([x[-back] for x in z if len(x) >= back]).mean(0) for back in range(length, 0, -1)]
        return {
            "zero": 0,
            "mean": torch.cat(z).mean(0),
            "position_mean": torch.stack(from_end),
            "corrupt": corrupt["z", layer][:, head],
        }[ablate]

    for mode, heads in (("set", [(0, 1), (2, 3)]), ("complement", set(HEADS) - {(0, 1), (2, 3)})):
        params = {"heads": "0.1, 2.3", "mode": mode, "ablate": ablate, "positions": "all", "metric": "logit_diff"}
        row = lab.run("ablation", task=ROWS, params=params).frame().filter(example_id="5")
        logits = by_hand.run(raw, prompt.tokens, [("z", i, range(length), h, value(i, h)) for i, h in heads])[0]
        close(row["value"], [difference(prompt, logits)], 1e-3)
        assert row["size"].item() == len(heads)


def test_resampling_takes_another_examples_activation(lab, raw, prompts):
    params = {"ablate": "resample", "site": "resid_post", "heads": "2", "metric": "logit_diff"}
    for prompt, value in zip(prompts, lab.run("ablation", task=ROWS, params=params).frame()["value"], strict=True):
        others = [difference(prompt, by_hand.run(raw, other.tokens)[0]) for other in prompts if other is not prompt]
        assert min(abs(value - other) for other in others) < 1e-4


def test_a_query_drives_growing_sets_that_differ_by_subset(lab, model, raw):
    task = lab.task("prontoqa", COT | {"subtasks": "1,2,3"})
    query = "FROM (VALUES ('1', 2, 0), ('2', 0, 3), ('1', 1, 1)) t(subset, layer, head)"
    rows = lab.run("ablation", task=task, params={"heads": query, "mode": "growing", "ablate": "zero"}).frame()
    assert rows.filter(pl.col("example_id").str.starts_with("0/")).select("example_id", "size").rows() == [
        ("0/1", 0),
        ("0/1", 1),
        ("0/1", 2),
        ("0/2", 0),
        ("0/2", 1),
    ]
    for prompt, unit in zip(cot_prompts(model, task), [(2, 0), (0, 3)], strict=False):
        logits = by_hand.run(raw, prompt.tokens, [("z", unit[0], [-1], unit[1], 0)])[0]
        close(rows.filter(example_id=prompt.id, size=1)["value"], [float(logits[-1].log_softmax(-1)[prompt.answer])])


def test_evaluate_and_greedy_completions(lab, model, raw):
    start = model.tokenize("The capital of")[0].tokens
    written = raw.generate(torch.tensor([start]), max_new_tokens=6, do_sample=False)[0, len(start) :].tolist()
    assert list(model.generate("The capital of", 6)[0].tokens) == written
    rows = lab.run(
        "evaluate", task=[Example("right", start, written[0]), Example("wrong", start, written[0] + 1)]
    ).frame()
    assert rows["correct"].to_list() == [True, False]
    close(rows["answer_prob"], by_hand.run(raw, start)[0][-1].softmax(-1)[[written[0], written[0] + 1]])
    only = lab.run(
        "patching",
        task=[Example("right", start, written[0]), Example("wrong", start, written[0] + 1)],
        params={"correct_only": True, "against": "knockout", "metric": "prob"},
    )
    assert only.frame("examples")["example_id"].to_list() == ["right"]


def test_logit_lens_and_context_abidance():
    raw = patchlens.testing.tiny_model(vocab_size=12)
    model, text = patchlens.load(raw), torch.randint(12, (30,), generator=torch.Generator().manual_seed(0)).tolist()
    task = [
        Example(str(end), text[:end], text[end], spans={"question": (8, 15), "generated": (15, end)})
        for end in (15, 20, 29)
    ]
    params = {"site": "result,resid_mid", "abidance": True, "knockout": "0.2", "ablate": "zero"}
    run, total = patchlens.run("logit-lens", raw, task, params=params), 0
    for prompt in model.tokenize(task):
        cache = by_hand.run(raw, prompt.tokens, [("z", 0, [-1], 2, 0)])[1]
        logits = by_hand.unembed(raw, torch.stack([cache["result", i] for i in range(3)])).detach()
        rows = run.frame().filter(example_id=prompt.id, site="result", layer=1)
        close(rows["answer_prob"], logits[1, -1].softmax(-1)[:, prompt.answer])
        assert rows["top_token"].to_list() == model.token_texts(logits[1, -1].argmax(-1))
        assert rows["answer_rank"].to_list() == (logits[1, -1] > logits[1, -1, :, prompt.answer, None]).sum(-1).tolist()
        bigrams, tops = set(itertools.pairwise(prompt.tokens)), logits.argmax(-1).tolist()
        at = {*prompt.spans["question"], *prompt.spans["generated"]}
        wanted = [sum((prompt.tokens[p], tops[i][p][h]) in bigrams for p in at) for i, h in HEADS]
        assert run.frame("context_abidance").filter(example_id=prompt.id)["abiding"].to_list() == wanted
        total += sum(wanted)
    assert total


def test_top_among_is_exact_on_a_large_vocabulary():
    model = patchlens.load(patchlens.testing.tiny_model(vocab_size=9000))
    vectors = torch.randn(400, 32, generator=torch.Generator().manual_seed(0))
    order = model.unembed(vectors).topk(3).indices
    candidates = torch.where(torch.arange(400)[:, None] % 2 == 0, order[:, :2], order[:, 1:])
    assert model.top_among(vectors, candidates).tolist() == [
        int(top) if i % 2 == 0 else -1 for i, top in enumerate(order[:, 0])
    ]


@pytest.mark.parametrize("k", [1, 3])
def test_decoding_by_slices_equals_decoding_at_once(k):
    model = patchlens.load(patchlens.testing.tiny_model(vocab_size=9000))
    vectors, tokens = torch.randn(1500, 32, generator=torch.Generator().manual_seed(0)), torch.arange(1500) * 6
    found, logprobs = model.lens(vectors, tokens, k=k), model.unembed(vectors).log_softmax(-1)
    own = logprobs[range(1500), tokens]
    assert torch.equal(found.top, logprobs.topk(k).indices)
    close(found.logprob, own, 1e-5)
    close(found.top_logprob, logprobs.amax(-1), 1e-5)
    assert (found.rank - (logprobs > own[:, None]).sum(-1)).abs().float().mean() < 0.02  # A few tie by rounding.


def test_attention(lab, model, raw):
    task = lab.task("prontoqa", COT | {"subtasks": "2,5"})
    run = lab.run("attention", task=task, params={"queries": "last,C", "keys": "source,B1", "patterns": "mean"})
    assert set(run.frame().filter(example_id="0/2").select("query", "key").rows()) == {("last", "source")}
    prompt = cot_prompts(model, task)[1]
    patterns = torch.stack([by_hand.run(raw, prompt.tokens)[1]["pattern", i] for i in range(3)])
    mass = patterns[:, list(prompt.spans["C"])][..., list(prompt.spans["B1"])].sum(-1).mean(1)
    close(run.frame().filter(example_id="0/5", query="C", key="B1")["mass"], mass.flatten())
    weights = run.frame("attention_patterns").filter(example_id="0/5", query_index=len(prompt.tokens) - 1)
    close(weights["weight"], patterns[:, -1].mean((0, 1)))
    with pytest.raises(PatchlensError, match="Did you mean 'source'"):
        lab.run("attention", task=task, params={"keys": "sorce"})


def test_flow_against_a_recursion(raw):
    small = patchlens.testing.tiny_model(vocab_size=6, num_hidden_layers=4)
    tokens = torch.randint(6, (12, 7), generator=torch.Generator().manual_seed(1)).tolist()
    task = [Example(str(i), [*tokens[i // 2 * 2][:5], *row[5:]], i % 6) for i, row in enumerate(tokens)]
    nodes, depths = patchlens.run("flow", small, task, params={"widths": 99}).frame(), set()
    for example in task:
        cache, wanted = by_hand.run(small, example.prompt)[1], set()

        def expand(parent, position, below, token, cache=cache, wanted=wanted):
            for layer, head in itertools.product(range(below), range(4)):
                if by_hand.unembed(small, cache["result", layer][position, head]).argmax() == token:
                    source = int(cache["pattern", layer][position, head].argmax())
                    wanted.add((parent, node := (layer, head, position, source)))
                    if source:
                        expand(node, source, layer, by_hand.unembed(small, cache["resid_pre", layer][source]).argmax())

        expand(None, 6, 4, example.answer)
        rows = (
            nodes.filter(example_id=example.id)
            .select("node_id", "parent_id", "layer", "head", "target_position", "source_position")
            .rows()
        )
        named = {row[0]: row[2:] for row in rows}
        assert sorted(map(repr, wanted)) == sorted(repr((named.get(row[1]), row[2:])) for row in rows)
        depths |= set(nodes["depth"])
    assert len(depths) > 2


@pytest.mark.parametrize("receivers", [None, "2.1,2.3"])
def test_path_patching(lab, raw, prompts, receivers):
    prompt, rows = prompts[4], lab.run("path-patching", task=ROWS, params={"receivers": receivers}).frame()
    at, (clean, corrupt) = range(len(prompt.tokens)), (by_hand.run(raw, p.tokens)[1] for p in (prompt, prompt.corrupt))
    wanted = []
    for layer, head in HEADS[: 8 if receivers else 12]:
        held = [("z", i, at, None, clean["z", i]) for i in range(3)]
        logits, cache = by_hand.run(raw, prompt.tokens, [*held, ("z", layer, at, head, corrupt["z", layer][:, head])])
        if receivers:
            logits = by_hand.run(raw, prompt.tokens, [("q", 2, at, h, cache["q", 2][:, h]) for h in (1, 3)])[0]
        wanted.append(difference(prompt, logits))
    close(rows.filter(example_id="4")["value"], wanted)


def test_node_attribution(lab, raw, prompts):
    prompt, nudge = prompts[4], torch.zeros(3, 4, 1, requires_grad=True)
    clean, corrupt = (by_hand.run(raw, p.tokens)[1] for p in (prompt, prompt.corrupt))
    logits = by_hand.forward(
        raw, prompt.corrupt.tokens, lambda s, i, x: x + nudge[i] * (clean[s, i] - corrupt[s, i]) if s == "z" else x
    )
    (wanted,) = torch.autograd.grad(logits[-1, prompt.answer] - logits[-1, prompt.wrong_answer], nudge)
    run = lab.run("attribution", task=ROWS, params={"site": "z", "confirm": 12})
    close(run.frame().filter(example_id="4")["estimate"], wanted.flatten(), 1e-3)
    patched = lab.run("patching", task=ROWS)
    exact = (
        patched.frame("patching_summary").sort("layer", "head")["mean"]
        - patched.frame("patching_baselines")["corrupt"].mean()
    )
    close(run.frame("attribution_summary").sort("layer", "head")["exact"], exact, 1e-3)


def test_integrated_gradients_of_the_embedding_add_up_to_the_gap(lab):
    run = lab.run("attribution", task=ROWS[:2], params={"site": "embed", "steps": 100, "confirm": 1})
    close(run.frame()["estimate"], run.frame("attribution_exact")["exact"], 0.02)


@pytest.mark.parametrize("name", ["llama3", "neox", "olmo2", "gpt2"])
def test_edge_estimates_are_exact_for_a_small_change(name):
    raw = patchlens.testing.tiny_model(FAMILIES[name][0], **FAMILIES[name][1])
    table = raw.get_input_embeddings().weight.data
    table[6] = table[5] + 0.01 * table[7]
    task = [Example("a", [9, 5, 3, 8], 20, 21, [9, 6, 3, 8])]
    edges = patchlens.run("attribution", raw, task, params={"level": "edges", "confirm": 40}).frame(
        "attribution_summary"
    )
    confirmed = edges.drop_nulls("exact")
    assert set(confirmed["to_site"]) >= {"v", "mlp_in", "logits"}
    close(confirmed["estimate"], confirmed["exact"], 0.03)
    # A node's estimate is the sum over the edges that leave it.
    nodes = patchlens.run("attribution", raw, task, params={"site": "result"}).frame()
    close(
        edges.filter(site="result").group_by("layer", "head").agg(pl.sum("estimate")).sort("layer", "head")["estimate"],
        nodes["estimate"],
        0.01,
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_logit_shares_add_up(name):
    raw, tokens = family_model(name), [9, 5, 3, 8, 30, 31, 2]
    logits = raw(torch.tensor([tokens])).logits[0, -1].detach()
    for is_difference in (False, True):
        shares = patchlens.run(
            "logit-attribution", raw, [Example("a", tokens, 20, 21)], params={"difference": is_difference}
        ).frame()
        assert shares["share"].sum() == pytest.approx(float(logits[20] - is_difference * logits[21]), abs=1e-4)


@pytest.mark.parametrize("steps", [1, 2])
def test_attribution_does_not_depend_on_the_lengths_of_other_examples(lab, steps):
    rows = [
        {"id": str(n), "prompt": [*range(3, n), 4, 5], "corrupt_prompt": [*range(3, n), 9, 5], "answer": 7}
        for n in (5, 11, 8)
    ]
    params = {"site": "z,pattern,mlp_post,resid_pre", "metric": "logprob", "steps": steps}
    together = lab.run("attribution", task=rows, params=params).frame()
    for row in rows:
        alone = lab.run("attribution", task=[row], params=params).frame()
        close(together.filter(example_id=row["id"])["estimate"], alone["estimate"])


@pytest.mark.parametrize("count", [64, 16])  # More rows than columns, and fewer.
def test_spectrum(count):
    raw = patchlens.testing.tiny_model(vocab_size=64)
    table = raw.model.embed_tokens.weight.data[:count]
    table += 3 + 10 * torch.cos(2 * torch.pi * 5 * torch.arange(count) / count)[:, None]
    run = patchlens.run("spectrum", raw, params={"rows": count, "components": 2})
    rows = run.frame()
    directions, sizes, _ = np.linalg.svd(table.numpy() - table.numpy().mean(0), full_matrices=False)
    close(
        run.frame("spectrum_components").filter(matrix="model")["coordinate"].abs(),
        abs(directions * sizes)[:, :2].ravel(),
    )
    ours, noise = rows.filter(matrix="model"), rows.filter(matrix="random")
    close(ours["singular_value"], np.linalg.svd(table.numpy(), compute_uv=False))
    variances = np.linalg.eigvalsh(np.cov(table.numpy().T))[::-1][:count]
    close(ours["variance_share"], variances / variances.sum())
    assert (ours["frequency"][0], round(ours["fourier_concentration"][0], 3)) == (5, 1)
    assert noise["fourier_concentration"].max() < (0.4 if count == 64 else 0.9)


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("at", ["prompt", "generated", "all"])
def test_generation_under_edits(tiny, raw, at, replay):
    model, push = patchlens.load(tiny, replay=replay, device="cpu"), torch.linspace(-2, 2, 32)
    prompts = model.tokenize(["The capital of", "We know that the capital"])
    made = model.generate(prompts, 5, [Edit("resid_pre", 1, at=at, value=push, add=True)])
    for prompt, generation in zip(prompts, made, strict=True):
        tokens, length = list(prompt.tokens), len(prompt.tokens)
        for _ in generation.tokens:
            where = {"prompt": range(length), "generated": range(length, len(tokens)), "all": range(len(tokens))}[at]
            tokens.append(
                int(by_hand.run(raw, tokens, [("resid_pre", 1, where, None, lambda x: x + push)])[0][-1].argmax())
            )
        assert generation.tokens == tuple(tokens[length:])


def test_sampling_is_seeded_per_example_and_feeds_the_next_run(lab, model, prompts):
    together, other = (model.generate(prompts, 5, temperature=1, seed=seed) for seed in (3, 4))
    assert together[7].tokens == model.generate(prompts[7], 5, temperature=1, seed=3)[0].tokens != other[7].tokens
    written = lab.run("generate", task=ROWS[:2], params={"max_tokens": 4})
    again = lab.run("evaluate", task="generated", task_options={"run": written.run_id})
    assert again.frame()["correct"].to_list() == [True] * 8
    last = again.frame("examples").filter(example_id="1/3").row(0, named=True)
    assert last["token_ids"] + last["answer_ids"] == [*prompts[1].tokens, *written.frame()["token_ids"][1]]
