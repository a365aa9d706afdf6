"""Loads llama.cpp's C library, keeps its log, and carries exceptions across its callbacks.

Nothing here imports torch, so the process that tries a file first starts quickly.
"""

import ctypes
import signal
import threading
from collections import deque
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from types import FrameType
from typing import Any, Self

import llama_cpp
from llama_cpp._ggml import libggml

from kvsift.errors import KvsiftError
from kvsift.llama_cpp import VERSION

api: Any = llama_cpp.llama_cpp

_ERROR_LEVEL = 4
_errors: deque[str] = deque(maxlen=8)


def ggml(name: str, returns: Any, *arguments: Any) -> Any:
    """Declares a public function of ggml's, which llama-cpp-python does not."""
    # On Windows a library does not expose the functions of those that it links to.
    owner = libggml if hasattr(libggml, name) else ctypes.CDLL("ggml-base")
    return ctypes.CFUNCTYPE(returns, *arguments)((name, owner))


row_bytes = ggml("ggml_row_size", c_size_t, c_int, c_int64)
type_name = ggml("ggml_type_name", c_char_p, c_int)
_device_count = ggml("ggml_backend_dev_count", c_size_t)
_device = ggml("ggml_backend_dev_get", c_void_p, c_size_t)
_device_type = ggml("ggml_backend_dev_type", c_int, c_void_p)
_device_memory = ggml("ggml_backend_dev_memory", None, c_void_p, *[POINTER(c_size_t)] * 2)
_GPU_TYPES = 1, 2  # These are a dedicated GPU and an integrated one.


def free_gpu_bytes() -> int:
    """Returns the free memory of the GPUs that this build of llama.cpp can use."""
    free, total, result = c_size_t(), c_size_t(), 0
    for device in map(_device, range(_device_count())):
        if _device_type(device) in _GPU_TYPES:
            _device_memory(device, free, total)
            result += free.value
    return result


@api.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace"))


def logged_error() -> str:
    """Returns the first error that llama.cpp has logged in the latest `Guard`."""
    return without_function_name(_errors[0]) if _errors else "llama.cpp gave no reason"


def without_function_name(line: str) -> str:
    function, colon, reason = " ".join(line.split()).partition(": ")
    return (reason if colon else function).removeprefix("error loading model: ").rstrip(".")


class Guard:
    """Surrounds a C call that calls back into Python, and raises the first exception afterwards.

    ctypes swallows an exception in a callback, and llama.cpp then reports success with wrong
    logits. Python runs a signal's handler as a callback begins, before any `try` in it. So the
    handlers are wrapped too, and Ctrl-C is recorded like any other exception.
    """

    error: BaseException | None = None

    def __enter__(self) -> Self:
        _errors.clear()
        is_main = threading.current_thread() is threading.main_thread()
        handlers = {n: signal.getsignal(n) for n in signal.valid_signals()} if is_main else {}
        self._handlers = {n: handler for n, handler in handlers.items() if callable(handler)}
        for number, handler in self._handlers.items():
            signal.signal(number, partial(self._handle, handler))
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        # The error's traceback refers to this guard, so keeping it would make a cycle.
        error, self.error = self.error, None
        if error is not None:
            try:
                raise error
            finally:
                del error

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns the function's result, or None if it raises."""
        try:
            return function(*arguments)
        except BaseException as error:
            self.error = self.error or error
            return None

    def _handle(self, handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
        self.call(handler, number, frame)


def load_model(path: bytes, **options: Any) -> int | None:
    """Loads a model with these fields of `llama_model_params`. Returns None if that fails."""
    params = api.llama_model_default_params()
    for name, value in options.items():
        setattr(params, name, value)
    guard = Guard()
    goes_on = api.llama_progress_callback(lambda *_: guard.error is None)
    params.progress_callback = goes_on
    with guard:
        return api.llama_model_load_from_file(path, params)


if llama_cpp.__version__ != VERSION:
    raise KvsiftError(
        f"kvsift reads llama.cpp's private layouts, so it needs llama-cpp-python {VERSION}, not "
        f"{llama_cpp.__version__}. Install it with: pip install llama-cpp-python=={VERSION}"
    )
api.llama_log_set(_log, None)
api.llama_backend_init()
