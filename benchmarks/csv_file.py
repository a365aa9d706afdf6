"""Writes the CSV files of results that are kept with the project."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from kvsift.io.disk import require_folder, write_atomically


def write_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *rows])
    require_folder(path.parent)
    write_atomically(path, text.getvalue().encode())
