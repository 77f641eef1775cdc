"""The user's own files, as people really save them."""

import datetime
import json

import polars as pl
import pytest

from patchlens import Example, Lab, PatchlensError
from user_files import read, write_workbook

CLEAN = 'prompt,answer,kind\n"Bond, James",007,spy\nNot given:,NA,é\nIs it so?,True,\n'
WANTED = [
    Example("0", "Bond, James", "007", tags={"kind": "spy"}),
    Example("1", "Not given:", "NA", tags={"kind": "é"}),
    Example("2", "Is it so?", "True"),
]
ROWS = [{"prompt": e.prompt, "answer": e.answer, "kind": e.tags.get("kind")} for e in WANTED]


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
        ',prompt,answer,kind\n0,"Bond, James",007,spy\n1,Not given:,NA,é\n2,Is it so?,True,\n',
        CLEAN.replace("007", "007 ").replace("NA", '"NA  "').replace("spy", " spy "),
        "prompt      |answer |kind\nBond, James |007    |spy\nNot given:  |NA     |é\nIs it so?   |True   |\n",
        "prompt ; answer ; kind\nBond, James ; 007 ; spy\nNot given: ; NA ; é\nIs it so? ; True ; \n",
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


@pytest.mark.parametrize(
    "text, options",
    [
        (json.dumps(ROWS, indent=2), {}),
        ("\n".join(map(json.dumps, ROWS)), {}),
        ("\n".join(json.dumps(row, indent=1) for row in ROWS), {}),
        (json.dumps({"labels": ["a", "b"], "prompts": ROWS}), {}),
        (json.dumps({"data": {"train": [{"prompt": "x"}], "test": ROWS}}), {"root": "data.test"}),
    ],
    ids=["array", "lines", "indented", "key", "root"],
)
def test_json_in_each_shape(text, options):
    assert read(text, "data.json", **options) == WANTED


def test_parquet_and_text():
    pl.DataFrame(ROWS).write_parquet("data [1].parquet")
    assert read(None, "data [1].parquet") == WANTED
    assert read(None, "data [1].parquet", n=2) == WANTED[:2]
    lines = ['"Well, well"', "  1 + 1 = "]
    wanted = [Example("0", lines[0]), Example("1", lines[1])]
    assert read("\r\n\r\n".join(lines) + "\r\n", "data.txt") == read(json.dumps(lines), "data.json") == wanted


def test_workbooks():
    table = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
    write_workbook("data.xlsx", Notes=[["Read me"]], Empty=[], Data=[["My prompts"], [], *table])
    assert read(None, "data.xlsx") == WANTED

    day = datetime.date(2024, 3, 4)
    other = [["prompt", "answer", "size", "ok", "day"], ["a\r\nb", 7, 1.5e-12, True, day]]
    write_workbook("data.xlsx", Data=table, Other=other)
    tags = {"size": 1.5e-12, "ok": True, "day": "2024-03-04"}
    assert read(None, "data.xlsx", root="Other") == [Example("0", "a\nb", "7", tags=tags)]
    with pytest.raises(PatchlensError, match="several sheets: Data, Other.*-T root=Data"):
        read(None, "data.xlsx")

    for answer, message in ((True, "spelling is lost"), (day, "spelling is lost"), (ValueError("#N/A"), "an error")):
        write_workbook("data.xlsx", Data=[[], ["prompt", "answer"], ["a", answer]])
        with pytest.raises(PatchlensError, match=f"sheet 'Data', row 3: .*{message}"):
            read(None, "data.xlsx")


def test_a_long_prompt_is_whole():
    assert read("prompt\n" + "word " * 40_000 + "end\n")[0].prompt == "word " * 40_000 + "end"


def test_tags_of_a_csv_equal_those_of_json():
    rows = [
        {"prompt": "a", "size": 2, "share": -0.5, "ok": True, "code": "007", "head": "9.1", "mixed": "1"},
        {"prompt": "b", "size": 10, "share": 1e-3, "ok": False, "code": "12", "head": "9.10", "mixed": "n/a"},
    ]
    csv = "prompt,size,share,ok,code,head,mixed\na,2,-0.5,TRUE,007,9.1,1\nb, 10 ,1e-3,False,12,9.10,n/a\n"
    wanted = [json.dumps({key: row[key] for key in row if key != "prompt"}) for row in rows]
    for examples in (read(csv), read(json.dumps(rows), "data.json")):
        assert [json.dumps(example.tags) for example in examples] == wanted
    assert [e.tags for e in read("prompt,size\na,NaN\nb,2\n")] == [{}, {"size": 2}]
    assert {e.subset for e in read("prompt,subset\na,caf\u00e9\nb,cafe\u0301\n")} == {"café"}


def test_splits_are_honoured_or_refused(lab):
    examples = read("prompt,split\na,training\nb, Testing\nc,TRAIN\n")
    assert [e.split for e in examples] == [e.tags["split"] for e in examples] == ["train", "test", "train"]
    assert read("prompt,split,kind\nRex is,train,a\nMax is,test,b\nSam is,validation,a\n")[2].split == "validation"
    with pytest.raises(PatchlensError, match="validation"):
        lab.run("probing", task="data.csv", params={"label": "kind"})
    assert read("prompt,split\na,dev\n", tags="split") == [Example("0", "a", tags={"split": "dev"})]


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("a.csv", {"n": 3}, "has 2 rows, but n is 3"),
        ("a.csv", {"n": 10**9}, "1000000"),
        ("a.csv", {"root": "x"}, "root would have no effect"),
        ("a.json", {"root": "x"}, "Leave out root"),
        ("a.json", {"lists": True}, "lists would have no effect"),
        ("a.csv", {"separator": ""}, "separator would have no effect"),
        ("a.csv", {"columns": "answer:lost"}, "no column 'lost'.*The columns are: prompt"),
        ("a.csv", {"tags": "lost"}, "no column 'lost'"),
        ("a.csv", {"columns": "clean:prompt"}, "pairs such as prompt:clean"),
        ("a.csv", {"columns": "prompt:a,prompt:b"}, "prompt is given twice"),
        ("a.csv", {"fill": "prompt"}, "fill has no place"),
    ],
)
def test_options_are_honoured_or_refused(name, options, message):
    with pytest.raises(PatchlensError, match=message):
        read("prompt\na\nb\n" if name == "a.csv" else '{"prompt": "a"}\n{"prompt": "b"}', name, **options)


def test_files_past_a_limit_are_refused(monkeypatch):
    with open("large.csv", "wb") as file:
        file.truncate(1_000_000_001)
    with pytest.raises(PatchlensError, match="the limit is 1,000,000,000"):
        read(None, "large.csv")
    monkeypatch.setattr("patchlens_tasks.file.task._MAX_ROWS", 2)
    with pytest.raises(PatchlensError, match="more than the limit of 2 rows"):
        read(CLEAN)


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
        ('{"prompt": "a", "answer": {"b": 1}}\n', "a.jsonl", "line 1: answer should be text"),
        ('{"prompt": "a", "answer": ["b", null]}\n', "a.jsonl", "line 1: answer should be text"),
        ('{"prompt": "a"}\n{"prompt": {"text": "hi"}}', "a.jsonl", "line 2: prompt should be text"),
        ('{"prompt": [{"role": "user"}]}', "a.jsonl", "line 1: prompt, as a list, should be token ids"),
        ('{"prompt": [1.5]}', "a.jsonl", "line 1: prompt, as a list, should be token ids"),
        ('{"prompt": "a", "corrupt_prompt": [1]}', "a.jsonl", "must both be text, or both be token ids"),
        ('[{"prompt": "a"}, {"prompt": "b \\ud83d"}]', "a.json", "row 1: .* half of a character"),
        ('{"prompt": "a", "notes": [{"\\ude00": 1}]}', "a.jsonl", "line 1: .* half of a character"),
        ('{"prompt": "a", "prompt": "b"}', "a.jsonl", "line 1: the key 'prompt' appears twice"),
        ('[\n{"prompt": "a"},\n{"prompt" "b"}]', "a.json", "not valid JSON: .* line 3"),
        ("[1]", "a.json", "row 0: each row must be one JSON object"),
        ("[" * 100_000, "a.json", "nested too deeply"),
        ('{"a": [{"prompt": "x"}], "b": [{"prompt": "y"}]}', "a.json", "several keys: a, b.* -T root=a"),
        ('{"messages": [{"role": "user", "content": "Hi"}]}', "a.jsonl", "`messages` .* cannot be read"),
        ("prompt,,answer\na,,b\nc,lost,d\n", "a.csv", "line 3: column 2 holds 'lost', but has no name"),
        ("prompt,\na,lost\n", "a.csv", "line 2: column 2 holds 'lost', but has no name"),
        ("a,b,c\nprompt,answer,kind\nd,e,f\n", "a.csv", "row 2 looks like the header, but above it"),
        ("text,kind\nHello,prompt\nBye,reply\n", "a.csv", "-T columns=prompt:NAME"),
        ("prompt,corrupt_prompt,corrupt_span_x\na,b,b\n", "a.csv", "line 2: corrupt_span_x needs span_x"),
        ("prompt,span_x,corrupt_span_x\na,a,b\n", "a.csv", "line 2: corrupt_span_x needs corrupt_prompt"),
        ("prompt,answer,answer_id\na,b,3\n", "a.csv", "both answer and answer_id"),
        ("prompt,answer_id\na,Paris\n", "a.csv", "line 2: answer_id should be token ids"),
        ("prompt\tanswer\na\tb\n", "a.txt", "every line of a .txt file is a prompt"),
        ("prompt\na\n", "a.xls", "ends in one of .csv, .tsv, .jsonl"),
        ("prompt\na\n", "a.xlsx", "as an Excel workbook"),
        ("prompt\na\n", "a.parquet", "as Parquet"),
        ("prompt,answer,size\na,b,2\nTotal,,2\n", "a.csv", "line 3 looks like a row of totals"),
        ("", "a.csv", "a.csv has no rows"),
    ],
    ids=lambda text: text[:40],
)
def test_what_is_ambiguous_is_named(text, name, message):
    with pytest.raises(PatchlensError, match=message):
        read(text, name)


def test_another_encoding_is_named():
    with pytest.raises(PatchlensError, match="line 3: this is not UTF-8"):
        read(CLEAN, encoding="cp1252")
