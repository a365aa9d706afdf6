"""Errors in the shape of OpenAI's, and the status that each exception gets."""

import logging

import torch

from kvsift.errors import KvsiftError
from kvsift.models.support import ContextError

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, torch.OutOfMemoryError):
        return ApiError(503, "The server ran out of memory on this request.", "out_of_memory")
    if isinstance(error, KvsiftError):
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        return ApiError(400, str(error), code)
    logging.getLogger("kvsift").error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")
