"""`kvsift report`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvsift.cli.terminal import aligned, inert, say, write
from kvsift.errors import require_extra

Baseline = Annotated[str, Option(help="The setting that differences are from, as tables name it.")]
Tolerance = Annotated[float, Option(help="The points of score that a smaller cache may lose.")]
DEFAULT_TOLERANCE = 2.0


def require_eval_extra(command: str) -> None:
    require_extra(f"kvsift {command}", "eval", "matplotlib", "scipy", "rouge", "wonderwords")


def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder that kvsift eval wrote.")],
    baseline: Baseline = "full",
    tolerance: Tolerance = DEFAULT_TOLERANCE,
) -> None:
    """Print a run's tables, and write its page and CSV again. It needs no model."""
    require_eval_extra("report")
    from kvsift.evaluate.folder import EXAMPLES, PAGE, RESULTS, RunFolder
    from kvsift.report import tables
    from kvsift.report.run_page import write_report
    from kvsift.report.summary import Summary

    folder = RunFolder(run)
    summary = Summary(folder, baseline, tolerance)
    shown = [*tables.score_tables(summary), *filter(None, [tables.timing_table(summary)])]
    laid_out = (f"{table.title}\n{aligned([table.header, *table.rows])}" for table in shown)
    parts = [tables.conditions(summary), *laid_out, "\n".join(tables.findings(summary))]
    write(inert("\n\n".join(filter(None, parts))) + "\n")
    write_report(summary, folder)
    say(f"Wrote {run / PAGE}, {RESULTS} and {EXAMPLES}")
