"""Renders self-contained pages, in which whatever a user or a model wrote is escaped."""

import base64
import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Otherwise a dollar sign in a label would begin a formula.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "svg.hashsalt": "kvsift",
    "pdf.fonttype": 42,  # Many publishers refuse matplotlib's default, Type 3.
}
_NO_CREATOR = {"Creator": None}


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # The font may lack a label's glyph.
        yield


class Plot:
    def __init__(self, figure: Figure) -> None:
        self._figure = figure
        self.svg = self._saved("svg", Date=None)
        figure.set_layout_engine("none")  # Another format need not work out the layout again.

    @property
    def pdf(self) -> bytes:
        return self._saved("pdf", CreationDate=None)

    @property
    def data_url(self) -> str:
        """The plot as an image for a page, in which no script can run."""
        return f"data:image/svg+xml;base64,{base64.b64encode(self.svg).decode()}"

    def _saved(self, format: str, **metadata: None) -> bytes:
        image = io.BytesIO()
        with _styled():
            self._figure.savefig(image, format=format, dpi=150, metadata=metadata | _NO_CREATOR)
        return image.getvalue()


Plots = dict[str, Plot]
"""Maps each plot's title to the plot."""


@contextmanager
def drawing(plots: Plots, title: str, width: float, height: float) -> Iterator[Figure]:
    """Yields a figure, and then adds it to `plots`."""
    with _styled():
        yield (figure := Figure((width, height)))
    plots[title] = Plot(figure)


def page(name: str, script: str | None = None, **content: Any) -> bytes:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("kvsift.report", "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    code = files("kvsift.report").joinpath("pages", script).read_text("utf-8") if script else ""
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    rendered = pages.get_template(name).render(content, script=code, script_digest=digest)
    return rendered.encode(errors="replace")
