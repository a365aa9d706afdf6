"""Reads the user's datasets, in the formats that people save them in."""

import json
from pathlib import Path

import openpyxl
import pytest

from kvsift import KvsiftError
from kvsift.evaluate.tasks import exams, ruler, source
from kvsift.evaluate.tasks.spreadsheet import in_spreadsheet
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
@pytest.mark.filterwarnings("ignore:.*which is not UTF-8")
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
        ("a.xlsx", b"PK\x03\x04", "as a workbook"),
        ("a.jsonl", json.dumps(ROWS[0]) + "\n{", "line 2 is not JSON"),
        ("a.jsonl", "[" * 2000 + "]" * 2000, "line 1 is nested too deep"),
        ("a.json", f"[{'9' * 5000}]", "thousands of digits"),
        ("a.csv", "context,question\ndocs/a.pdf,Who?", "line 2: the context names docs/a.pdf"),
        ("a.csv", f"context,question\n{'a ' * 10**6},Who?", "line 2: The prompt has over"),
        ("a.jsonl", '{"messages": []}', "line 1 does not end in a message of the user"),
        ("a.jsonl", "[1]", "line 1 is not an object"),
        ("a.jsonl", json.dumps(ROWS[0] | {"context": ["a"]}), "line 1: the context is list"),
        ("a.jsonl", json.dumps(ROWS[0] | {"answers": [[1]]}), "line 1: the answers are not"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_fault_names_its_file_line_and_cause(tmp_path, tokenizer, name, content, message):
    with pytest.raises(KvsiftError, match=f"{name}.*{message}"):
        read(tmp_path, tokenizer, name, content)


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ("['blue pot' 'pot']", ("blue pot", "pot")),
        ("{'text': ['blue pot'], 'answer_start': [3]}", ("blue pot",)),
        ("{'text': array(['a', 'b'], dtype=object), 'answer_start': array([3, 4])}", ("a", "b")),
        ("[1 2]", ("1", "2")),
        ("{curly}", ("{curly}",)),
        (float("nan"), ()),
    ],
)
def test_answers_as_pandas_writes_them(tmp_path, tokenizer, cell, answers):
    row = json.dumps({"context": "Text.", "question": "Who?", "answers": cell})
    assert read(tmp_path, tokenizer, "a.jsonl", row)[0].answers == answers


def test_a_tsv_cell_that_begins_with_a_quotation_is_read_as_typed(tmp_path, tokenizer):
    examples = read(
        tmp_path, tokenizer, "a.tsv", 'context\tquestion\n"Hello," he said.\tWho?\nb\tc'
    )
    assert [e.context for e in examples] == ['"Hello," he said.\n\n', "b\n\n"]


def test_a_workbook_whose_context_names_a_file(tmp_path, tokenizer):
    (tmp_path / "key.md").write_text("Under the pot.")
    book = openpyxl.Workbook()
    for row in (["Our questions"], ["Context", "Question", "Answer"], ["key.md", "How many?", 7]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    (example,) = tasks_of(tokenizer, tmp_path / "a.xlsx")["a.xlsx"]
    assert (example.context, example.answers) == ("Under the pot.\n\n", ("7",))


def test_a_workbooks_cells_are_read_as_shown_and_its_rows_keep_their_numbers(tmp_path, tokenizer):
    book = openpyxl.Workbook()
    for row in ([], ["context", "question", "answer"], [], ["One.\n\nTwo.", "What rate?", 0.045]):
        book.active.append([None, *row])
    book.active["D4"].number_format = "0.0%"
    book.save(tmp_path / "a.xlsx")
    (example,) = tasks_of(tokenizer, tmp_path / "a.xlsx")["a.xlsx"]
    assert (example.context, example.answers) == ("One.\n\nTwo.\n\n", ("4.5%",))
    assert example.origin.endswith("a.xlsx, sheet Sheet, row 4")


def test_a_wide_table_costs_only_what_its_rows_hold(tmp_path):
    header = ["context", "question", *(f"column {number}" for number in range(40_000))]
    (tmp_path / "a.csv").write_text(",".join(header) + "\nText.,Who?" * 3)
    rows = [row for _, row in in_spreadsheet(tmp_path / "a.csv", lambda cells: cells == header)]
    assert all(len(row) < 1000 for row in rows)
    assert [(row["question"], row["column 39999"]) for row in rows] == 3 * [("Who?", None)]


@pytest.mark.parametrize(
    ("name", "data_set"),
    [
        ("squad_v2/validation-00000-of-00001.parquet", ruler._SQUAD),
        ("MedQA/phrases_no_exclude_test.jsonl", exams.MULTIPLE_CHOICE["medqa"][0]),
    ],
)
def test_a_copy_of_a_hub_repository_is_found(name, data_set):
    assert source._could_hold(Path("data", name), data_set)
