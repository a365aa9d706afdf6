"""Writes the commands' results, messages and progress bars."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from kvsift.io.sizes import size

if TYPE_CHECKING:
    from kvsift.engine.model import Model
    from kvsift.engine.verifier import Check

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 30
_reasoning_line_is_open = False


def inert(text: str) -> str:
    """Escapes control characters, which a model may echo and a terminal would obey."""
    return _CONTROLS.sub(lambda control: repr(control[0])[1:-1], text)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Returns a table with its first column aligned left, and the others right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
    return "\n".join(map(str.rstrip, lines))


def kept(tokens: float, total: int, cache_bytes: int, full_cache_bytes: int) -> str:
    """Returns the line that says how much of a prompt's cache was kept."""
    if cache_bytes == full_cache_bytes:
        return f"Kept all {total:,} tokens: {size(cache_bytes)} of cache."
    return (
        f"Kept {tokens:,.0f} of {total:,} tokens: {size(cache_bytes)} of cache, "
        f"against {size(full_cache_bytes)} in full."
    )


def verdict(check: "Check") -> str:
    """Returns the line that says whether the full cache gives the same answer."""
    if check.same:
        repairs = f", which replaced {check.repairs:,} of the drafted tokens" * bool(check.repairs)
        return f"Checked: this is the answer of the full cache{repairs}."
    return (
        f"Checked: the full cache answers otherwise. After {check.position:,} tokens it writes "
        f"{check.full_token!r}, not {check.token!r}. For its answer, use --check exact."
    )


def _end_reasoning_line() -> None:
    global _reasoning_line_is_open
    if _reasoning_line_is_open:
        _reasoning_line_is_open = False
        print(file=sys.stderr, flush=True)


def write_reasoning(piece: str) -> None:
    """Streams a piece of the model's reasoning to standard error."""
    global _reasoning_line_is_open
    _reasoning_line_is_open = True
    print(inert(piece), end="", file=sys.stderr, flush=True)


def say(message: str) -> None:
    """Prints one line on standard error."""
    _end_reasoning_line()
    print(inert(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def write(text: str, exact: bool = False) -> None:
    """Writes to standard output. With `exact`, a pipe gets the text unchanged, as UTF-8."""
    _end_reasoning_line()
    encoding = sys.stdout.encoding or "utf-8"
    if sys.stdout.isatty():
        text = inert(text) + "\n" * (exact and not text.endswith("\n"))
    elif exact:
        sys.stdout.buffer.write(text.encode(errors="replace"))
        text = ""
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


@contextmanager
def prefill_progress(label: str, model: "Model", passes: int, tokens: int) -> Iterator[None]:
    """Shows a bar on a terminal, which disappears when it is full."""
    if not sys.stderr.isatty():
        say(label)
        yield
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label)
    with ExitStack() as showing:

        def advance(amount: int) -> None:
            bar.advance(task, amount)
            if bar.finished:
                showing.close()

        if total := showing.enter_context(model.counting_work(advance, passes, tokens)):
            bar.update(task, total=total)
            showing.enter_context(bar)
        yield


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yields `show(label, done, total)`, which draws bars on a terminal, or else logs lines."""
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
        since, first = began.setdefault(label, (now, done))
        last_line, left = now, ""
        if first < done < total:
            left = f", about {(now - since) * (total - done) / (done - first) / 60:.1f} min left"
        say(f"{label}: {done:,} of {total:,}{left}")

    yield log
