"""Each format's plain cases and faults, and several files together."""

import json
from datetime import datetime
from pathlib import Path

import docx
import openpyxl
import pypdf
import pytest
from fpdf import FPDF
from pypdf.generic import DictionaryObject, NameObject, TextStringObject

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
        ("cp1250", "windows-1250"),
        ("utf-8", "latin-1"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*which is not UTF-8")
def test_html_keeps_its_words_and_loses_its_markup(encoding, declared):
    head = f'<meta charset="{declared}">' if declared else ""
    Path("page.html").write_bytes(PAGE.format(head).encode(encoding))
    text = read_documents(["page.html"])
    assert text.startswith("# Café\n\nThe **key**_1 is here.")
    assert "| 1 | blue & red |" in text
    assert not any(word in text for word in ("alert", "color", "Unseen", "example", "<"))


def test_a_page_with_no_text_says_so():
    Path("page.htm").write_text("<script>x()</script>")
    with pytest.raises(KvsiftError, match="no text"):
        read_documents(["page.htm"])


def test_without_the_extra_html_is_read_as_it_stands_and_a_pdf_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    Path("page.html").write_text("<p>One.</p>")
    with pytest.warns(UserWarning, match="with its markup"):
        assert read_documents(["page.html"]) == "<p>One.</p>"
    Path("a.pdf").write_bytes(b"%PDF-1.4")
    with pytest.raises(KvsiftError, match="pip install pypdfium2"):
        read_documents(["a.pdf"])
    Path("a.docx").write_bytes(b"PK")
    with pytest.raises(KvsiftError, match="pip install firecrawl-anydoc"):
        read_documents(["a.docx"])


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


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<p>x" * 400, "\n\n".join("x" * 400)),
        ("<ul><li>one<li>two</ul>", "- one\n- two"),
        ("<table><tr><th>a<th>b<tr><td>1<td>2</table>", "| a | b |\n| --- | --- |\n| 1 | 2 |"),
        ("<div>" * 195 + "deep", "deep"),
    ],
    ids=range(4),
)
def test_html_without_its_optional_end_tags_reads_as_in_a_browser(page, text):
    Path("page.html").write_text(page)
    assert read_documents(["page.html"]) == text


def test_a_pdf_forms_values_are_in_its_text():
    writer = pypdf.PdfWriter(clone_from=write_pdf("form.pdf", "Lease."))
    field = {"/Subtype": NameObject("/Widget"), "/FT": NameObject("/Tx")}
    field |= {"/T": TextStringObject("Tenant"), "/V": TextStringObject("Zoë")}
    writer.add_annotation(0, DictionaryObject({NameObject(n): own for n, own in field.items()}))
    writer.write("filled.pdf")
    assert read_documents(["filled.pdf"]) == "Lease.\nTenant: Zoë"


def test_a_word_document_keeps_its_headings_and_tables():
    document = docx.Document()
    document.add_heading("Café", 1)
    document.add_paragraph("The key is here.")
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ("Pot", "blue"), strict=True):
        cell.text = text
    document.save("a.docx")
    text = read_documents(["a.docx"])
    assert text.startswith("# Café\n\nThe key is here.")
    assert "| Pot | blue |" in text


def test_a_workbook_gives_its_visible_sheets():
    book = openpyxl.Workbook()
    for row in (["Pot", "Bought", "Cost"], [], ["blue", datetime(2026, 5, 1), 0.1 + 0.2]):
        book.active.append(row)
    book.create_sheet("Secret").append(["unseen"])
    book["Secret"].sheet_state = "hidden"
    book.save("a.xlsx")
    assert (
        read_documents(["a.xlsx"]) == "Sheet: Sheet\n\nPot | Bought | Cost\nblue | 2026-05-01 | 0.3"
    )


@pytest.mark.parametrize("name", ["a.docx", "a.xlsx"])
def test_a_damaged_office_file_says_so(name):
    Path(name).write_bytes(b"PK\x03\x04")
    with pytest.raises(KvsiftError, match=f"Cannot read {name} as a"):
        read_documents([name])


def test_a_folder_and_several_questions(command, saved_model):
    for name in ("notes/b.md", "notes/old/a.txt", "notes/.git/c.txt", "notes/d.png"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("One.")
    with pytest.warns(UserWarning, match=r"Left out 1 .* such as d\.png"):
        assert read_documents(["notes"]) == "File: b.md\n\nOne.\n\nFile: old/a.txt\n\nOne."
    options = "--model", saved_model, "--json", "--max-new-tokens=5"
    command("compress", "notes", "--model", saved_model, "-o", "doc.kvsift")
    for source in ("notes", "doc.kvsift"):
        both = command("ask", source, "Why?", "Name one", *options)[1].splitlines()
        alone = [command("ask", source, own, *options)[1] for own in ("Why?", "Name one")]
        assert [json.loads(own)["answer"] for own in both] == [
            json.loads(own)["answer"] for own in alone
        ]
    assert (
        "Cannot read misspelt.txt" in command("ask", "notes", "misspelt.txt", "Why?", *options)[2]
    )
    planned = json.loads(command("plan", "notes", "--model", saved_model, "--json")[1])
    assert planned["tokens"] == json.loads(alone[0])["prompt_tokens"] - len("Why")
