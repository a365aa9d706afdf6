"""Defines `kvsift compress`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvsift.cli import options as shared
from kvsift.cli.terminal import kept, say
from kvsift.errors import KvsiftError
from kvsift.io.documents import SAVED_SUFFIX, read_documents
from kvsift.io.sizes import size

_OUTPUT_HELP = f"By default, the first file's name with {SAVED_SUFFIX} for its suffix."
_REPEAT_HELP = "The partrep that questions will use, so that its scores are saved too."


def compress(
    files: Annotated[list[str], Argument(metavar="FILE", help=shared.FILES_HELP)],
    *,
    model: shared.Model,
    output: Annotated[Path | None, Option("--output", "-o", help=_OUTPUT_HELP)] = None,
    eviction: shared.Eviction,
    repeat: Annotated[str | None, Option(help=_REPEAT_HELP)] = None,
    loading: shared.Loading,
) -> None:
    """Read files once, and save their cache for ask and chat."""
    text = read_documents(files)
    if output is None and files[0] == "-":
        raise KvsiftError("Standard input has no name to save under. Give --output.")
    sources = [Path(os.path.abspath(file)).name for file in files]

    from kvsift.cli.opening import document_of, plan_of
    from kvsift.reader.saved import require_writable, write_document
    from kvsift.reader.storing import StoreSettings

    if output is None:
        output = _default_output(files[0])
        _require_same_sources(output, sources, text)
    require_writable(output)
    plan, checkpoint = plan_of(eviction, repeat), loading.open(evicts=True)
    document = document_of(text, plan, checkpoint, storing=StoreSettings.of(store=False))
    origin = {
        "model": _absolute_if_local(checkpoint.name),
        "revision": checkpoint.commit or checkpoint.revision,
        "adapter": _absolute_if_local(checkpoint.adapter),
        "quantize": checkpoint.quantize,
    }
    write_document(document, output, origin, sources)
    stats = document.pipeline.engine.stats([document.sequence])
    say(kept(stats.kept_tokens[0], stats.seen_tokens[0], stats.cache_bytes, stats.full_cache_bytes))
    say(f"Wrote {output} ({size(output.stat().st_size)})")


def _absolute_if_local(name: str | None) -> str | None:
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def _default_output(file: str) -> Path:
    path = Path(file)
    if path.name in ("", ".."):
        path = path.resolve()
    if not path.name:
        raise KvsiftError(f"{file} has no name to save under. Give --output.")
    return path.with_suffix(SAVED_SUFFIX)


def _require_same_sources(output: Path, sources: list[str], text: str) -> None:
    """Refuses to replace a document made from other files: a.md and a.txt share a default name."""
    from kvsift.reader.saved import DOCUMENT, Saved

    if not DOCUMENT.holds(output):
        return
    origin = "another text"
    with suppress(KvsiftError):  # An unreadable document may be from other files too.
        earlier = Saved(output)
        if earlier.sources == sources or (earlier.sources is None and earlier.text == text):
            return
        origin = ", ".join(earlier.sources or [origin])
    raise KvsiftError(
        f"{output} exists, and was made from {origin}. Choose another --output, or name this "
        "one to replace it."
    )
