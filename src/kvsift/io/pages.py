"""Extracts the text of PDF files and web pages."""

import io
import logging
import warnings
from contextlib import suppress
from typing import Any

from kvsift.errors import KvsiftError, first_line, require_extra

HTML_MODULES = ("turbohtml", "html_to_markdown", "mathml_to_latex")
_NOT_TEXT = "script, style, noscript, template, svg, img, iframe, video, audio, [hidden]"


def pdf_text(name: str, data: bytes) -> str:
    require_extra(f"{name} is a PDF, which", "documents", "pypdfium2", "pypdf")
    import pypdf
    import pypdfium2

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # It reports each flaw that it mends.
    try:
        with pypdfium2.PdfDocument(data) as pdf:
            texts = [page.get_textpage().get_text_range(errors="replace") for page in pdf]
        forms = map(_form_values, pypdf.PdfReader(io.BytesIO(data)).pages)
        pages = [f"{text}\n{next(forms, '')}".strip() for text in texts]
    except Exception as error:  # A damaged file can raise anything.
        if getattr(error, "err_code", None) == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise KvsiftError(f"{name} needs a password. Save a copy without one.") from None
        raise KvsiftError(f"Cannot read {name} as a PDF: {first_line(error)}") from error
    if not any(pages):
        raise KvsiftError(f"{name} holds no text. If it is a scan, run OCR on it first.")
    if blank := pages.count(""):
        warnings.warn(f"{blank} of the {len(pages)} pages of {name} hold no text.", stacklevel=2)
    # PDFium joins a word that is split between two lines, with U+FFFE for its hyphen.
    return "\n\n".join(filter(None, pages)).replace("\r\n", "\n").replace("\ufffe", "-")


def _form_values(page: Any) -> str:
    """Returns a line for each filled field of a pypdf page. PDFium's text leaves these out."""
    values = {}
    for field in filter(None, (entry.get_object() for entry in page.annotations or ())):
        if value := field.get_inherited("/V"):
            items = value if isinstance(value, list) else [value]
            shown = (item[1:] if type(item).__name__ == "NameObject" else item for item in items)
            label = field.get_inherited("/TU") or field.get_inherited("/T")
            values[label] = "signed" if isinstance(value, dict) else ", ".join(map(str, shown))
    return "\n".join(f"{label}: {value}" for label, value in values.items())


def html_text(name: str, markup: str) -> str:
    """Returns the page as Markdown. It is first parsed as in a browser, which bounds its depth."""
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert
    from mathml_to_latex.converter import MathMLToLaTeX
    from turbohtml import parse
    from turbohtml.build import E

    page = parse(markup).remove(_NOT_TEXT).strip_tags("a, abbr, head, title")
    for formula in page.select("math"):
        latex = ""
        with suppress(Exception):  # A formula that cannot be converted stays as MathML.
            latex = MathMLToLaTeX().convert(f"<math>{formula.inner_xml}</math>")
        formula.replace_with(E.span(f"${latex}$" if latex else formula.html))
    for item in reversed(page.select("ol > li[value]")):  # The converter heeds only `start`.
        if (numbered := item.parent) is not None:
            numbered.insert_after(E.ol({"start": item.attr("value")}, item, *item.next_siblings))
    options = ConversionOptions(
        sup_symbol="^",
        sub_symbol="~",
        compact_tables=True,
        hidden_content="all",
        include_blockquote_citations=False,
        preprocessing=PreprocessingOptions(enabled=False),  # It would drop menus and forms.
    )
    if not (text := (convert(page.html, options).content or "").strip()):
        raise KvsiftError(f"{name} holds no text. If scripts write it, save it from a browser.")
    return text
