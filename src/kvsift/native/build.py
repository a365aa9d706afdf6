"""Builds C++ kernels with the machine's compiler, caches them on disk, and calls them."""

import ctypes
import hashlib
import os
import platform
import shutil
import struct
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from kvsift.errors import first_line
from kvsift.io.disk import cache_folder

BuiltT = TypeVar("BuiltT")

_FLAGS = ["-O3", "-std=c++17", "-fopenmp", "-shared", "-fPIC"]
# -march=native would be unsafe, since machines of several kinds may share one home folder.
_VECTOR_FLAGS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mavx512vl", "-mfma"]}
_HEADER = "vectors.h"
_DIGEST_BYTES = hashlib.sha256().digest_size


def compiler() -> str | None:
    """Returns the C++ compiler's path. Only on Linux can kernels share torch's OpenMP threads."""
    return shutil.which(os.environ.get("CXX", "c++")) if sys.platform == "linux" else None


def library(name: str, constants: Mapping[str, object]) -> ctypes.CDLL:
    """Loads the source file `name`, building it first unless the cache has an intact build."""
    source = "".join(f"#define {constant} {value}\n" for constant, value in constants.items())
    code, header = (files("kvsift.native").joinpath(n).read_text("utf-8") for n in (name, _HEADER))
    source += code.replace(f'#include "{_HEADER}"', header)  # The cache's key then covers it too.
    flags = _FLAGS + _VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    key = repr((source, flags, platform.machine(), platform.libc_ver()))
    path = cache_folder() / "kernels" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    # Loading a damaged library can kill the process, so each file ends with its own checksum.
    stored = path.read_bytes() if path.exists() else b""
    if hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() != stored[-_DIGEST_BYTES:]:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            command = [compiler() or "c++", *flags, "-xc++", "-", "-o", str(draft)]
            process = subprocess.run(command, input=source, capture_output=True, text=True)
            if status := process.returncode:
                raise RuntimeError(process.stderr or f"{command[0]} ended with {status}")
            built = draft.read_bytes()
            draft.write_bytes(built + hashlib.sha256(built).digest())
            draft.replace(path)
    return ctypes.CDLL(str(path))


def checked(
    build: Callable[[], BuiltT], agrees: Callable[[BuiltT], bool], fallback: str
) -> BuiltT | None:
    """Builds kernels. Returns None, with a warning, if that fails or they disagree with torch."""
    try:
        built = build()
    except (OSError, RuntimeError) as error:
        cause = first_line(error)
    else:
        if agrees(built):
            return built
        cause = "their results differ from torch's"
    warnings.warn(f"{fallback} without C++ kernels, which is slower: {cause}", stacklevel=3)
    return None


class _Recording(threading.local):
    tape: Callable[[Any, bytes, object], None] | None = None
    """While a tape records, it gets each kernel call's function, packed arguments and tensors."""


recording = _Recording()


class Kernel:
    """A C function that takes one struct: contiguous tensors' pointers, then ints, then floats."""

    def __init__(self, function: Any, pointers: int, integers: int, floats: int = 0) -> None:
        function.restype = None
        self._function = function
        self._pack = struct.Struct(f"{pointers}P{integers}i{floats}f0P").pack

    def __call__(self, tensors: tuple[Tensor | None, ...], *numbers: float) -> None:
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        arguments = self._pack(*pointers, *numbers)
        self._function(arguments)
        if recording.tape is not None:
            recording.tape(self._function, arguments, tensors)
