import gzip
import random

import pytest

from kvsift import KvsiftError
from kvsift.io.text_files import read_text, streamed_text

pytestmark = pytest.mark.filterwarnings("ignore:.*which is not UTF-8")

TEXT = "Café “Zoë” costs €5.\nSecond line.\n"


def read(tmp_path, data):
    (path := tmp_path / "file.txt").write_bytes(data)
    return read_text(str(path))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_text_opens_as_people_save_it(tmp_path, encoding, ending):
    assert read(tmp_path, TEXT.replace("\n", ending).encode(encoding)) == TEXT


@pytest.mark.parametrize("text", ["漢字の文書 😀\n", "one\ttab\x0cpage\n", "x"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_other_scripts_and_logs_are_text(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Запасной ключ лежит под синим горшком.", "cp1251"),
        ("备用钥匙放在蓝色花盆的下面，锅炉烧的是木屑颗粒。", "gbk"),
        ("予備の鍵は青い植木鉢の下にあります。", "shift_jis"),
    ],
    ids=["cp1251", "gbk", "shift_jis"],
)
def test_legacy_encodings_open_whole_and_streamed(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding)) == text
    with streamed_text(tmp_path / "file.txt") as file:
        assert file.read() == text


def test_a_first_accent_far_into_a_file_is_read_right(tmp_path):
    plain = "The boiler burns pellets.\n" * 50_000
    assert read(tmp_path, (plain + TEXT).encode("cp1252")).endswith(TEXT)
    read(tmp_path, (plain + TEXT).encode())
    with streamed_text(tmp_path / "file.txt") as file:
        assert file.read().endswith(TEXT)


def test_utf_8_cut_inside_a_character_loses_only_that_character(tmp_path):
    assert read(tmp_path, "Привет, мир".encode()[:-1]) == "Привет, ми\ufffd"


def test_a_stray_byte_in_utf_8_is_named(tmp_path):
    with pytest.warns(
        UserWarning, match=r"file\.txt, line 3 has the byte 0x92, which is not UTF-8"
    ):
        read(tmp_path, TEXT.encode() + b"It\x92s here.\n" + TEXT.encode())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("word", ["failed", "échec ✗"])
def test_a_log_with_colours_is_text(tmp_path, word):
    log = f"\x1b[31mERROR\x1b[0m {word}\n" * 50
    assert read(tmp_path, log.encode()) == log


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("kvsift.io.sizes.LARGEST_FILE", 1024)
    with pytest.raises(KvsiftError, match=r"file\.txt is over the 1\.0 KiB"):
        read(tmp_path, b"x" * 1025)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"\xff\xfe", "is empty"),
        (b"\0" * 100, "binary"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (bytes(range(256)) * 4, "binary"),
        (b"\x01\0\x02\0\x03\0" * 50, "binary"),
        (random.Random(0).randbytes(4000), "binary"),
        (b"%PDF-1.7\n1 0 obj", "a PDF"),
        (gzip.compress(b"text", mtime=0), "gzip"),
        (rb"{\rtf1\ansi Text.}", "RTF"),
    ],
    ids=range(11),
)
def test_what_is_not_text_is_refused(tmp_path, data, message):
    with pytest.raises(KvsiftError, match=f"file.txt .*{message}"):
        read(tmp_path, data)


def test_one_stray_nul_does_not_make_a_short_text_utf_16(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"Ann has it.\0")
    with pytest.raises(KvsiftError, match="binary"):
        read_text(str(tmp_path / "a.txt"))
