"""CUDA graphs without a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvsift.attention.backend import AttentionBackend
from kvsift.attention.cpp_backend import CppBackend


class Tape(TorchDispatchMode):
    """Like a graph, it replays operators on the very same memory, and none of the Python."""

    latest = None

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            again = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                old.copy_(new)


class TapeRecorder:
    captures = 0

    def __init__(self, device):
        pass

    def record(self, run):
        TapeRecorder.captures += 1
        with Tape() as tape:
            Tape.latest, output = tape, run()
        Tape.latest = None
        return lambda: (tape.replay(), output)[1]


class TapedBackend(AttentionBackend):
    """The C++ kernel reads the block tables as Triton's does: by their addresses alone."""

    capturable = True

    def decode(self, query, key, value, params, metadata, layer):
        call = query, key, value, params, metadata, layer
        with torch.utils._python_dispatch._disable_current_modes():
            output = CppBackend().decode(*call)
        if Tape.latest is not None:
            metadata.caches = None
            Tape.latest.calls.append((CppBackend().decode, call, {}, output))
        return output
