"""Decide which tokens deserve KV-cache memory.

The public interface is the names in `__init__.pyi`, and the submodules `harness` and `vllm`.
"""

import ast
from importlib import import_module, resources
from typing import Any

_MODULE_OF = {
    alias.name: statement.module
    for statement in ast.parse((resources.files(__name__) / "__init__.pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom) and statement.module
    for alias in statement.names
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    # A name is imported on first use, so that `kvsift --help` does not wait for torch.
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'kvsift' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
