"""The user's own files, as people really save them."""

import json
from pathlib import Path

import polars as pl
import pytest

from patchlens import Example, Lab, PatchlensError

CLEAN = 'prompt,answer,kind\n"Bond, James",007,spy\nNot given:,NA,é\nIs it so?,True,\n'
WANTED = [
    Example("0", "Bond, James", "007", tags={"kind": "spy"}),
    Example("1", "Not given:", "NA", tags={"kind": "é"}),
    Example("2", "Is it so?", "True"),
]
ROWS = [{"prompt": e.prompt, "answer": e.answer, "kind": e.tags.get("kind")} for e in WANTED]


def read(text, name="data.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return list(Lab().task(name).examples())


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\nprompt;answer;kind\nBond, James;007;spy\nNot given:;NA;é\nIs it so?;True;\n",
        "prompt\tanswer\tkind\nBond, James\t007\tspy\nNot given:\tNA\té\nIs it so?\tTrue\t",
        CLEAN.replace("prompt,answer,kind", '"Prompt" ,ANSWER, Kind ').replace('"Prompt" ', '"Prompt"'),
        "My prompts, second try,\n,,\n\n" + CLEAN.replace("\nNot", "\n,,\n\nNot") + ",,\n\n",
        CLEAN.replace("\n", ",,\n"),
        'prompt, answer, kind\n"Bond, James", 007, spy\nNot given:, "NA", é\nIs it so?, True, \n',
    ],
)
def test_csv_as_people_save_it(text):
    assert read(text) == WANTED


def test_json_lines_lists_and_frames():
    lines = "\ufeff" + "\r\n\r\n".join(json.dumps({key.title(): value for key, value in row.items()}) for row in ROWS)
    assert read(lines, "data.jsonl") == WANTED
    assert list(Lab().task(ROWS).examples()) == list(Lab().task(pl.DataFrame(ROWS)).examples()) == WANTED
    numbers, tokens = read(
        '{"prompt": "x", "answer": 1.50, "id": 7, "size": 2}\n{"prompt": [3, 4], "answer": 5}', "data.jsonl"
    )
    assert (numbers.id, numbers.answer, numbers.tags, tokens.prompt, tokens.answer) == (
        "7",
        "1.50",
        {"size": 2},
        [3, 4],
        5,
    )


def test_spans_by_their_text(model):
    (example,) = read(
        "prompt,corrupt prompt,span_who,Span Second\nWe know Rome and Rome is,We know Antidis and Rome "
        "is,Rome#1,Rome #2\n"
    )
    assert example.spans == {"who": (8, 12), "second": (17, 21)}
    corrupt = model.tokenize(example)[0].corrupt
    assert [model.decode(corrupt.tokens[i] for i in corrupt.spans[name]) for name in example.spans] == [
        " Antidis",
        " Rome",
    ]


@pytest.mark.parametrize(
    "text, name, message",
    [
        ("prompt,answer\nBond, James,007\n", "a.csv", "line 2: this row has 3 cells, and the header has 2"),
        ('prompt,answer\na,b\n"open,c\nd,e\n', "a.csv", "line 3: .*Check the quotes"),
        ("text,answer\na,b\n", "a.csv", "no header with a column `prompt`"),
        ("prompt,answer,Answer\na,b,c\n", "a.csv", "line 1: the column 'answer' appears twice"),
        ("prompt,answer\n,b\n", "a.csv", "line 2: there is no prompt"),
        ("id,prompt\n1,a\n1,b\n", "a.csv", "line 3: the id '1' is also that of a.csv, line 2"),
        ("prompt,span_x\nto be or to go,to\n", "a.csv", "line 2: .*occurs 2 times.*to#1"),
        ('{"prompt": "a"}\n{"prompt": "b",}\n', "a.jsonl", "line 2: each line must be one JSON object"),
        ('{"prompt": "a", "answer": ["b"]}\n', "a.jsonl", "line 1: .* should be text"),
    ],
)
def test_what_is_ambiguous_is_named(text, name, message):
    with pytest.raises(PatchlensError, match=message):
        read(text, name)


def test_another_encoding_is_named():
    with pytest.raises(PatchlensError, match="line 3: this is not UTF-8"):
        read(CLEAN, encoding="cp1252")
