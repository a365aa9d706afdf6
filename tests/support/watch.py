"""Looking at what torch really does, not at what kvsift reports."""

import gc
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvsift.models.runner import ModelRunner


class Operations(TorchDispatchMode):
    """Records each operator's name, and the largest storage that any of them returns."""

    def __init__(self):
        super().__init__()
        self.names, self.dtypes = set(), set()
        self.largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.names.add(operator.__name__.split(".")[0])
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self.dtypes.add(leaf.dtype)
                self.largest = max(self.largest, leaf.untyped_storage().nbytes())
        return result


def float_bytes_reachable_from(root):
    """The floating-point storage that `root` keeps alive, models aside."""
    storages, seen, waiting = {}, set(), [root]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(
            item, torch.nn.Module | ModelRunner | type | types.ModuleType | types.FunctionType
        ):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            if item.is_floating_point():
                storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        else:
            waiting += gc.get_referents(item)
    return sum(storages.values())


def fingerprint(model):
    """Every attribute of every module, and the attention setting."""
    attributes = [{name: id(value) for name, value in vars(m).items()} for m in model.modules()]
    return attributes, model.config._attn_implementation
