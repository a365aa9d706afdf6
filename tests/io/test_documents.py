"""PDF, HTML and several files."""

import json
from pathlib import Path

import pytest
from fpdf import FPDF

from kvsift import KvsiftError
from kvsift.io.documents import read_documents

PAGE = """<!doctype html><html><head>{}<style>p {{ color: red }}</style></head><body>
<h1>Café</h1><script>alert(1)</script><p>The <b>key</b>_1 is <a href="http://a.example">here</a>.
<p hidden>Unseen.</p>
<table><tr><th>Pot<th>Colour</tr><tr><td>1</td><td>blue &amp; red</td></tr></table>"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_pdf(name, *pages, **passwords):
    pdf = FPDF()
    pdf.set_font("Helvetica")
    for text in pages:
        pdf.add_page()
        pdf.cell(w=99, text=text)
    if passwords:
        pdf.set_encryption(**passwords)
    pdf.output(name)
    return name


def test_a_pdf_is_known_by_its_content_and_read_page_by_page():
    assert read_documents([write_pdf("scan.dat", "Café one.", "Two.")]) == "Café one.\n\nTwo."
    assert read_documents([write_pdf("no-printing.pdf", "One.", owner_password="x")]) == "One."
    with pytest.warns(UserWarning, match="1 of the 2 pages"):
        assert read_documents([write_pdf("half.pdf", "", "Two.")]) == "Two."


def test_a_pdf_that_cannot_be_read_says_why():
    Path("short.pdf").write_bytes(Path(write_pdf("a.pdf", "One.")).read_bytes()[:200])
    for name, cause in [
        (write_pdf("blank.pdf", ""), "holds no text"),
        (write_pdf("shut.pdf", "One.", owner_password="x", user_password="y"), "needs a password"),
        ("short.pdf", "Cannot read short.pdf as a PDF"),
    ]:
        with pytest.raises(KvsiftError, match=cause):
            read_documents([name])


@pytest.mark.parametrize(
    ("encoding", "declared"),
    [
        ("utf-8", ""),
        ("utf-16", ""),
        ("cp1252", ""),
        ("mac-roman", "macintosh"),
        ("utf-8", "latin-1"),
    ],
)
def test_html_keeps_its_words_and_loses_its_markup(encoding, declared):
    head = f'<meta charset="{declared}">' if declared else ""
    Path("page.html").write_bytes(PAGE.format(head).encode(encoding))
    text = read_documents(["page.html"])
    assert text.startswith("# Café\n\nThe **key**_1 is here.")
    assert "| 1 | blue & red |" in text
    assert not any(word in text for word in ("alert", "color", "Unseen", "example", "<"))


@pytest.mark.parametrize(
    ("page", "cause"),
    [("<script>x()</script>", "no text"), ("<div>" * 5000 + "x", "too deeply")],
    ids=["scripts", "deep"],
)
def test_html_that_cannot_be_read_says_why(page, cause):
    Path("page.htm").write_text(page)
    with pytest.raises(KvsiftError, match=cause):
        read_documents(["page.htm"])


def test_without_the_extra_html_is_read_as_it_stands_and_a_pdf_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    Path("page.html").write_text("<p>One.</p>")
    with pytest.warns(UserWarning, match="with its markup"):
        assert read_documents(["page.html"]) == "<p>One.</p>"
    Path("a.pdf").write_bytes(b"%PDF-1.4")
    with pytest.raises(KvsiftError, match="pip install pypdf"):
        read_documents(["a.pdf"])


def test_several_files_are_asked_about_under_their_names(command, saved_model):
    Path("a.txt").write_text("One.\n")
    files = ["a.txt", write_pdf("b.pdf", "Two.")]
    Path("joined.txt").write_text("File: a.txt\n\nOne.\n\nFile: b.pdf\n\nTwo.")
    assert read_documents(files) == Path("joined.txt").read_text()
    options = "Why?", "--model", saved_model, "--json", "--max-new-tokens=5"
    apart, joined = (
        json.loads(command("ask", *own, *options)[1]) for own in (files, ["joined.txt"])
    )
    assert (apart["answer"], apart["prompt_tokens"]) == (joined["answer"], joined["prompt_tokens"])
