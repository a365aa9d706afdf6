import gzip
import json
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest

from kvsift import KvsiftError
from kvsift.gate import corpus
from kvsift.gate.corpus import Corpus
from kvsift.io import text_files

TEXTS = ["Café au lait\u2028in one line", "Second\nof two lines", "Third"]


def jsonl(texts, column="text"):
    return "".join(json.dumps({column: text}, ensure_ascii=False) + "\n" for text in texts)


def documents(*sources, **options):
    return list(Corpus(sources=list(map(str, sources)), **options).documents())


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.jsonl", str.encode),
        ("a.JSONL", lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.ndjson", lambda text: text.rstrip().encode("utf-16")),
        ("a.jsonl.gz", lambda text: gzip.compress(text.encode())),
    ],
)
def test_jsonl_as_people_save_it(tmp_path, name, encode):
    (tmp_path / name).write_bytes(encode(jsonl([*TEXTS, None, " "])))
    assert documents(tmp_path / name) == TEXTS


def test_parquet_and_another_column(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"body": [*TEXTS, None]}), tmp_path / "a.parquet")
    assert documents(tmp_path / "a.parquet", column="body") == TEXTS
    with pytest.raises(KvsiftError, match=r"has no 'text'.*--column, from: body"):
        documents(tmp_path / "a.parquet")


@pytest.mark.filterwarnings("ignore:.*which is not UTF-8")
def test_a_folders_files_take_turns(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "a.jsonl").write_text(jsonl(["a1", "a2"]))
    (tmp_path / "deep" / "b.txt").write_bytes("Le café brûle\r\nb".encode("cp1252"))
    for ignored in ("empty.txt", "picture.png", "._b.txt"):
        (tmp_path / ignored).write_bytes(b"" if ignored == "empty.txt" else b"\0\1")
    assert documents(tmp_path) == ["a1", "Le café brûle\nb", "a2"]


def test_a_huge_text_file_comes_in_sections(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_LONGEST_DOCUMENT", 1000)
    monkeypatch.setattr(corpus, "SECTION", 100)
    monkeypatch.setattr(text_files, "_SAMPLE_BYTES", 64)  # Ends inside a character.
    text = "Café " * 1000
    (tmp_path / "dump").write_text(text, "utf-8")
    found = documents(tmp_path / "dump")
    assert max(map(len, found)) <= 100
    assert "".join(found).split() == text.split()


def test_a_byte_past_the_start_that_cannot_be_decoded_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_SAMPLE_BYTES", 64)
    monkeypatch.setattr(corpus, "_LONGEST_DOCUMENT", 100)
    for name in ("a.jsonl", "a.txt"):
        (tmp_path / name).write_bytes(jsonl(["Bern"] * 20 + ["Zürich"]).encode("cp1252"))
    with pytest.raises(KvsiftError, match=r"a\.jsonl, line 21 has the byte 0xFC"):
        documents(tmp_path / "a.jsonl")
    with pytest.warns(UserWarning, match=r"a\.txt, line 21 has the byte 0xFC"):
        assert "Z?rich" in "".join(documents(tmp_path / "a.txt"))


def test_a_hub_dataset_is_streamed(tmp_path, monkeypatch):
    """Runs the real `datasets` library on a folder laid out like a Hub repository."""
    (tmp_path / "validation.jsonl").write_text(jsonl(TEXTS), "utf-8")
    load, requests = datasets.load_dataset, []

    def from_the_folder(name, subset, **options):
        requests.append((name, subset, options["streaming"]))
        return load(str(tmp_path), subset, cache_dir=str(tmp_path / ".cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_the_folder)
    assert documents("someone/texts", subset="default", split="validation") == TEXTS
    assert requests == [("someone/texts", "default", True)]
    with pytest.raises(
        KvsiftError, match=r"someone/texts is not a file, and cannot be read.*train"
    ):
        documents("someone/texts")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"text": "ok"}\n{"text": ', "a.jsonl, line 2 is not JSON"),
        ("a.jsonl", b'{"text": "ok"}\n\n{"body": "x"}', "line 3 has no 'text'"),
        ("a.jsonl", b'{"text": 5}', "line 1 holds int"),
        (
            "a.jsonl.gz",
            gzip.compress(b'{"text": "ok"}\n' * 99, mtime=0)[:30],
            "Cannot read a.jsonl.gz",
        ),
        ("a.jsonl.gz", b"plain", "Cannot read a.jsonl.gz"),
        ("a.parquet", b"PAR1", "Cannot read a.parquet"),
        ("a.txt", bytes(range(256)), "binary"),
        ("a.csv", b"text\nx", "not text, JSONL or Parquet"),
        ("data/absent.jsonl", None, "no such file"),
        (".", None, "holds no .jsonl"),
    ],
)
def test_a_bad_corpus_is_named(tmp_path, monkeypatch, name, data, message):
    monkeypatch.chdir(tmp_path)
    if data is not None:
        Path(name).write_bytes(data)
    with pytest.raises(KvsiftError, match=message):
        documents(name)
