"""Standing edits hold in every pass of every method. The right values come from models whose weights were changed."""

import copy

import pytest
import torch
from polars.testing import assert_frame_equal

import by_hand
import patchlens
from patchlens import Edit, Example, Method, PatchlensError, Row, Saved, StandingEdit
from patchlens.testing import ROWS
from support import caught, close

TASK = [Example("a", [0, 5, 9, 33], 3, 4, [0, 6, 9, 33]), Example("b", [0, 8, 40, 41, 2], 5, 6, [0, 7, 40, 41, 2])]
VECTOR = torch.linspace(-1, 2, 32)
WHOLE_ANSWERS = [row | {"answer": row["answer"] + " is the"} for row in ROWS]


class Keep(Method):
    needs_model = needs_task = False

    def run(self, model, prompts):
        yield Saved("v", VECTOR)


@pytest.fixture(scope="module")
def altered(model):
    """A model without head 1.2, and with twice the output of its first MLP."""
    raw = copy.deepcopy(model.adapter.module)
    raw.model.layers[1].self_attn.o_proj.weight.data[:, 16:24] = 0
    raw.model.layers[0].mlp.down_proj.weight.data *= 2
    return patchlens.load(raw, tokenizer=model.adapter.tokenizer)


@pytest.mark.parametrize(
    "method, params, task",
    [
        ("evaluate", {}, WHOLE_ANSWERS),
        ("generate", {"max_tokens": 4}, ROWS),
        ("patching", {"site": "resid_pre", "positions": "subject,last,all"}, ROWS),
        ("patching", {"site": "mlp_out", "against": "knockout", "metric": "logprob_whole"}, WHOLE_ANSWERS),
        ("ablation", {"site": "resid_mid", "positions": "subject"}, ROWS),
        ("path-patching", {"receivers": "2.1", "inputs": "k,v"}, ROWS),
        ("attribution", {"site": "resid_pre,mlp_out", "steps": 2, "confirm": 2}, ROWS),
        ("attribution", {"level": "edges"}, ROWS[:3]),
        ("faithfulness", {"ranking": "mlp_out:2,mlp_out:0"}, ROWS),
        ("logit-lens", {"positions": "all"}, ROWS),
        ("logit-attribution", {}, ROWS),
        ("attention", {}, ROWS),
        ("flow", {}, ROWS),
        ("probing", {"label": "region", "held_out": "prompt", "epochs": 2}, ROWS),
    ],
)
def test_every_method_sees_the_edited_model(lab, altered, method, params, task):
    edits = "zero 1.2 at=all; scale mlp_out:0 by=2 at=all"
    ours, theirs = (
        run.frame().drop("run_id")
        for run in (
            lab.run(method, task=task, params=params | {"edits": edits}),
            lab.run(method, altered, task, params=params),
        )
    )
    assert_frame_equal(ours, theirs, rel_tol=1e-3, abs_tol=1e-4)


def off(x):
    unit = VECTOR / VECTOR.norm()
    return x - (x @ unit)[:, None] * unit


@pytest.mark.parametrize(
    "edit, site, unit, change",
    [
        ("zero mlp_post:1.7", "mlp_post", 7, lambda x: 0 * x),
        ("add resid_pre:1 vector=kept:v by=-2", "resid_pre", None, lambda x: x - 2 * VECTOR),
        ("project-out attn_out:1 vector=kept:v", "attn_out", None, off),
        ('scale "SELECT 1 AS layer, 3 AS head" by=3', "z", 3, lambda x: 3 * x),
        ("clamp mlp_post:1.7 low=5 high=5", "mlp_post", 7, lambda x: 0 * x + 5),
        ([{"kind": "clamp", "places": "resid_mid:1", "high": 0.5}], "resid_mid", None, lambda x: x.clamp(max=0.5)),
    ],
)
def test_each_kind_equals_a_pass_by_hand(lab, model, edit, site, unit, change):
    patchlens.label(lab.run(Keep).run_id, "kept")
    writes = [(site, 1, [-1], unit, change)]
    wanted = [by_hand.run(model.adapter.module, e.prompt, writes)[0][-1].log_softmax(-1)[e.answer] for e in TASK]
    close(lab.run("evaluate", task=TASK, params={"edits": edit}).frame()["value"], torch.stack(wanted))


@pytest.mark.parametrize("kind", ["mean", "resample"])
def test_a_mean_or_a_sample_equals_that_ablation(lab, kind):
    ablated = lab.run("ablation", task=ROWS, params={"heads": "1.2,mlp_out:0", "ablate": kind})
    close(
        lab.run("evaluate", task=ROWS, params={"edits": f"{kind} 1.2,mlp_out:0"}).frame()["value"],
        ablated.frame()["value"],
    )


def test_noise_is_seeded_and_as_large_as_asked(lab):
    class Seen(Row):
        x: list[float]

    class Look(Method):
        tables = (Seen,)

        def run(self, model, prompts):
            noise = model.read(prompts, "embed", "all").values - model.under(None).read(prompts, "embed", "all").values
            yield Seen(x=noise.flatten().tolist())

    task = [Example("a", list(range(200)))]
    first, again, other = (
        lab.run(Look, task=task, params={"edits": "noise embed:0 std=3 at=all", "seed": seed}).frame()["x"][0]
        for seed in (0, 0, 1)
    )
    assert first.equals(again) and not first.equals(other) and first.std() == pytest.approx(3, rel=0.05)


def test_the_pruned_models_own_words_count_as_right(lab):
    params = {"knockout": "0,1", "ablate": "zero", "knockout_at": "all"}
    written = lab.run("generate", task=ROWS, params=params | {"max_tokens": 4}).frame()["token_ids"]
    model = patchlens.load(lab.model).under(lambda prompts: [Edit("z", units=[(0, None), (1, None)], at="all")])
    prompts = model.tokenize([row["prompt"] for row in ROWS])
    answered = [
        patchlens.Prompt(p.example, p.tokens, right_answers=[tuple(ids)])
        for p, ids in zip(prompts, written, strict=True)
    ]
    assert model.score(answered, "accuracy").all() and not model.under(None).score(answered, "accuracy").all()


class Negate(StandingEdit):
    """Change the sign."""

    def edits(self, model, prompts):
        places = [place.address(model) for place in self.places]
        return [
            Edit(p.site, units=[(p.layer, p.unit)], at=self.at, value=patchlens.Pointwise(torch.neg)) for p in places
        ]


def test_a_plugin_adds_a_kind_and_edits_are_part_of_a_runs_identity(tiny):
    with patchlens.Lab(model=tiny, plugins=[Negate]) as lab:
        texts = ["negate 1.2", "scale 1.2 by=-1", "scale 1.2 by=-1", "scale 1.2 by=2"]
        runs = [lab.run("evaluate", task=TASK, params={"edits": text}) for text in texts]
        assert [run.reused for run in runs] == [False, False, True, False]
        close(runs[0].frame()["value"], runs[1].frame()["value"])
        assert lab.run("evaluate", task=TASK, params=runs[1].params).run_id == runs[1].run_id


@pytest.mark.parametrize(
    "method, edits, message",
    [
        ("evaluate", "zeroo 1.2", "Did you mean 'zero'"),
        ("evaluate", "zero", "its kind, its places"),
        ("evaluate", "zero 1.2 1.3", "its kind, its places"),
        ("evaluate", "scale 1.2 by=2 by=3", "each option once"),
        ("evaluate", "zero 1.2 by=2", "Unknown zero option 'by'"),
        ("evaluate", "clamp 1.2", "give low, high or both"),
        ("evaluate", "zero 1.9", "has no 1.9"),
        ("evaluate", "zero 1.2 at=generated", "Unknown position 'generated'"),
        ("evaluate", [{"kind": "add", "places": "1.2", "vector": VECTOR}], "does not fit"),
        ("logit-attribution", "scale resid_pre:1 by=2", "a standing edit"),
    ],
)
def test_mistakes_are_named(lab, method, edits, message):
    with pytest.raises(PatchlensError, match=message):
        lab.run(method, task=TASK, params={"edits": edits})


def test_generated_tokens_take_the_mean_of_whole_reference_prompts(lab, model):
    written = lab.run("generate", task=TASK, params={"edits": "mean mlp_out:1 at=generated", "max_tokens": 6}).frame()
    prompts = [example.prompt for example in TASK]
    mean = torch.cat([caught(model.adapter.module, tokens, "mlp", output=True)[1] for tokens in prompts]).mean(0)
    wanted = model.generate(prompts, 6, [Edit("mlp_out", 1, at="generated", value=mean)])
    assert written["token_ids"].to_list() == [list(generation.tokens) for generation in wanted]
    assert [generation.tokens for generation in wanted] != [plain.tokens for plain in model.generate(prompts, 6)]
