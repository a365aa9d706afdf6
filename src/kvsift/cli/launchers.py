"""`kvsift lm-eval` and `kvsift vllm serve`, which run another program with kvsift plugged in."""

import argparse
import json
import os
import sys
import tempfile
from typing import Annotated

import typer
from typer import Argument, Option

from kvsift.cli import options as shared
from kvsift.cli.terminal import say
from kvsift.errors import KvsiftError, require_extra

PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
"""Typer's settings for a command that hands the arguments it does not know to the other program."""
_POLICY_HELP = "With a budget, the default is auto. A request may name another."
_BUDGET_HELP = (
    "Tokens per KV head, or a fraction. Without one nothing is evicted, unless --policy or --hold "
    "is given. Those default to 1024."
)


def lm_eval(context: typer.Context) -> None:
    """Run lm-evaluation-harness, with `--model kvsift` among its model types."""
    require_extra("kvsift lm-eval", "lm-eval", "lm_eval", "accelerate")
    from lm_eval.__main__ import cli_evaluate

    import kvsift.harness  # noqa: F401

    sys.argv = ["kvsift lm-eval", *context.args]
    with shared.own_code_here():
        cli_evaluate()


def vllm_serve(
    context: typer.Context,
    model: Annotated[str, Argument(help="As for `vllm serve`.")],
    policy: Annotated[str | None, Option(help=_POLICY_HELP)] = None,
    budget: Annotated[str | None, Option(help=_BUDGET_HELP)] = None,
    hold: shared.Hold = False,
) -> None:
    """Run vLLM's server with eviction. Every other option is vLLM's own."""
    # vLLM's engine is another process, and its counters reach /metrics through this folder.
    with tempfile.TemporaryDirectory() as counters, shared.own_code_here():
        os.environ.setdefault("PROMETHEUS_MULTIPROC_DIR", counters)
        arguments = vllm_arguments(policy, budget, hold, context.args)
        from vllm.entrypoints.cli.main import main

        sys.argv = ["vllm", "serve", model, *arguments]
        main()


def vllm_arguments(
    policy: str | None, budget: str | None, hold: bool, extra: list[str]
) -> list[str]:
    """Returns the arguments of `vllm serve`: the user's `extra`, merged with the plugin's."""
    from kvsift.vllm import options
    from kvsift.vllm.settings import Settings

    ours = options(policy, budget=budget, hold=hold)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--additional-config", "--additional_config", type=json.loads, default={})
    parser.add_argument("--logits-processors", "--logits_processors", nargs="+", default=[])
    parser.add_argument("--worker-cls", "--worker_cls", "--scheduler-cls", "--scheduler_cls")
    theirs, rest = parser.parse_known_args(extra)
    if theirs.worker_cls:
        raise KvsiftError("kvsift sets --worker-cls and --scheduler-cls itself.")
    settings = Settings(**ours["additional_config"]["kvsift"])
    if settings.policy is not None:  # `options` has already warned if nothing will be evicted.
        say(settings.announcement())
    return [
        *rest,
        f"--worker-cls={ours['worker_cls']}",
        f"--scheduler-cls={ours['scheduler_cls']}",
        f"--additional-config={json.dumps(theirs.additional_config | ours['additional_config'])}",
        "--middleware=kvsift.vllm.repetition.Repeating",
        "--logits-processors",
        *theirs.logits_processors,
        *ours["logits_processors"],
    ]
