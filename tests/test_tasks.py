import itertools
import json
import re
from collections import Counter
from pathlib import Path

import pytest

from patchlens import PatchlensError, Registry

REGISTRY = Registry()
FACTS = "Each painted lady is a butterfly. Butterflies are not bony. 3 is a painted lady. Sheep are bony."
CHAIN = [
    "3 is a painted lady.",
    "Each painted lady is a butterfly.",
    "3 is a butterfly.",
    "Butterflies are not bony.",
    "3 is not bony.",
]
NATIVE = {"question": FACTS, "query": "True or false: 3 is bony.", "chain_of_thought": CHAIN, "answer": "False"}
FILES = {
    "native": {"example1": {"in_context_example0": NATIVE, "test_example": NATIVE}},
    "logic-lm": [
        {
            "id": "x",
            "context": FACTS,
            "question": "Is the following statement true or false? 3 is bony.",
            "options": ["A) True", "B) False"],
            "answer": "B",
            "explanation": CHAIN,
        }
    ],
    "plain": [
        {"question": FACTS, "query": "True or false: 3 is bony.", "answer": " ".join(CHAIN) + " False", "label": False}
    ],
}


def made(name, **options):
    return list(REGISTRY.task(name, options).examples())


def marked(example, span):
    ranges = example.spans[span]
    return [example.prompt[a:b] for a, b in ([ranges] if isinstance(ranges, tuple) else ranges)]


def test_the_papers_ten_subtasks():
    chain = [
        "Rex is vertebrate.",
        "Vertebrates are carnivores.",
        "Rex is carnivore.",
        "Carnivore is spicy.",
        "Rex is spicy.",
    ]
    entry = {
        "question": "Carnivore is spicy. Vertebrates are carnivores. Rex is vertebrate.",
        "query": "True or false: Rex is spicy.",
    }
    Path("one.json").write_text(json.dumps([entry | {"answer": " ".join(chain) + " True", "label": "True"}]))
    examples = made("prontoqa", path="one.json")
    assert [e.answer for e in examples] == [
        "Rex",
        "vertebrate",
        "Vertebrates",
        "carnivores",
        "Rex",
        "carnivore",
        "Carnivore",
        "spicy",
        "Rex",
        "spicy",
    ]
    assert "".join(e.tags["kind"][0] for e in examples) == "dcdcdidcdi"
    assert examples[9].prompt.endswith("Carnivore is spicy. Rex is")
    assert [marked(examples[5], span) for span in ("B1", "B2", "C")] == [
        ["vertebrate"],
        ["Vertebrates"],
        ["carnivores"],
    ]
    assert marked(examples[6], "answer") == ["Carnivore", "carnivores", "carnivores", "carnivore"]
    start, end = examples[7].spans["source"]
    assert examples[7].prompt[start - 13 : end] == "Carnivore is spicy" and end < examples[7].spans["generated"][0]
    assert examples[0].completion == " ".join(chain) + " True"


@pytest.mark.parametrize("form", FILES)
def test_other_peoples_files(form):
    Path("file.json").write_text("\ufeff" + json.dumps(FILES[form]))
    examples = made("prontoqa", path="file.json")
    assert [e.answer for e in examples] == [
        "3",
        "painted lady",
        "painted lady",
        "butterfly",
        "3",
        "butterfly",
        "Butterflies",
        "bony",
        "3",
        "bony",
    ]
    assert examples[9].prompt.endswith("3 is not") and examples[0].completion.endswith("False")
    assert examples[0].prompt.count("### Input") == (2 if form == "native" else 7)
    assert marked(examples[6], "answer") == ["butterfly", "Butterflies", "butterfly", "butterfly"]


@pytest.mark.parametrize(
    "text, message",
    [
        ("[{", "not valid JSON"),
        ('[{"question": "x"}]', "entry 0: the field 'answer' is missing"),
        (json.dumps([FILES["plain"][0] | {"label": True}]), "its label is True"),
    ],
)
def test_a_bad_file_is_named(text, message):
    Path("file.json").write_text(text)
    with pytest.raises(PatchlensError, match=message):
        made("prontoqa", path="file.json")


@pytest.mark.parametrize(
    "ontology, hops, negation, articles",
    list(itertools.product(["fictional", "false", "true"], [1, 5], [False, True], [False, True])),
)
def test_generated_verdicts_follow_from_the_facts(ontology, hops, negation, articles):
    examples = made("prontoqa", n=8, ontology=ontology, hops=hops, negation=negation, articles=articles, distractors=3)
    assert len(examples) == 8 * (4 * hops + 2)

    def read(sentence):
        words = [w for w in sentence.lower().split() if w not in ("each", "every", "a", "an", "is", "are")]
        return words[0], " ".join(words[1:])

    for example in examples[:: 4 * hops + 2]:
        facts, query = re.search(r":\n(.*)\. True or false: (.*?)\.", marked(example, "question")[0]).groups()
        name, asked = read(query)
        known = {name}
        for _, (subject, predicate) in itertools.product(range(6), map(read, facts.split(". "))):
            if any(
                subject in (w, w + "s", w + "es", w[:-1] + "ies")
                or w in (subject + "s", subject + "es", subject[:-1] + "ies")
                for w in known
            ):
                known.add(predicate)
        assert (asked in known) == example.tags["verdict"]


def test_corrupt_prompts_replace_the_answer_outside_the_shots(model):
    for prompt in model.tokenize(made("prontoqa", n=3, shots=1)):
        corrupt, shots = prompt.corrupt, len(prompt.spans["few_shot"])
        changed = {i for i, (a, b) in enumerate(zip(prompt.tokens, corrupt.tokens, strict=True)) if a != b}
        assert changed and changed <= set(prompt.spans["answer"]) and min(changed) > shots
        assert prompt.answer != prompt.wrong_answer
        assert prompt.example.answer not in model.decode(corrupt.tokens[shots + 1 :]).replace(".", " ").split()


def test_pairs_are_balanced_and_marked_at_the_words_themselves(model):
    examples = made("prontoqa-pairs", n=90, shots="0,1")
    assert set(Counter((e.subset, e.split, e.tags["relation"]) for e in examples).values()) == {6, 24}
    train, test = ({name for e in examples if e.split == side for name in e.entities} for side in ("train", "test"))
    assert not train & test
    for prompt in model.tokenize(examples[:18]):
        (first,), (second,) = (marked(prompt.example, span) for span in ("first", "second"))
        assert model.decode(prompt.tokens[i] for i in prompt.spans["second"]) == f" {second}"
        link = re.search(rf"{first} (?:is|are) (not )?{second}\.", prompt.example.prompt)
        assert prompt.example.tags["relation"] == ("unrelated" if not link else "negated" if link[1] else "related")


def test_knapsack_labels_equal_brute_force():
    def best(row):
        picks = itertools.product((0, 1), repeat=4)
        return max(
            sum(itertools.compress(row[4:8], pick))
            for pick in picks
            if sum(itertools.compress(row[:4], pick)) <= row[8]
        )

    examples = made("knapsack", split="problem")
    assert len({e.prompt for e in examples}) == 6336
    assert len({e.problem for e in examples}) == len({(e.problem, e.split) for e in examples}) == 264
    assert all((e.answer, e.wrong_answer) == (best(e.prompt), best(e.corrupt_prompt)) for e in examples)
    for corrupt, places in (("capacity", {8}), ("weight", {0, 1, 2, 3}), ("price", {4, 5, 6, 7})):
        sample = made("knapsack", rows=200, corrupt=corrupt, generator="random")
        assert {i for e in sample for i in range(9) if e.prompt[i] != e.corrupt_prompt[i]} == places
        assert all(e.answer == best(e.prompt) for e in sample)
    with pytest.raises(PatchlensError, match="its limit is 5.*rows=64"):
        made("knapsack", n=64)


def test_modular_ioi_and_induction():
    assert all(e.answer == (e.prompt[0] - e.prompt[1]) % 7 != e.wrong_answer for e in made("modular", p=7))
    assert all(e.answer == (e.prompt[0] + e.prompt[1]) % 7 for e in made("modular", p=7, operation="addition"))
    for e, swapped in zip(made("ioi"), made("ioi", corrupt="swap"), strict=True):
        assert marked(e, "IO") + marked(e, "S1") + marked(e, "S2") == [e.answer, e.wrong_answer, e.wrong_answer]
        assert not {e.answer, e.wrong_answer} & set(e.corrupt_prompt.split())
        assert swapped.corrupt_prompt.split().count(e.answer) == 2
    for e in made("induction"):
        source = e.spans["source"][0]
        assert e.prompt[source - 1 : source + 1] == [e.prompt[-1], e.answer]


def test_text_tasks_state_their_join():
    assert {e.separator for e in made("ioi")} == {" "}
    assert {e.separator for e in made("greater-than")} == {""}
    first, *others = examples = made("prontoqa", n=1)
    assert all(e.first_token_only for e in examples)
    assert all((first.prompt + first.completion).startswith(e.prompt + e.separator + e.answer) for e in examples)
    assert first.separator == "" and {e.separator for e in others} == {" "}


def test_problems_as_json_lines_under_any_name():
    Path("array.json").write_text(json.dumps([NATIVE, FILES["plain"][0]]))
    Path("lines.json").write_text(json.dumps(NATIVE) + "\n" + json.dumps(FILES["plain"][0]))
    Path("one.jsonl").write_text(json.dumps(NATIVE))
    wanted = made("prontoqa", path="array.json")
    assert len(wanted) == 20 and made("prontoqa", path="lines.json") == wanted
    assert made("prontoqa", path="one.jsonl") == wanted[:10]


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("prontoqa-pairs", {"shots": "1000000000"}, "from 0 to 64"),
        ("prontoqa-pairs", {"shots": "-1"}, "from 0 to 64"),
        ("prontoqa-pairs", {"n": 1_000_000}, "5,000,000 pairs, and the limit is 1,000,000"),
        ("prontoqa-pairs", {"n": 1_000_000, "shots": "64"}, "the limit is 5,000,000"),
        ("prontoqa-pairs", {"distractors": 2}, "distractors would have no effect"),
        ("prontoqa-pairs", {"shots": "0", "hops": 3}, "hops would have no effect"),
        ("prontoqa", {"n": 10**9}, "the limit is 100,000"),
        ("prontoqa", {"n": 10_000, "shots": 64}, "the limit is 1,000,000"),
        ("prontoqa", {"ontology": "true", "hops": 1, "order": "forward", "start": 100_000}, "only about"),
        ("prontoqa", {"shots": 0, "shot_distractors": 5}, "shot_distractors would have no effect"),
        ("prontoqa", {"path": "plain.json", "distractors": 2}, "distractors would have no effect"),
        ("prontoqa", {"path": "plain.json", "shots": 0, "seed": 1}, "seed would have no effect"),
        ("prontoqa", {"path": "native.json", "hops": 3}, "hops would have no effect"),
        ("prontoqa", {"path": "native.json", "shots": 2}, "shots is 2, but it has 1"),
        ("prontoqa", {"path": "plain.json", "n": 20}, "has 1 problems, but start and n ask for 20"),
        ("prontoqa", {"path": "plain.json", "start": 1}, "has 1 problems"),
        ("induction", {"n": 1_000_000, "length": 10_000}, "the limit is 10,000,000"),
        ("induction", {"highest": 10**30}, "10000000"),
        ("induction", {"lowest": 0, "highest": 48}, "needs 50 token ids"),
        ("modular", {"p": 7, "rows": 50}, "rows is 50, but modular has 49"),
        ("modular", {"p": 7, "rows": 15, "only": "train"}, "has 14 with only=train"),
        ("modular", {"p": 3, "train_share": 0.1}, "leaves none of 9"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(name, options, message):
    for form, entries in FILES.items():
        Path(f"{form}.json").write_text(json.dumps(entries))
    with pytest.raises(PatchlensError, match=message):
        made(name, **options)
