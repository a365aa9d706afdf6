"""Controls the OpenMP threads that torch, kvsift's kernels and llama.cpp share."""

import ctypes

import torch

_SOFT_PAUSE = 1


def release_threads() -> None:
    """Ends the calling thread's OpenMP workers. Its next parallel work would start new ones.

    A thread calls this when it hands the model to another. GCC's OpenMP counts idle workers too.
    When they outnumber the CPUs, the busy ones sleep at each of a decode step's many barriers.
    """
    linked = ctypes.CDLL(torch._C.__file__)  # noqa: SLF001 - it links to the OpenMP that is in use.
    if pause := getattr(linked, "omp_pause_resource_all", None):
        pause(_SOFT_PAUSE)
