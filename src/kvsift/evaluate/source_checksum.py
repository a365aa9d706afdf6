"""Checksums the code of a user's scorer, refinement or selector, so that a run notices edits."""

import ast
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from importlib.metadata import packages_distributions
from itertools import accumulate
from pathlib import Path

from kvsift.io import own_code


def source_checksum(text: str) -> str | None:
    """Returns a checksum of the modules that a policy or selector names, or None if it has none.

    They must have been imported. What they import counts too, unless it is another installed
    package.
    """
    paths = {n: path for kind in own_code.KINDS for n, path in own_code.installed(kind).items()}
    names = [name.strip() for name in re.sub(r"\(.*?\)", "", text).split(":")]
    names = [paths.get(name, name).partition(":")[0] for name in names]
    pending = [module for name in names for module in _with_parents(name) if _file_of(module)]
    if not pending:
        return None
    libraries = packages_distributions().keys() - {name.partition(".")[0] for name in pending}
    sources: dict[str, bytes] = {}
    while pending:
        module = pending.pop()
        is_new = module not in sources and module.partition(".")[0] not in libraries
        if is_new and (file := _file_of(module)):
            sources[module] = file.read_bytes()
            if file.suffix == ".py":
                pending += _imported_by(module, sources[module])
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]


def _with_parents(name: str) -> Iterator[str]:
    return accumulate(name.split("."), "{}.{}".format)


def _file_of(module: str) -> Path | None:
    """Returns the file of a loaded module, unless it is Python's or kvsift's."""
    file = getattr(sys.modules.get(module), "__file__", None)
    is_ours = module.partition(".")[0] in {"kvsift", *sys.stdlib_module_names}
    return Path(file) if file and not is_ours and Path(file).is_file() else None


def _imported_by(module: str, source: bytes) -> Iterator[str]:
    """Yields each name in the module's import statements that may be a module."""
    package = sys.modules[module].__package__
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _with_parents(alias.name)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield from _with_parents(f"{parent}.{alias.name}")
