"""Reports why the Hugging Face Hub withheld a model, a gate or a dataset."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import hf_raise_for_status

from kvsift.errors import KvsiftError, first_line

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_ADVICE = {
    401: f"Check the name, and your token: {_LOG_IN}.",
    403: "Check your token's permissions.",
    429: "Try again later, or set HF_HUB_OFFLINE=1 to use what is already downloaded.",
}


@contextmanager
def failing_as(failure: str, is_local: bool = False) -> Iterator[None]:
    """Turns any error in the block into one line: `failure`, and then the Hub's own reason.

    transformers and datasets often drop the Hub's answer and report a missing file, so this
    watches the HTTP responses, unless `is_local` says that the block reads only local files.
    """
    refusals: dict[str, HfHubHTTPError] = {}

    def watch(response: Any) -> None:
        refusals.pop(str(response.url), None)  # A retry supersedes an earlier refusal.
        # Loaders ask for many optional files, so a 404 explains nothing unless it is raised.
        if response.is_error and response.status_code != 404:
            try:
                hf_raise_for_status(response)
            except HfHubHTTPError as refusal:
                refusals[str(response.url)] = refusal
                if response.status_code == 429:  # The client may now wait for minutes.
                    warnings.warn(_answer(refusal), stacklevel=1)

    hooks: list[Any] = [watch]
    try:
        if not (is_local or huggingface_hub.is_offline_mode()):
            session: Any = huggingface_hub.get_session()
            hooks = session.event_hooks["response"]
            hooks.append(watch)
        yield
    except Exception as error:  # The Hub, JSON, safetensors and torch each raise their own.
        raise KvsiftError(f"{failure}: {_reason(error, list(refusals.values()))}") from error
    finally:
        hooks.remove(watch)


def _reason(error: Exception, refusals: list[HfHubHTTPError]) -> str:
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__) is not None and cause not in causes:
        causes.append(cause)
    if raised := [cause for cause in causes if isinstance(cause, HfHubHTTPError)]:
        return _answer(raised[0])
    if refusals:
        return f"{_answer(refusals[-1])} (The loader said: {first_line(error).rstrip(': ')})"
    if not any(isinstance(cause, LocalEntryNotFoundError) for cause in causes):
        return first_line(error)
    if huggingface_hub.is_offline_mode():
        return "it is not on this machine, and HF_HUB_OFFLINE has set offline mode."
    return f"it is not on this machine, and the Hub did not answer: {first_line(causes[-1])}"


def _answer(refusal: HfHubHTTPError) -> str:
    response = refusal.response
    reason = " ".join((refusal.server_message or response.reason_phrase).split()).rstrip(".")
    advice = _ADVICE.get(response.status_code, "")
    if isinstance(refusal, GatedRepoError):
        advice = f"Ask for access on its page on the Hub, then {_LOG_IN}."
    # Only a 404 is about one file or revision, and not about the whole repository.
    about = f" for {response.url.path}" if response.status_code == 404 else ""
    return f"The Hub answered {response.status_code}{about}: {reason}. {advice}".rstrip()


def log_only_waits() -> None:
    """Silences the Hub's client, except for its lines on why it retries and how long it waits."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    requests = logging.getLogger("huggingface_hub.utils._http")
    requests.setLevel(logging.WARNING)
    requests.addFilter(_is_about_a_retry)


def _is_about_a_retry(record: logging.LogRecord) -> bool:
    return bool(re.search(r"thrown while requesting|\[Retry ", record.getMessage()))
