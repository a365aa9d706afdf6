"""A document's text says what a person sees on its page."""

import zipfile
from datetime import timedelta
from pathlib import Path

import docx
import openpyxl
import pypdf
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.opc.constants import RELATIONSHIP_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from kvsift.io import office
from kvsift.io.documents import read_documents

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SPANNED = "| Region | Year |\n| --- | --- |\n| North | 2024 |\n|  | 2025 |"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_page(markup, encoding="utf-8"):
    Path("page.html").write_bytes(markup.encode(encoding))
    return read_documents(["page.html"])


def read_saved(document, name):
    document.save(name)
    return read_documents([name])


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("10<sup>6</sup> of H<sub>2</sub>O", "10^6^ of H~2~O"),
        ("<math><mfrac><mn>1</mn><mn>2</mn></mfrac></math>", r"$\frac{1}{2}$"),
        ("<math><msup><mn>10</mn><mn>6</mn></msup></math>", "$10^{6}$"),
        ("<math><cn>1</cn><cn>2</cn></math>", "<math><cn>1</cn><cn>2</cn></math>"),
        ("<table><tr><th>Region<th>Year<tr><td rowspan=2>North<td>2024<tr><td>2025", SPANNED),
        ("<ol><li>a<li value=7>b<li>c<li value=20>d</ol>", "1. a\n\n7) b\n8) c\n\n20. d"),
        ("<title>Pots</title><nav>Menu</nav><form>Name</form>", "Pots\n\nMenu\n\nName"),
        ("<font>a " * 900 + "end", "a " * 900 + "end"),
        ("<div>" * 10_000 + "deep", "deep"),
        ("<ol>" + "<li>a" * 10_000, "\n".join(f"{n}. a" for n in range(1, 10_001))),
    ],
    ids=lambda value: value[:20],
)
def test_a_page_reads_as_it_is_shown(markup, text):
    assert read_page(markup) == text


@pytest.mark.parametrize(
    ("declared", "encoding", "text"),
    [
        ("ISO-8859-2", "iso-8859-2", "Śląsk"),
        ("ISO-8859-15", "iso-8859-15", "Un œuf, 5 €"),
        ("ISO-8859-1", "cp1252", "“Café”"),
    ],
)
def test_a_page_is_decoded_as_it_declares(declared, encoding, text):
    assert read_page(f'<meta charset="{declared}"><p>{text}', encoding) == text


def test_words_exponents_and_indices_show():
    document = docx.Document()
    document.styles.add_style("Raised", WD_STYLE_TYPE.CHARACTER).font.superscript = True
    paragraph = document.add_paragraph("10")
    for part_of_the_exponent in "-6":
        paragraph.add_run(part_of_the_exponent).font.superscript = True
    paragraph.add_run(" of H")
    paragraph.add_run("2").font.subscript = True
    paragraph.add_run("O per m")
    paragraph.add_run("3", "Raised")
    assert read_saved(document, "a.docx") == "10^-6^ of H~2~O per m^3^"


def test_words_equations_and_links_keep_their_text():
    document = docx.Document()
    link = document.part.relate_to("http://a.example", RELATIONSHIP_TYPE.HYPERLINK, True)
    fraction = "<m:num><m:r><m:t>1</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den>"
    for xml in (
        f"<m:oMath {nsdecls('m')}><m:f>{fraction}</m:f></m:oMath>",
        f'<w:hyperlink {nsdecls("w", "r")} r:id="{link}"><w:r><w:t>this</w:t></w:r></w:hyperlink>',
    ):
        document.add_paragraph("See ")._p.append(parse_xml(xml))
    assert read_saved(document, "a.docx") == "See $\\frac{1}{2}$\n\nSee this"


def test_words_symbols_and_unbreakable_hyphens_are_kept():
    document = docx.Document()
    run = '<w:t>5</w:t><w:noBreakHyphen/><w:t>9</w:t><w:sym w:font="Symbol" w:char="F06D"/>'
    document.add_paragraph()._p.append(parse_xml(f"<w:r {nsdecls('w')}>{run}<w:t>g</w:t></w:r>"))
    assert read_saved(document, "a.docx") == "5-9\u03bcg"


def test_words_clauses_count_on_past_other_paragraphs():
    document = docx.Document()
    for clause in ("Rent", "Term", "Notice"):
        document.add_paragraph(clause, style="List Number")
        document.add_paragraph("Text.")
    clauses = read_saved(document, "a.docx").split("\n\n")[::2]
    assert clauses == ["1. Rent", "2. Term", "3. Notice"]


def test_the_user_is_told_of_text_that_is_left_out():
    document = docx.Document()
    document.add_paragraph("Rent.")
    document.sections[0].footer.paragraphs[0].text = "Draft"
    with pytest.warns(UserWarning, match=r"a\.docx .* footers and comments are left out"):
        assert read_saved(document, "a.docx") == "Rent."


def test_the_user_is_told_of_an_exponent_in_a_cell():
    book = openpyxl.Workbook()
    book.active["A1"] = CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "6"))
    with pytest.warns(UserWarning, match=r"a\.xlsx .* exponent runs into the text"):
        read_saved(book, "a.xlsx")


def test_a_word_cell_that_spans_rows_shifts_nothing():
    document = docx.Document()
    table = document.add_table(3, 2)
    for index, text in enumerate(("Region", "Year", "North", "2024", "", "2025")):
        table.cell(*divmod(index, 2)).text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    assert read_saved(document, "a.docx") == SPANNED


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (0.045, "0.0%", "4.5%"),
        (731, "00000", "00731"),
        (-1234.5, '"$"#,##0.00_);("$"#,##0.00)', "($1,234.50)"),
        (123456789012345, "General", "123456789012345"),
        (1.5e30, "0.00", "1.5e+30"),
        (46143, "mm-dd-yy", "2026-05-01"),
        (timedelta(hours=30), "[h]:mm", "1 day, 6:00:00"),
        ("Due at 00:00:00", "General", "Due at 00:00:00"),
    ],
)
def test_a_cell_reads_as_it_is_shown(value, number_format, shown):
    book = openpyxl.Workbook()
    book.active.cell(1, 1, value).number_format = number_format
    assert read_saved(book, "a.xlsx") == f"Sheet: Sheet\n\n{shown}"


def test_only_a_formula_with_no_saved_value_is_warned_of():
    cells = '<c r="A1"><f>1+1</f><v>2</v></c><c r="B1" t="str"><f>""</f><v></v></c>'
    cells += '<c r="C1"><f>A1*2</f></c>'
    openpyxl.Workbook().save("empty.xlsx")
    with zipfile.ZipFile("empty.xlsx") as empty, zipfile.ZipFile("a.xlsx", "w") as book:
        for part in empty.namelist():
            xml = empty.read(part).decode().replace("<sheetData/>", "<sheetData></sheetData>")
            book.writestr(part, xml.replace("<sheetData>", f'<sheetData><row r="1">{cells}</row>'))
    with pytest.warns(UserWarning, match=r"row 1, column 3 is a formula .* \(1 in all\)"):
        assert read_documents(["a.xlsx"]) == "Sheet: Sheet\n\n2"


def test_a_workbook_costs_only_its_filled_cells():
    book = openpyxl.Workbook()
    for row in (1, 2, 900_000):
        book.active.cell(row, 1, "pot")
        book.active.cell(row, 16_384).number_format = "0.0%"
    book.active.cell(2, 16_000, "far")
    book.save("a.xlsx")
    assert office.sheets_of("a.xlsx", Path("a.xlsx").read_bytes()) == {
        "Sheet": {1: ["pot"], 2: ["pot", "far"], 900_000: ["pot"]}
    }


def read_drawn(*lines):
    """Reads a PDF that draws these lines, in which the letters A to D stand for Hebrew ones."""

    def dictionary(**entries):
        return DictionaryObject({NameObject(f"/{key}"): entry for key, entry in entries.items()})

    def stream(text):
        (content := StreamObject()).set_data(text.encode())
        return writer._add_object(content)

    writer = pypdf.PdfWriter()
    names = {"Type": "/Font", "Subtype": "/Type1", "BaseFont": "/Helvetica"}
    font = dictionary(
        ToUnicode=stream("1 beginbfrange\n<41> <44> <05D0>\nendbfrange"),
        **{key: NameObject(name) for key, name in names.items()},
    )
    drawn = " ".join(f"({line}) Tj 0 -14 Td" for line in lines)
    writer.add_blank_page(300, 300).update(
        dictionary(
            Resources=dictionary(Font=dictionary(F=font)),
            Contents=stream(f"BT /F 12 Tf 20 200 Td {drawn} ET"),
        )
    )
    writer.write("a.pdf")
    return read_documents(["a.pdf"])


def test_a_right_to_left_pdf_is_in_reading_order():
    assert read_drawn("DC 25 BA").split() == ["אב", "25", "גד"]


def test_a_pdfs_lines_end_plainly():
    assert read_drawn("one", "two well-", "known") == "one\ntwo well-known"
