"""The model is scored on the user's answer. Right values come from Hugging Face's own forward pass."""

import pytest
import torch

import patchlens
from patchlens import Edit, Example, Metric, PatchlensError
from patchlens.testing import ROWS
from support import close


def ids(model, text):
    return model.adapter.tokenizer(text)["input_ids"]


def logprobs(model, text):
    with torch.no_grad():
        return model.adapter.module(torch.tensor([ids(model, text)])).logits[0].log_softmax(-1)


def whole(model, text, answer):
    start, tokens, found = len(ids(model, text)), ids(model, text + answer), logprobs(model, text + answer)
    return sum(found[i - 1, tokens[i]] for i in range(start, len(tokens)))


def first(model, text, answer):
    return logprobs(model, text)[-1, ids(model, text + answer)[len(ids(model, text))]]


def greedy(model, tokens, count):
    made = model.adapter.module.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)
    return made[0, len(tokens) :].tolist()


SHARED = [
    {"prompt": row["prompt"], "corrupt_prompt": row["corrupt_prompt"], "answer": "the capital of Paris"} for row in ROWS
]
CONTRASTED = [row | {"wrong_answer": "the capital of Rome"} for row in SHARED]


@pytest.mark.parametrize(
    "method, params",
    [
        ("evaluate", {}),
        ("generate", {"max_tokens": 3}),
        ("logit-lens", {}),
        ("logit-attribution", {}),
        ("attention", {}),
        ("ablation", {}),
        ("patching", {"metric": "logprob"}),
    ],
)
def test_a_wrong_answer_changes_nothing_that_does_not_contrast_it(lab, method, params):
    without, given = (lab.run(method, task=rows, params=params) for rows in (SHARED, CONTRASTED))
    assert given.frame().drop("run_id").equals(without.frame().drop("run_id"))
    assert given.frame("examples")["token_ids"].equals(without.frame("examples")["token_ids"])


def test_a_contrast_is_read_where_the_answers_part(lab, model):
    lead = " the capital of"
    wanted = [
        first(model, row["prompt"] + lead, " Paris") - first(model, row["prompt"] + lead, " Rome") for row in SHARED
    ]
    close(lab.run("evaluate", task=CONTRASTED, params={"metric": "logit_diff"}).frame()["value"], torch.stack(wanted))
    patched = lab.run("patching", task=CONTRASTED, params={"site": "resid_post", "positions": "last", "layers": 2})
    close(patched.frame("patching_baselines")["clean"], torch.stack(wanted))
    close(patched.frame()["value"], torch.stack(wanted))  # There, `last` is the token that predicts the difference.

    own = Metric("own", lambda output: output.logprob(output.answer) - output.logprob(output.wrong_answer))
    examples = list(lab.task(CONTRASTED).examples())
    close(model.score(examples, own, [Edit("z", add=True)]), torch.stack(wanted))
    with pytest.raises(PatchlensError, match="prompt.contrasted"):
        assert model.tokenize(examples)[0].wrong_answer


@pytest.mark.hub
def test_new_york_against_new_delhi():
    model = patchlens.load("EleutherAI/pythia-70m")
    rows = [{"prompt": "My favourite vegetable is", "answer": "New York", "wrong_answer": "New Delhi"}]
    assert patchlens.run("evaluate", model, rows).headline()["accuracy"].item() == 0
    written = patchlens.run("generate", model, rows, params={"max_tokens": 3}).frame()["token_ids"][0]
    assert list(written) == greedy(model, ids(model, rows[0]["prompt"]), 3)


def test_accuracy_counts_the_whole_answer(lab, model):
    prompt = [0, 5, 9]
    a, b = greedy(model, prompt, 2)
    (begun,) = model.tokenize([prompt])
    right, wrong = (patchlens.Prompt(begun.example, begun.tokens, right_answers=[(a, last)]) for last in (b, b + 1))
    assert model.score([right, wrong], "accuracy").tolist() == [1, 0]

    words = [
        text for text in model.token_texts(range(len(model.adapter.tokenizer))) if text[0] == " " and text[1:].isalpha()
    ]
    for text in words:  # A prompt after which the model writes two whole words.
        top, second = model.token_texts(greedy(model, ids(model, text), 2))
        if {top, second} <= set(words) and second != " Rome":
            break
    task = [
        Example("whole", text, top + second),
        Example("begun", text, top + " Rome"),
        Example("first", text, top + " Rome", first_token_only=True),
    ]
    run = lab.run("evaluate", task=task)
    assert run.frame().select("correct", "first_token_correct").rows() == [(True, True), (False, True), (True, True)]
    assert run.headline()["accuracy"].item() == pytest.approx(2 / 3)
    wanted = [whole(model, text, top + second), whole(model, text, top + " Rome"), first(model, text, top)]
    close(run.frame()["whole_answer_prob"].log(), torch.stack(wanted))
    kept = lab.run("logit-lens", task=task, params={"correct_only": True}).frame("examples")["example_id"]
    assert kept.to_list() == ["whole", "first"]


def test_whole_answers_of_which_one_starts_the_other(model):
    examples = [Example("a", "France is", "the capital", "the capital of"), Example("b", "We know", "Rome", "Paris is")]
    right, wrong = (
        torch.stack([whole(model, e.prompt, " " + getattr(e, side)) for e in examples])
        for side in ("answer", "wrong_answer")
    )
    close(model.score(examples, "logprob_whole"), right)
    close(model.score(examples, "logprob_diff_whole"), right - wrong)
    close(model.sweep(examples, [Edit("z", add=True)], "logprob_diff_whole").values[:, 0], right - wrong)
    with pytest.raises(PatchlensError, match="Example 'a'.*logprob_diff_whole"):
        model.score(examples, "logit_diff")


def test_any_of_several_answers_is_right(lab, model):
    text, answers, wrongs = (
        "France is",
        [" Paris", " the capital", " the capital of", " the Rome"],
        [" Tokyo", " Madrid"],
    )
    examples = [Example("list", text, answers, wrongs), Example("one", "We know", " Rome", " Paris")]

    def either(measure, choices):
        return torch.stack([measure(model, text, choice) for choice in choices]).logsumexp(0)

    rome, paris = first(model, "We know", " Rome"), first(model, "We know", " Paris")
    begins, wholly = either(first, [" Paris", " the"]), either(whole, [" Paris", " the capital", " the Rome"])
    close(model.score(examples, "logprob"), torch.stack([begins, rome]))
    close(model.score(examples, "logprob_whole"), torch.stack([wholly, rome]))
    close(model.score(examples, "logit_diff"), torch.stack([begins - either(first, wrongs), rome - paris]))
    close(model.score(examples, "logprob_diff_whole"), torch.stack([wholly - either(whole, wrongs), rome - paris]))
    close(lab.run("evaluate", task=examples).frame()["answer_prob"].log(), torch.stack([begins, rome]))
    close(
        lab.run("logit-lens", task=examples).frame().filter(layer=2)["answer_prob"].log(), torch.stack([begins, rome])
    )

    (top,) = greedy(model, [0, 5], 1)
    listed = [Example("in", [0, 5], [top + 1, top]), Example("out", [0, 5], [top + 1, top + 2])]
    assert lab.run("evaluate", task=listed).frame().select("correct", "answer_rank").row(0) == (True, 0)
    assert model.score(listed, "accuracy").tolist() == [1, 0]
    with pytest.raises(PatchlensError, match="'list' has a list as its answer"):
        lab.run("logit-attribution", task=examples)


def test_pairs_of_unequal_length_are_counted_and_can_be_left_out(lab, capsys):
    rows = [{**row, "span_subject": None} for row in ROWS]
    mixed = [row | {"corrupt_prompt": "We know"} if i % 6 == 1 else row for i, row in enumerate(rows)]
    with pytest.raises(PatchlensError, match="Example '1'.* 2 of 12 pairs differ in length: -P skip_unequal=true"):
        lab.run("patching", task=mixed)
    kept = lab.run("patching", task=mixed, params={"skip_unequal": True})
    assert "left out 2 of 12 examples" in capsys.readouterr().err
    close(kept.frame()["value"], lab.run("patching", task=[row for row in mixed if row in rows]).frame()["value"])


def test_a_run_with_no_example_left_is_refused(lab):
    with pytest.raises(PatchlensError, match="With correct_only, none of the 12 examples is left"):
        lab.run("patching", task=CONTRASTED, params={"correct_only": True})
    assert patchlens.runs()["status"].to_list() == ["failed"]


def test_a_bare_space_never_stands_for_an_answer(lab, model):
    """The tokenizer has ` Rome`, but spells ` 7` as a space and a digit."""
    text, both = "France is", [Example("a", "France is", [" 7", " Rome"])]
    wanted = torch.stack([whole(model, text, " 7"), whole(model, text, " Rome")]).logsumexp(0)
    row = lab.run("evaluate", task=both).frame()
    close(row["value"], wanted[None])
    close(row["answer_prob"].log(), wanted[None])
    pairs = [Example("a", text, " Rome", " 7"), Example("b", text, " 7", " Rome")]
    gap = whole(model, text, " Rome") - whole(model, text, " 7")
    close(model.score(pairs, "logprob_diff_whole"), torch.stack([gap, -gap]))
    for examples, metric in ((both, "prob"), (pairs[:1], "logit_diff"), (pairs[1:], "logit_diff")):
        with pytest.raises(PatchlensError, match="bare space"):
            model.score(examples, metric)


@pytest.mark.parametrize("metric", ["logprob", "logit_diff", "logprob_whole", "logprob_diff_whole"])
@pytest.mark.parametrize("layer", [0, 2])
def test_patching_the_whole_residual_restores_the_whole_gap(lab, metric, layer):
    """Though one prompt ends in a line break, after which no space is put, and the answers have several tokens."""
    task = [Example("a", "We know\n", "Paris is", "Rome is", "We know of")]
    run = lab.run("patching", task=task, params={"site": "resid_post", "layers": layer, "metric": metric})
    assert run.frame("patching_summary")["effect"].item() == pytest.approx(1, abs=1e-3)


def test_a_contrast_of_whole_answers_is_edited_at_the_prompts_end(lab):
    def ablated(metric, rows):
        return lab.run("ablation", task=rows, params={"heads": "1", "ablate": "zero", "metric": metric}).frame()[
            "value"
        ]

    wrong = [row | {"answer": row["wrong_answer"], "wrong_answer": None} for row in CONTRASTED]
    close(ablated("logprob_diff_whole", CONTRASTED), ablated("logprob_whole", SHARED) - ablated("logprob_whole", wrong))
