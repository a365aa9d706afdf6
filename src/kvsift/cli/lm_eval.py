"""`kvsift lm-eval`"""

import sys

import typer

from kvsift.cli import options as shared
from kvsift.errors import require_extra

PASS_EVERYTHING_ON = {
    "allow_extra_args": True,
    "ignore_unknown_options": True,
    "help_option_names": [],
}


def lm_eval(context: typer.Context) -> None:
    """Run lm-evaluation-harness, with `--model kvsift` among its model types."""
    require_extra("kvsift lm-eval", "lm-eval", "lm_eval", "accelerate")
    from lm_eval.__main__ import cli_evaluate

    import kvsift.harness  # noqa: F401

    sys.argv = ["kvsift lm-eval", *context.args]
    with shared.scorers_here():
        cli_evaluate()
