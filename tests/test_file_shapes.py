"""Where a file's rows begin and end: quotes, pasted tables, JSON's shapes, merged cells and formulas."""

import json

import pytest

from patchlens import Example, PatchlensError
from user_files import Formula, read, write_workbook

PAIRS = [("The cat is", "black"), ("The dog is", "big")]
SPEECH = 'prompt\tanswer\n"I am not going, he\tsaid\nThe cat is\tblack\nand that is all."\tThen\nThe dog is\tbig\n'


def pairs(*file, **options):
    return [(example.prompt, example.answer) for example in read(*file, **options)]


@pytest.mark.parametrize(
    "text",
    [SPEECH, *(f"prompt\tanswer\n{row}\n" for row in ('"To be"\tis', '"Hello," she\tsaid', 'He said\t"', '"Go\ton"'))],
)
def test_quotes_that_may_be_text_are_asked_about(text):
    with pytest.raises(PatchlensError, match="line 2: .*-T quotes=false"):
        read(text, "data.tsv")
    assert pairs(text, "data.tsv", quotes=False) == [tuple(line.split("\t")) for line in text.splitlines()[1:]]


def test_quotes_that_enclose_cells():
    assert pairs(SPEECH, "data.tsv", quotes=True)[0] == (SPEECH.split('"')[1], "Then")
    assert pairs('"prompt"\t"answer"\n"To be"\t"is"\n', "data.tsv") == [("To be", "is")]
    text = 'prompt\tanswer\n"Say ""hi"""\t""\n"a\tb"\tc\n"d\ne"\t5"\n'
    assert pairs(text, "data.tsv") == [('Say "hi"', None), ("a\tb", "c"), ("d\ne", '5"')]
    assert pairs('prompt,answer\n"To be",is\n', quotes=False) == [('"To be"', "is")]
    with pytest.raises(PatchlensError, match="quotes would have no effect"):
        read("a", "data.txt", quotes=False)


def test_pasted_tables():
    first = "prompt,answer\nThe cat is,black\n\n"
    assert pairs(first + "Prompt,Answer\nThe dog is,big\n") == PAIRS
    assert pairs(first + "A cue is a,prompt\nquestion,answer\n")[1:] == [
        ("A cue is a", "prompt"),
        ("question", "answer"),
    ]
    for header in ("answer,prompt", "prompt,target", "prompt,answer,kind"):
        with pytest.raises(PatchlensError, match="line 4 looks like the header of another table"):
            read(f"{first}{header}\nbig,The dog is\n")


def shapes(prompt="prompt", labels=("0", "1")):
    rows = {label: {prompt: text, "answer": answer} for label, (text, answer) in zip(labels, PAIRS, strict=True)}
    columns = {name: {label: row[name] for label, row in rows.items()} for name in (prompt, "answer")}
    return [rows, columns, {"columns": [prompt, "answer"], "index": labels, "data": PAIRS}]


@pytest.mark.parametrize("table", [*shapes(), {"Prompt": ["The cat is", "The dog is"], "answer": ["black", "big"]}])
def test_json_as_frames_save_it(table):
    wanted = [Example(str(i), *pair) for i, pair in enumerate(PAIRS)]
    assert read(json.dumps(table), "data.json") == wanted
    assert read(json.dumps({"about": {"labels": ["a"]}, "table": table}), "data.json") == wanted
    sides = json.dumps({"train": table, "test": table})
    assert read(sides, "data.json", root="test") == wanted
    with pytest.raises(PatchlensError, match="several keys: train, test"):
        read(sides, "data.json")


@pytest.mark.parametrize("labels", [(7, 3), ("cat", "dog")])
def test_an_index_is_a_tag_and_advice_reads_every_row(labels):
    for table in shapes("text", labels):
        with pytest.raises(PatchlensError, match="-T columns=prompt:text$"):
            read(json.dumps(table), "data.json")
        assert pairs(None, "data.json", columns="prompt:text") == PAIRS
        assert tuple(e.tags["row_index"] for e in read(None, "data.json", columns="prompt:text")) == labels


def test_an_index_of_words_is_no_header():
    for labels in (("text", "dog"), ("prompt", "dog")):
        assert pairs(json.dumps(shapes(labels=labels)[0]), "data.json") == PAIRS


def test_one_row_is_no_table():
    assert pairs('{"prompt": [1, 2], "answer": [3, 4]}', "data.jsonl") == [([1, 2], [3, 4])]
    assert pairs('{"prompt": [[1, 2], [5]], "answer": [3, 4]}', "data.json") == [([1, 2], 3), ([5], 4)]
    nested = '{"q": {"text": "a"}, "r": {"text": "b"}}'
    assert pairs(nested, "data.jsonl", columns="prompt:q.text,answer:r.text") == [("a", "b")]


@pytest.mark.parametrize(
    "text, name, message",
    [
        ('["The cat is","black"]', "a.jsonl", "line 1: each row must be one JSON object"),
        ('{"prompt": ["a", "b"], "answer": ["c"]}', "a.json", "'answer' does not have a value for each row"),
        ('{"prompt": ["a", "b"], "answer": "c"}', "a.json", "'answer' does not have a value for each row"),
        ('{"columns": ["prompt"], "data": [["a", "b"]]}', "a.json", "a value for each column"),
        ('{"columns": [[]], "data": [["a"]]}', "a.json", "no header with a column `prompt`"),
        ('{"schema": {"fields": [{"name": "prompt"}]}, "data": [{"prompt": "a"}]}', "a.json", "-T root=data$"),
    ],
)
def test_json_that_is_no_table(text, name, message):
    with pytest.raises(PatchlensError, match=message):
        read(text, name)


def test_merged_cells():
    rows = [["My prompts"], ["prompt", "answer", "subset"], [*PAIRS[0], "animals"], PAIRS[1]]
    for harmless in ("A1:C1", "A9:C9"):
        write_workbook("data.xlsx", harmless, Notes=[], Data=rows)
        assert pairs(None, "data.xlsx") == PAIRS
    write_workbook("data.xlsx", "C3:C4", Notes=[], Data=rows)
    with pytest.raises(PatchlensError, match="row 3: the cells C3:C4 are merged.*Unmerge"):
        read(None, "data.xlsx")


def test_formulas():
    def write(result, settings):
        write_workbook(
            "data.xlsx", None, settings, Data=[["prompt", "answer"], PAIRS[0], ["a", Formula("2+2", result)]]
        )

    unopened = '<calcPr fullCalcOnLoad="1"/>'
    for result, settings in (("4", ""), ("0", ""), ("4", unopened)):
        write(result, settings)
        assert pairs(None, "data.xlsx")[1] == ("a", result)
    for result, settings in (("0", unopened), ("", unopened), ("", "")):
        write(result, settings)
        assert pairs(None, "data.xlsx", n=1) == PAIRS[:1]
        with pytest.raises(PatchlensError, match="row 3: the formula in B3 has not been calculated"):
            read(None, "data.xlsx")
