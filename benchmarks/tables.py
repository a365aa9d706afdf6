"""Figures as Markdown."""

from statistics import median

Series = dict[int, float]  # By round.


def spread(series: Series, digits: int) -> str:
    if not series:
        return ""
    low, middle, high = (pick(series.values()) for pick in (min, median, max))
    if len(series) == 1:
        return f"{middle:.{digits}f}"
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
