"""Building a C++ kernel with the machine's own compiler, once."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvsift.io.disk import cache_folder
from kvsift.native.tape import recording

_FLAGS = ["-O3", "-std=c++17", "-fopenmp", "-shared", "-fPIC"]
# Not -march=native, since machines of several kinds may share one home folder.
_VECTOR_FLAGS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mavx512vl", "-mfma"]}


def compiler() -> str | None:
    """Only on Linux, where it shares torch's OpenMP threads."""
    return shutil.which(os.environ.get("CXX", "c++")) if sys.platform == "linux" else None


def library(name: str, constants: dict[str, object]) -> ctypes.CDLL:
    source = "".join(f"#define {constant} {value}\n" for constant, value in constants.items())
    source += files("kvsift.native").joinpath(name).read_text("utf-8")
    flags = _FLAGS + _VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    key = repr((source, flags, platform.machine(), platform.libc_ver()))
    path = cache_folder() / "kernels" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            command = [compiler() or "c++", *flags, "-xc++", "-", "-o", str(draft)]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(done.stderr or f"{command[0]} ended with {done.returncode}")
            draft.replace(path)
    return ctypes.CDLL(str(path))


class Kernel:
    """A C function. Tensors are passed as pointers, so they must be contiguous."""

    def __init__(self, function: Any, pointers: int, integers: int, floats: int = 0) -> None:
        kinds: list[Any] = [ctypes.c_void_p] * pointers + [ctypes.c_int] * integers
        function.argtypes, function.restype = kinds + [ctypes.c_float] * floats, None
        self._function = function

    def __call__(self, tensors: tuple[Tensor | None, ...], *numbers: float) -> None:
        pointers = [None if own is None else own.data_ptr() for own in tensors]
        self._function(*pointers, *numbers)
        if recording.tape is not None:
            recording.tape.add(partial(self._function, *pointers, *numbers), tensors)
