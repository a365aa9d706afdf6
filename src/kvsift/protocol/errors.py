"""Errors in the shapes of OpenAI's and Anthropic's, and the status that each exception gets."""

import logging
from typing import Any

import torch

from kvsift.errors import KvsiftError
from kvsift.models.support import ContextError

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = _KINDS | {404: "not_found_error", 500: "api_error", 503: "overloaded_error"}
_PAST_THE_CONTEXT = "context_length_exceeded"


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        # Anthropic's errors have no code, so clients look for these words.
        opening = "prompt is too long: " if self.code == _PAST_THE_CONTEXT else ""
        error: dict[str, Any] = {"type": kind, "message": f"{opening}{self}"}
        if self.param == "thread":  # Anthropic's SDK then sends the whole history instead.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, torch.OutOfMemoryError):
        return ApiError(503, "The server ran out of memory on this request.", "out_of_memory")
    if isinstance(error, KvsiftError):
        code = _PAST_THE_CONTEXT if isinstance(error, ContextError) else None
        return ApiError(400, str(error), code)
    logging.getLogger("kvsift").error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")
