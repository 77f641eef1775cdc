"""Lists, entities and numbers, in files and in the frames and dicts of a program."""

import csv
import json
import random

import numpy as np
import polars as pl
import pytest
import torch

from patchlens import Example, Lab, PatchlensError
from user_files import read


def given(rows, **options):
    return list(Lab().task(rows, options).examples())


def one_cell(header, cell, **options):
    with open("data.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["prompt", header], ["a", cell]])
    return read(None, **options)[0]


@pytest.mark.parametrize(
    "cell, wanted",
    [
        ("['four' '4']", ["four", "4"]),
        ("('black', 'white')", ["black", "white"]),
        ("{'black', 'white'}", ["black", "white"]),
        ("('black',)", "black"),
        ("[4 5]", ["4", "5"]),
        ("[ 4 15]", ["4", "15"]),
        ("['four', 4]", ["four", "4"]),
        ("[1.50, 2]", ["1.50", "2"]),
        ("(a)", "(a)"),
        ("(4)", "(4)"),
        ("black, white", "black, white"),
    ],
)
def test_printed_lists(cell, wanted):
    assert one_cell("answers", cell).answer == one_cell("answer", cell, lists=True).answer == wanted
    assert given([{"prompt": "a", "answers": cell}])[0].answer == wanted
    assert one_cell("answers", cell, lists=False).answer == given([{"prompt": "a", "answer": cell}])[0].answer == cell


def test_any_words_come_back_from_their_printed_list():
    rng = random.Random(0)
    for _ in range(30):
        words = [f"{i}" + "".join(rng.choices("ab '\",\\\n[]é", k=rng.randrange(20))) for i in range(8)]
        for printed in (words, tuple(words), np.array(words), np.array(words, dtype=object), json.dumps(words)):
            assert given([{"prompt": "a", "answers": str(printed)}])[0].answer == words


@pytest.mark.parametrize(
    "cell", ["[black, white]", "[black white]", "(black, white)", "['a' ... 'z']", "['a' 'b', 'c']", "array(['a'])"]
)
def test_a_list_that_cannot_be_read_is_refused(cell):
    with pytest.raises(PatchlensError, match="line 2: answers is .* cannot be read as a list.*-T lists=false"):
        one_cell("answers", cell)


@pytest.mark.parametrize("cell", ["['four' '4']", "('a', 'b')", "{'a', 'b'}", "['four', 4]"])
def test_a_list_under_a_singular_header_is_asked_about(cell):
    with pytest.raises(PatchlensError, match="-T lists=true.*-T lists=false"):
        one_cell("answer", cell)


def test_a_programs_collections():
    for answers in ({"b", "a"}, frozenset("ab"), ("a", "b"), np.array(["a", "b"]), list(np.array(["a", "b"]))):
        (example,) = given([{"prompt": "x", "answer": answers, "kinds": answers}])
        assert example.answer == example.tags["kinds"] == ["a", "b"]
    assert one_cell("answer_id", "[3 4]").answer == [3, 4]
    for row in ({"prompt": {"a", "b"}}, {"prompt": "a", "answer": {"b": 1}.keys()}):
        with pytest.raises(PatchlensError, match="Row 0: .* should be text"):
            given([row])


def test_narrow_floats_keep_their_spelling():
    schema = {"prompt": pl.String, "answer": pl.Float16, "wrong_answer": pl.List(pl.Float32)}
    frame = pl.DataFrame({"prompt": ["a"], "answer": [0.1], "wrong_answer": [[0.2, 0.3]]}, schema)
    frame.write_parquet("data.parquet")
    rows = [{"prompt": "a", "answer": np.float32(0.1), "wrong_answer": torch.tensor([0.2, 0.3])}]
    assert given(frame) == read(None, "data.parquet") == given(rows) == [Example("0", "a", "0.1", ["0.2", "0.3"])]


def test_a_pandas_frame():
    pd = pytest.importorskip("pandas")
    columns = {"prompt": ["a", "b"], "answer": pd.array([4, None], "Int64"), "share": np.float32([0.1, np.nan])}
    frame = pd.DataFrame(columns)
    wanted = [Example("0", "a", "4", tags={"share": 0.1}), Example("1", "b")]
    assert given(frame) == given(frame.set_index("prompt")) == given(frame.set_index("prompt", drop=False)) == wanted
    assert given(frame[1:]) == [Example("0", "b", tags={"row_index": 1})]
    with pytest.raises(PatchlensError, match="'prompt' appears twice"):
        given(frame[["prompt", "prompt"]])


def test_entities():
    one, none = read("prompt,entity\na, Ada \nb,\n")
    assert (one.entities, one.tags, none.entities, none.tags) == (("Ada",), {"entity": "Ada"}, (), {})
    wanted = Example("0", "a", entities=("Ada", "Bo"), tags={"entities": ["Ada", "Bo"]})
    assert one_cell("entities", ["Ada", "Bo"]) == given([{"prompt": "a", "entities": ["Ada", "Bo"]}])[0] == wanted
    assert given([{"prompt": "a", "entity": 7, "entities": ["Bo", "7"]}])[0].entities == ("7", "Bo")
    assert one_cell("subject", "Ada", columns="entity:subject").entities == ("Ada",)
    assert one_cell("entity", "Ada", tags="entity").entities == one_cell("entity_1", "Ada").entities == ()
    assert one_cell("entity", "Paris, Texas").entities == ("Paris, Texas",)
    with pytest.raises(PatchlensError, match="Write several names as"):
        one_cell("entities", "Ada, Bo")
    with pytest.raises(PatchlensError, match="-T tags=entities"):
        given([{"prompt": "a", "entities": [{"start": 0}]}])


@pytest.mark.parametrize("error", ["#NAME?", "#N/A", "#DIV/0!", "Err:509"])
def test_a_spreadsheets_error_is_no_text(error):
    for header in ("answer", "corrupt_prompt", "subset"):
        with pytest.raises(PatchlensError, match=f"line 2: the {header} is .* a spreadsheet's error"):
            one_cell(header, error)
    assert read(f'prompt,answer\na,"{error}"\n')[0].answer == error


def test_a_frame_runs_as_its_file_does(lab):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"prompt": ["Rex is", "Max is"], "answer": ["big", "small"]})
    frame.to_csv("data.csv")
    frame["day"] = pd.to_datetime(["2024-03-04", None])
    runs = [lab.run("evaluate", task=task).run_id for task in (frame, "data.csv")]
    query = "select example_id, prompt from examples where run_id = ? order by 1"
    assert lab.sql(query, runs[:1]).rows() == lab.sql(query, runs[1:]).rows() == [("0", "Rex is"), ("1", "Max is")]
