"""One item in other wrapping stays on one side of a probe's split, and ordinary data is split as ever."""

import random
from collections import Counter

import pytest
import torch

import patchlens
from patchlens import Example, PatchlensError
from patchlens_plugins.learned.probe_items import NO_KEY, item_keys
from patchlens_plugins.learned.probe_labels import Labels
from support import family_model

RNG = random.Random(0)
NOUNS = [[noun] for noun in range(100, 140)]
SENTENCES = [RNG.choices(range(100, 140), k=6) for _ in range(60)]
TEMPLATES = [([10 + t, 9], [8]) for t in range(6)]
PREFIXES = [([10 + t, 9], [8]) for t in range(4)]
SUFFIXES = [([], [8, 10 + t, 9]) for t in range(4)]
ENDINGS = [([], [10 + t]) for t in range(4)]


def wrapped(items, wrappings, label=lambda rng: rng.choice("ab"), is_marked=False):
    return [
        Example(
            f"{i}/{w}",
            [*before, *item, *after],
            spans={"item": (len(before), len(before) + len(item))} if is_marked else {},
            tags={"y": label(random.Random(i))},
        )
        for i, item in enumerate(items)
        for w, (before, after) in enumerate(wrappings)
    ]


def probed(task, **params):
    return patchlens.run("probing", family_model("llama2"), task, params={"label": "y", "layers": 0} | params)


def parted(run):
    """How many items are on both sides."""
    sides = {(name.partition("/")[0], side) for name, side in run.frame("probe_samples")["example_id", "split"].rows()}
    return len(sides) - len({item for item, _ in sides})


@pytest.mark.parametrize("label", [lambda rng: rng.choice("ab"), lambda rng: rng.random()])
@pytest.mark.parametrize(
    ("items", "wrappings"),
    [
        (NOUNS, TEMPLATES),
        (NOUNS[:10], [([10 + t, 9], [8]) for t in range(30)]),
        (SENTENCES, PREFIXES),
        (SENTENCES, SUFFIXES),
        (SENTENCES, ENDINGS),
    ],
)
def test_an_unmarked_item_stays_on_one_side(items, wrappings, label):
    task = wrapped(items, wrappings, label)
    assert parted(probed(task)) == 0
    assert parted(probed(task, held_out="prefix")) > 0


def test_a_marked_span_ties_wherever_the_probe_reads_even_if_its_labels_differ():
    task = wrapped(NOUNS, TEMPLATES, is_marked=True)
    noisy = [Example(**vars(e) | {"tags": {"y": "c"}}) if e.id.endswith("/0") else e for e in task]
    assert parted(probed(noisy)) == 0


def test_a_tasks_own_split_may_not_part_a_span_that_decides_the_label(lab):
    rows = [
        {"prompt": f"{start} {n} and", "span_n": str(n), "y": "ab"[n % 2], "split": split}
        for n in range(20, 40)
        for start, split in (("We know", "train"), ("Then", "test"))
    ]
    with pytest.raises(PatchlensError, match="have the same text in the span n"):
        lab.run("probing", task=rows, params={"label": "y"})


def test_spans_that_cross_and_do_not_decide_the_label_leave_the_task_splittable():
    rng = random.Random(1)
    prompts = [[*rng.sample(range(100, 130), 2), 8] for _ in range(300)]
    spans = {"a": (0, 1), "b": (1, 2)}
    task = [Example(str(i), prompt, spans=spans, tags={"y": rng.choice("ab")}) for i, prompt in enumerate(prompts)]
    assert 75 <= probed(task).frame()["n_test"].item() < 110


def test_two_labels_whose_items_cross_stop_the_run():
    task = [Example(f"{a}/{b}", [a, b, 8], tags={"y": a % 2, "z": b % 2}) for a in range(10, 22) for b in range(30, 42)]
    assert parted(probed(task)) == 0
    with pytest.raises(PatchlensError, match="Probe one label per run"):
        probed(task, label="y,z")


def test_a_word_that_makes_a_class_is_not_held_out():
    rng = random.Random(2)
    task = [Example(str(i), [*rng.sample(range(100, 300), 2), 10 + i % 12], tags={"y": i % 12}) for i in range(240)]
    samples = probed(task, target="classification").frame("probe_samples")
    assert len({int(name) % 12 for name in samples.filter(split="train")["example_id"]}) == 12
    assert len({int(name) % 12 for name in samples.filter(split="test")["example_id"]}) == 12


def test_text_with_natural_word_counts_falls_into_small_groups():
    rng, words = random.Random(3), range(5000)
    weights = torch.arange(1, 5001).reciprocal().cumsum(0).tolist()  # Zipf's law.
    texts = [rng.choices(words, cum_weights=weights, k=15) for _ in range(3000)]
    moods = [sum(word % 10 == 0 for word in text) > sum(word % 10 == 1 for word in text) for text in texts]
    sizes = Counter(item_keys(texts, Labels(torch.tensor(moods).long(), 2)).tolist())
    assert max(size for key, size in sizes.items() if key != NO_KEY) < 30


@pytest.mark.parametrize(("offset", "unit"), [(1e6, 10), (1.7e9, 1), (0, 1e-14), (0, 1e25)])
def test_regression_does_not_depend_on_the_labels_offset_or_unit(offset, unit):
    def score(offset, unit):
        task = [Example(str(i), [100 + i, 10 + i % 3], tags={"y": offset + unit * (i % 3)}) for i in range(120)]
        return probed(task).frame()["score"].item()

    assert score(offset, unit) == pytest.approx(score(0, 1), abs=1e-5)


def test_constant_labels_get_a_message(capsys):
    with pytest.raises(PatchlensError, match="is '7' in every example"):
        probed(wrapped(NOUNS, TEMPLATES, lambda rng: 7))
    task = [Example(str(i), [i], split="test" if i < 4 else "train", tags={"y": max(i, 3)}) for i in range(12)]
    assert probed(task).frame()["score"].item() is None
    assert "one value in testing" in capsys.readouterr().err


def test_endless_training_is_refused():
    with pytest.raises(PatchlensError, match="epochs"):
        probed(wrapped(NOUNS, TEMPLATES), epochs=10**10)
