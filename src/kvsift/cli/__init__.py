"""The `kvsift` command. Nothing here imports torch until a command has work to do."""

import io
import logging
import os
import sys
import warnings
from importlib.metadata import version
from typing import Annotated, Any

import typer

from kvsift.cli import gate
from kvsift.cli.ask import ask
from kvsift.cli.chat import chat
from kvsift.cli.compress import compress
from kvsift.cli.evaluate import evaluate, report
from kvsift.cli.explain import explain
from kvsift.cli.groups import expand_groups
from kvsift.cli.launchers import PASS_ON, lm_eval, vllm_serve
from kvsift.cli.plan import plan
from kvsift.cli.repeat import repeat
from kvsift.cli.serve import serve
from kvsift.cli.store import store
from kvsift.cli.terminal import say
from kvsift.cli.tune import tune
from kvsift.errors import KvsiftError
from kvsift.io.disk import cache_folder

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (ask, compress, chat, serve, store, tune, plan, repeat, evaluate, report, explain):
    app.command("eval" if _command is evaluate else None)(expand_groups(_command))
app.command("lm-eval", context_settings=PASS_ON | {"help_option_names": []})(lm_eval)
_GATE_HELP = "Train and inspect the gates of partrep and hunch."
_gates = typer.Typer(help=_GATE_HELP, rich_markup_mode=None)
_gates.command()(expand_groups(gate.train))
_gates.command("show")(gate.show_gate)
app.add_typer(_gates, name="gate")
_vllm = typer.Typer(help="Evict inside vLLM.", rich_markup_mode=None, no_args_is_help=True)
_vllm.command("serve", context_settings=PASS_ON)(vllm_serve)
app.add_typer(_vllm, name="vllm")


@app.callback(invoke_without_command=True)
def _before_any_command(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run transformers models and GGUF files on long prompts, from a small KV cache."""
    if show_version or context.invoked_subcommand is None:
        print(version("kvsift") if show_version else context.get_help())
        raise typer.Exit


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"warning: {message}")


class _SayOnce(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            say(message)


def main() -> None:
    # By default torch keeps compiled code in the temporary folder, which a restart empties.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled"))
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler announces each start and stop.
    warnings.showwarning = _show_warning
    # The library chooses a gate only once the weights load, and logs which one it chose.
    gate_log, handler = logging.getLogger("kvsift.gates"), _SayOnce()
    gate_log.setLevel(logging.INFO)
    gate_log.propagate = False
    gate_log.addHandler(handler)
    try:
        status = app(prog_name="kvsift", standalone_mode=False)
    except KvsiftError as error:
        say(f"error: {error}")
        status = 1
    except OSError as error:
        say(
            f"error: {error.strerror or error}" + (f": {error.filename}" if error.filename else ".")
        )
        status = 1
        sys.stdout = io.StringIO()  # Otherwise Python retries the failed write at exit.
    except (typer.Abort, KeyboardInterrupt):
        status = 130
    except Exception as error:
        # Some versions of typer hide click's classes, so a usage error is found by duck typing.
        if not hasattr(error, "format_message"):
            raise
        say(f"error: {error.format_message()}")
        status = 2
    finally:
        gate_log.removeHandler(handler)
    sys.exit(status)
