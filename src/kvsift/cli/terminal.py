"""What the commands write."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from kvsift.io.sizes import size

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 30


def inert(text: str) -> str:
    """A document can make a model echo escape codes, which a terminal would obey."""
    return _CONTROLS.sub(lambda control: repr(control[0])[1:-1], text)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first column is names, and the others figures."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
    return "\n".join(map(str.rstrip, lines))


def kept(tokens: float, seen: int, cache_bytes: int, full_cache_bytes: int) -> str:
    """Returns the line that says how much of a prompt's cache was kept."""
    if cache_bytes == full_cache_bytes:
        return f"Kept all {seen:,} tokens: {size(cache_bytes)} of cache."
    return (
        f"Kept {tokens:,.0f} of {seen:,} tokens: {size(cache_bytes)} of cache, "
        f"against {size(full_cache_bytes)} in full."
    )


@dataclass
class _Reasoning:
    is_open: bool = False

    def end_its_line(self) -> None:
        if self.is_open:
            self.is_open = False
            print(file=sys.stderr, flush=True)


_reasoning = _Reasoning()


def aside(piece: str) -> None:
    """Part of a model's reasoning, on standard error."""
    _reasoning.is_open = True
    print(inert(piece), end="", file=sys.stderr, flush=True)


def say(message: str) -> None:
    """One line on standard error."""
    _reasoning.end_its_line()
    print(inert(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def write(text: str, exact: bool = False) -> None:
    """Part of the result, on standard output. `exact` text goes to a pipe as UTF-8, unchanged."""
    _reasoning.end_its_line()
    encoding = sys.stdout.encoding or "utf-8"
    if sys.stdout.isatty():
        text = inert(text) + "\n" * (exact and not text.endswith("\n"))
    elif exact:
        sys.stdout.buffer.write(text.encode(errors="replace"))
        text = ""
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


@contextmanager
def layer_progress(label: str, layers: Sequence[Any], calls: int) -> Iterator[None]:
    """On a terminal, a bar that fills as the prompt passes the layers and then disappears."""
    if not (sys.stderr.isatty() and layers):
        say(label)
        yield
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=calls * len(layers))
    with ExitStack() as showing:

        def advance(*_: Any) -> None:
            bar.advance(task)
            if bar.finished:
                showing.close()

        showing.enter_context(bar)
        for layer in layers:
            showing.enter_context(layer.register_forward_pre_hook(advance))
        yield


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Gives `show(label, done, total)`: bars on a terminal, and a line now and then in a log."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        # Updates can be minutes apart, and the default period would never give an estimate.
        with Progress(*columns, console=Console(stderr=True), speed_estimate_period=3600) as bars:

            def draw(label: str, done: int, total: int) -> None:
                if not bars.tasks or bars.tasks[-1].description != label:
                    bars.add_task(label, total=total, completed=done)
                bars.update(bars.tasks[-1].id, completed=done, total=total)

            yield draw
        return
    began: dict[str, tuple[float, int]] = {}
    last_line = 0.0

    def log(label: str, done: int, total: int) -> None:
        nonlocal last_line
        now = time.monotonic()
        if label in began and done < total and now - last_line < _SECONDS_BETWEEN_LINES:
            return
        (since, first), last_line, left = began.setdefault(label, (now, done)), now, ""
        if first < done < total:
            left = f", about {(now - since) * (total - done) / (done - first) / 60:.1f} min left"
        say(f"{label}: {done:,} of {total:,}{left}")

    yield log
