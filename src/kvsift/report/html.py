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
}

Plots = dict[str, str]
"""Maps each plot's title to its image, as a data URL."""


@contextmanager
def drawing(plots: Plots, title: str, width: float, height: float) -> Iterator[Figure]:
    """Yields a figure, then adds it to `plots` as an image, so that no script in it can run."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # The font may lack a label's glyph.
        figure, image = Figure((width, height)), io.BytesIO()
        yield figure
        figure.savefig(image, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    encoded = base64.b64encode(image.getvalue()).decode()
    plots[title] = f"data:image/svg+xml;base64,{encoded}"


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
