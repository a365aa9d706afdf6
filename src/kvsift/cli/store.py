"""Defines `kvsift store`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvsift.cli.terminal import write
from kvsift.errors import KvsiftError
from kvsift.io.sizes import size
from kvsift.store.space import SUBFOLDER, allowed_bytes, stored_files


def store(
    folder: Annotated[Path, Argument(metavar="DIR", help="A folder that was given to --store.")],
    *,
    clear: Annotated[bool, Option("--clear", help="Remove all that is stored there.")] = False,
) -> None:
    """Show how much a store holds, or clear it."""
    if not (folder / SUBFOLDER).is_dir():
        raise KvsiftError(f"There is no store in {folder}.")
    files = stored_files(folder)
    used = sum(file.size for file in files)
    if clear:
        for file in files:
            file.path.unlink(missing_ok=True)
        write(f"Removed {len(files):,} files ({size(used)}) from {folder}.\n")
        return
    write(
        f"{folder} holds {len(files):,} files ({size(used)}). "
        f"Without --store-limit it may grow to {size(allowed_bytes(folder, used, None))}.\n"
    )
