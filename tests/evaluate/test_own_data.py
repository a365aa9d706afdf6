"""The user's own questions, as people save them."""

import json

import pytest

from kvsift import KvsiftError
from support.evaluating import tasks_of

CONTEXT = 'Café; "one", <|end|>\n\n\ttwo'
QUOTED = '"' + CONTEXT.replace('"', '""') + '"'
CSV = f'context,question,answers\n{QUOTED},Who?,"[""a"", ""b""]"\nsecond,How many?,007\n'
ROWS = [
    {"context": CONTEXT, "question": "Who?", "answers": ["a", "b"]},
    {"context": "second", "question": "How many?", "answers": "007"},
]


def separated(mark):
    rows = [("context", "question", "answers"), (QUOTED, "Who?", "\"['a', 'b']\"")]
    return "\n".join(map(mark.join, [*rows, ("second", "How many?", "007")]))


def read(tmp_path, tokenizer, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tasks_of(tokenizer, tmp_path / name, context=500)[name]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a (1), b.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.replace("\n", "\r").encode("cp1252")),
        ("a.csv", f"sep=;\n{separated(';')}"),
        ("a.txt", separated("\t").encode("utf-16")),
        ("a.csv", separated(", ")),
        ("a.csv", f'"My questions, 2026",,\n,,\n{CSV},,\n\n'),
        ("a.csv", CSV.replace("context,question,answers", " Document ,QUESTION,Answer,,")),
        (
            "a.csv",
            f",question,answer 1,answer 2,context\n0,Who?,a,b,{QUOTED}\n1,How many?,007,,second",
        ),
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        (
            "a.json",
            json.dumps([ROWS[0] | {"answers": {"text": ["a", "b", "a"]}}, ROWS[1]], indent=2),
        ),
    ],
)
def test_every_form_gives_the_same_examples(tmp_path, tokenizer, name, content):
    examples = read(tmp_path, tokenizer, name, content)
    assert [(e.context, e.question, e.answers) for e in examples] == [
        (f"{CONTEXT}\n\n", "Who?", ("a", "b")),
        ("second\n\n", "How many?", ("007",)),
    ]


def test_a_cell_may_be_a_whole_book_and_answers_are_optional(tmp_path, tokenizer):
    (tmp_path / "a.csv").write_text(f"context,question\n{'a' * 200_000},Who?")
    (example,) = tasks_of(tokenizer, tmp_path / "a.csv")["a.csv"]
    assert (len(example.context), example.answers) == (200_002, ())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no header names the columns context, question"),
        ("a.csv", "story,question\na,b", "line 1: no header"),
        ("a.csv", "context,question,answers\n", "holds no rows"),
        ("a.csv", "context,question,Context\n", "two columns called 'context'"),
        ("a.csv", CSV + "one, two,Who?,a", "line 6 has 4 cells, and the header 3"),
        ("a.csv", CSV + "only", "line 6 has no question"),
        ("a.csv", CSV + "a,b,", "line 6 has no answer, though"),
        ("a.csv", CSV + '"open,b,c\nd,e,f', "line 6 has a quote"),
        ("a.csv", CSV + "a" * 500 + ",b,c", "line 6 has 5.. tokens.*context of 500"),
        ("a.csv", b"PK\x03\x04", "zip archive"),
        ("a.xlsx", b"PK\x03\x04", "is not CSV, JSONL or Parquet"),
        ("a.jsonl", json.dumps(ROWS[0]) + "\n{", "line 2 is not JSON"),
        ("a.jsonl", "[1]", "line 1 is not an object"),
        ("a.jsonl", json.dumps(ROWS[0] | {"context": ["a"]}), "line 1: the context is list"),
        ("a.jsonl", json.dumps(ROWS[0] | {"answers": [[1]]}), "line 1: the answers are not"),
    ],
)
def test_a_fault_names_its_file_line_and_cause(tmp_path, tokenizer, name, content, message):
    with pytest.raises(KvsiftError, match=f"{name}.*{message}"):
        read(tmp_path, tokenizer, name, content)
