"""Files with other people's column names, and the white space in their cells."""

import csv
import io
import json
import re
import shlex

import pytest

from patchlens import Example, Lab, PatchlensError
from user_files import read, write_workbook


def as_advised(text, name="data.csv", **options):
    """The examples, once the first option that the refusal names is typed."""
    with pytest.raises(PatchlensError) as refusal:
        read(text, name, **options)
    key, value = re.search(r"-T (\w+)=(\S+)", str(refusal.value)).groups()
    return read(text, name, **options | {key: shlex.split(value)[0]})


def as_csv(rows, **settings):
    writer = csv.DictWriter(out := io.StringIO(), list(rows[0]), **settings)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def test_rows_under_a_key_with_lists_of_answers():
    row = {"clean": "Ada lives in", "corrupt": "Bo lives in", "answers": [" Oslo"], "wrong_answers": [" Bern", " Lima"]}
    text = json.dumps({"seq_labels": ["who", "lives", "in"], "prompts": [row]})
    assert as_advised(text, "data.json") == [Example("0", "Ada lives in", " Oslo", [" Bern", " Lima"], "Bo lives in")]
    with pytest.raises(PatchlensError, match="The columns are: clean, corrupt, answers, wrong_answers"):
        read(text, "data.json")


@pytest.mark.parametrize("ids", ["correct_idx,incorrect_idx", "clean_answer_idx,corrupted_answer_idx"])
def test_a_saved_frame_with_token_ids(ids):
    text = f",clean,corrupted,corrupted_hard,{ids}\n7,Ada met,Bo met,Cy met,11,12.0\n"
    wanted = [Example("0", "Ada met", 11, 12, "Bo met", tags={"row_index": 7, "corrupted_hard": "Cy met"})]
    assert as_advised(text) == as_advised(text, columns="prompt:clean") == wanted


def test_json_lines_with_prefixes():
    row = {"clean_prefix": "The owl", "patch_prefix": "The owls", "clean_answer": " flies", "patch_answer": " fly"}
    assert as_advised(json.dumps(row), "data.json") == [Example("0", "The owl", " flies", " fly", "The owls")]


def test_nested_facts_with_a_template():
    fact = {"prompt": "{} works in", "subject": "Ada", "target_new": {"str": "Lima", "id": "Q1"}}
    text = json.dumps([{"case_id": 0, "rewrite": fact | {"target_true": {"str": "Oslo", "id": "Q2"}}}])
    columns = "prompt:rewrite.prompt,answer:rewrite.target_true.str,wrong_answer:rewrite.target_new.str"
    with pytest.raises(PatchlensError, match=f"-T columns={columns}$"):
        read(text, "data.json")
    (example,) = as_advised(text, "data.json", columns=columns + ",span_who:rewrite.subject")
    assert (example.prompt, example.answer, example.wrong_answer) == ("Ada works in", "Oslo", "Lima")
    assert example.spans == {"who": (0, 3)} and example.tags["rewrite"]["subject"] == "Ada"


def test_a_mapping_goes_before_the_files_own_names():
    text = "prompt,Long Text,answer,gold,case\na,b,c,5,d\n"
    tags = {"prompt": "a", "answer": "c", "case": "d", "subset": "d"}
    wanted = [Example("0", "b", 5, subset="d", tags=tags)]
    assert read(text, columns="prompt: Long Text, answer_id:gold,subset:case") == wanted
    assert read(text, columns={"prompt": "long_text", "answer_id": "gold", "subset": "case"}) == wanted


@pytest.mark.parametrize(
    "header, field",
    [
        ("corrupted", "corrupt_prompt"),
        ("CorruptPrompt", "corrupt_prompt"),
        ("wrong_anwser", "wrong_answer"),
        ("anser", "answer"),
        ("seperator", "separator"),
        ("spilt", "split"),
    ],
)
def test_a_column_that_looks_like_ours_is_asked_about(header, field):
    text = f"prompt,{header}\na,test\n"
    assert getattr(as_advised(text)[0], field) == "test"
    assert read(text, tags=header) == [Example("0", "a", tags={header.lower(): "test"})]


def test_a_slip_in_one_row_is_named():
    with pytest.raises(PatchlensError, match="line 2: the column 'anwser' looks like `answer`"):
        read('{"prompt": "a", "answer": "b"}\n{"prompt": "c", "anwser": "d"}', "data.jsonl")


def test_ordinary_tags_are_left_alone():
    names = ["label", "subject", "target", "correct", "answer_type", "prompt_id", "answers", "template", "idx"]
    (example,) = read(f"prompt,answer,system,{','.join(names)}\na,b,1 {',x' * len(names)}\n")
    assert example.tags == {"system": "1 "} | dict.fromkeys(names, "x")


def test_lists_in_cells():
    rows = [{"prompt": "a", "answers": ["x", " y"], "wrong answers": '["z"]'}]
    assert read(as_csv(rows)) == [Example("0", "a", ["x", " y"], "z")]
    assert read(as_csv([{"prompt": "a b", "answer_id": [3, 4], "span_x": [2, 3]}])) == [
        Example("0", "a b", [3, 4], spans={"x": (2, 3)})
    ]
    assert read(as_csv([{"prompt": "Sorted:", "answer": [1, 2]}]))[0].answer == "[1, 2]"
    text = as_csv([{"prompt": "a", "answer": ["x", "y"]}])
    assert read(text, lists=True)[0].answer == ["x", "y"] and read(text, lists=False)[0].answer == "['x', 'y']"
    with pytest.raises(PatchlensError, match="line 2: .*-T lists=true.*-T lists=false"):
        read(text)


TYPED = [
    ("def f():", "\n    return", "def g():"),
    ("def f():\n    ", "return", "def g():\n    "),
    ("def f():\n", "    return", "def g():\n"),
    ("def f():\n", "    ", "def g():\n"),
    ("Capital:", " Paris", "City:"),
    ("1 + 1 = ", "2", "1 + 2 = "),
    (" The end.", "\n", " The start."),
    ("    x =", "1", "    y ="),
]


def test_white_space_arrives_as_typed():
    rows = [dict(zip(("prompt", "answer", "corrupt_prompt"), texts, strict=True)) for texts in TYPED]
    write_workbook("data.xlsx", Data=[list(rows[0]), *TYPED])
    for examples in (
        read(as_csv(rows)),
        read(as_csv(rows, quoting=csv.QUOTE_ALL)),
        read(as_csv(rows, lineterminator="\n").replace("\n", "\r\n")),
        read(as_csv(rows, delimiter="\t"), "data.tsv"),
        read(json.dumps(rows), "data.json"),
        read(None, "data.xlsx"),
        Lab().task(rows).examples(),
    ):
        assert [(e.prompt, e.answer, e.corrupt_prompt) for e in examples] == TYPED
    assert read('{"prompt": "a  ", "answer": "  b "}', "data.json") == [Example("0", "a  ", "  b ")]
    assert read('prompt,answer\n"a  ","  b"\nc," "\n') == [Example("0", "a  ", "  b"), Example("1", "c", " ")]


@pytest.mark.parametrize(
    "row", ["It is   ,so,", "It is,   so,", "It is , so,", "It is, ,", 'It is, "so",', "It is, so, It was"]
)
def test_spaces_that_may_be_padding_are_refused(row):
    with pytest.raises(PatchlensError, match="line 2: .* may be padding or text"):
        read(f"prompt,answer,corrupt_prompt\n{row}\n")


def test_separators():
    def separators(*file, **options):
        return [example.separator for example in read(*file, **options)]

    assert separators('prompt,answer,separator\na,b,\nc,d, \ne,f,\\n\ng,h,"\n"\n') == ["", " ", "\n", "\n"]
    lines = '{"prompt": "a", "answer": "b", "separator": ""}\n{"prompt": "c", "answer": "d"}'
    assert separators(lines, "data.jsonl") == ["", None]
    assert separators(lines, "data.jsonl", separator="\\n") == ["", "\n"]
    assert separators("prompt,answer\na,b\n", separator="") == [""]
    assert separators("prompt,answer,separator\na,b,\n", separator="") == [""]
    with pytest.raises(PatchlensError, match="separator would have no effect"):
        read("prompt,answer,separator\na,b,\n", separator=" ")
