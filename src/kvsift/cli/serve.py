"""Defines `kvsift serve`."""

import dataclasses
import ipaddress
import os
import socket
import warnings
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from kvsift.cli import options as shared
from kvsift.cli.terminal import say
from kvsift.errors import KvsiftError, require_extra
from kvsift.eviction.options import Budget, parse_size
from kvsift.io.sizes import size
from kvsift.io.text_files import read_text
from kvsift.repeat.methods import parse_method

if TYPE_CHECKING:
    from kvsift.engine.engine import Engine
    from kvsift.reader.plan import Plan

_CACHE_HELP = "All requests' keys and values together, as 2GiB. By default, half the free memory."
_REUSE_HELP = "Cut a document apart from its question, and keep it for the next."
_SHARE_HELP = "Check this share of answers, from 0 to 1, and count in /metrics those that differ."
_ORIGIN_HELP = "Let pages from this origin call the server. * is any. Repeat it for several."
_KEY_HELP = "Required of every request. Or set KVSIFT_API_KEY."
_LENGTH_HELP = "The longest answer. By default, as long as the context and the memory allow."
_FALLBACK_CACHE = 2**31  # This many bytes are used if the free memory cannot be measured.
_MAX_SHARE_OF_FREE = 0.8  # The pool is allocated at once, and prefill needs the other memory.


def serve(
    *,
    model: shared.Model,
    eviction: shared.Eviction,
    repeat: shared.Repeat = None,
    decoding: shared.Decoding,
    reuse: shared.Reuse = "wide",
    reuse_documents: Annotated[bool, Option("--reuse-documents", help=_REUSE_HELP)] = False,
    storing: shared.Storing,
    check_share: Annotated[float, Option(help=_SHARE_HELP)] = 0,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[str | None, Option(help=_KEY_HELP)] = None,
    allow_origin: Annotated[list[str] | None, Option(help=_ORIGIN_HELP)] = None,
    name: Annotated[str | None, Option(help="What requests call the model.")] = None,
    max_cache: Annotated[str | None, Option(help=_CACHE_HELP)] = None,
    max_budget: Annotated[str | None, Option(help="The most that a request may keep.")] = None,
    max_new_tokens: Annotated[int | None, Option(help=_LENGTH_HELP)] = None,
    max_batch: Annotated[int, Option(help="The most answers that are written at once.")] = 32,
    max_queue: Annotated[int, Option(help="The most that wait. Others get status 429.")] = 64,
    max_body: Annotated[str, Option(help="The largest request.")] = "2MiB",
    chat_template: shared.ChatTemplate = None,
    loading: shared.Loading,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    require_extra("kvsift serve", "serve", "fastapi", "uvicorn", "prometheus_client", "llguidance")
    template = None if chat_template is None else read_text(chat_template)
    # Typer takes an empty variable for an unset one, which would leave the server open.
    api_key = os.environ.get("KVSIFT_API_KEY") if api_key is None else api_key
    if api_key is not None and not (api_key and all("!" <= letter <= "~" for letter in api_key)):
        raise KvsiftError(
            "The API key, from --api-key or KVSIFT_API_KEY, must be ASCII with no spaces, and not "
            "empty."
        )

    from kvsift.cli import opening
    from kvsift.models.free_memory import free_bytes
    from kvsift.serve.app import HttpServer, Service
    from kvsift.serve.settings import Defaults, Limits

    stored = storing.open(plan := opening.plan_of(eviction, repeat))
    defaults = Defaults(
        plan=plan,
        repeat=parse_method(repeat or "none"),
        names_a_policy=eviction.policy is not None,
        reuse_documents=reuse_documents,
        reuse=reuse,
        check=stored.check,
        check_share=check_share,
    )
    limits = Limits(
        cache_bytes=_FALLBACK_CACHE if max_cache is None else parse_size("--max-cache", max_cache),
        budget=None if max_budget is None else Budget.parse(max_budget),
        new_tokens=max_new_tokens,
        batch=max_batch,
        queue=max_queue,
        body_bytes=parse_size("--max-body", max_body),
    )
    with _listening(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            warnings.warn(
                f"Anyone who reaches {address} can use the model. Set --api-key.", stacklevel=1
            )
        checkpoint, options = loading.open(defaults.plan.evicts, template), decoding.options()
        loaded = opening.load(checkpoint, defaults.plan)
        engine = loaded.engine(defaults.plan.policy, defaults.plan.evicts, options)
        if free := free_bytes(loaded.device):
            cache = (
                min(limits.cache_bytes, int(_MAX_SHARE_OF_FREE * free)) if max_cache else free // 2
            )
            limits = dataclasses.replace(limits, cache_bytes=cache)
        if engine.needs_warm_up:
            say("Preparing the decode step for each size of batch")
        service = Service(name or model, loaded, engine, defaults, limits, stored.store)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        say(_what_is_kept(defaults.plan, engine, eviction.policy, repeat))
        say(f"Serving {name or model} at {url} with {size(limits.cache_bytes)} for caches.")
        HttpServer(service, api_key, allow_origin or ()).run([listener])


def _what_is_kept(
    plan: "Plan", engine: "Engine[Any]", policy: str | None, repeat: str | None
) -> str:
    """Returns the line that names the server's policy and budget."""
    from kvsift.engine.full_cache import what_a_budget_saves
    from kvsift.eviction.policy import DEFAULT_POLICY

    if plan.policy.scorer is not None:
        return f"The policy is {policy or DEFAULT_POLICY}, with a budget of {plan.policy.budget}."
    if plan.method.evicts:
        return (
            f"The policy is full, with no budget. The repetition {repeat} evicts by its own rule."
        )
    if plan.policy.is_unasked and engine.capabilities.cuts:
        return f"The policy is full. {what_a_budget_saves(engine)}"
    return "The policy is full, with no budget, so nothing is evicted."


def _listening(host: str, port: int) -> socket.socket:
    """Opens the socket. This comes before the weights load, so a taken port fails at once."""
    if not host:
        raise KvsiftError("--host is empty. For every interface, say 0.0.0.0.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise KvsiftError(f"Cannot listen on {host}, port {port}: {reason}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Tokens are sent one by one.
    return listener
