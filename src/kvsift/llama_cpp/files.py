"""Finds a GGUF model's files, on disk or on the Hub. It needs no llama.cpp."""

import os
import re
from pathlib import Path

import huggingface_hub

from kvsift.errors import KvsiftError
from kvsift.io import hub

_MAGIC = b"GGUF"
_ON_THE_HUB = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/[\w.-]+):([\w./-]+)")
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


def names_a_gguf(name: str) -> bool:
    """Returns whether `name` is meant as a GGUF model. No other kind of model is a single file."""
    if os.path.exists(name):
        return not os.path.isdir(name)
    return name.lower().endswith(".gguf") or bool(_ON_THE_HUB.fullmatch(name))


def locate(name: str, revision: str | None) -> tuple[list[Path], str | None]:
    """Returns the model's parts in order, and its commit if it is from the Hub."""
    commit = None
    if not os.path.exists(name) and (match := _ON_THE_HUB.fullmatch(name)):
        with hub.failing_as(f"Cannot load the model {name!r}"):
            path, commit = _download(match[1], match[2], revision)
    elif revision is not None:
        raise KvsiftError(f"{name} is a file, so it has no revision {revision!r}.")
    else:
        path = Path(name)
    parts = [path.with_name(part) for part in _parts_of(path.name)]
    for part in parts:
        if not part.is_file():
            missing = (
                f"its part {part.name} is missing" if path.is_file() else "there is no such file"
            )
            raise KvsiftError(f"Cannot load the model {name!r}: {missing}.")
        with part.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise KvsiftError(
                    f"Cannot load the model {name!r}: {part.name} is not a GGUF file. Give a GGUF "
                    "file, a transformers model's folder, or a name on the Hub."
                )
    return parts, commit


def _parts_of(name: str) -> list[str]:
    """Returns the names of all the parts of a split file, given that of any one."""
    if (match := _PART.search(name)) is None or not int(match[2]):
        return [name]
    stem, count = name[: match.start()], match[2]
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]


def _download(repository: str, tag: str, revision: str | None) -> tuple[Path, str]:
    try:
        info = huggingface_hub.model_info(repository, revision=revision)
        names, commit = [file.rfilename for file in info.siblings or ()], str(info.sha)
    except Exception:  # A model that has been downloaded needs no Hub.
        snapshot = _cached_snapshot(repository, revision)
        names = (
            [p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*")] if snapshot else []
        )
        if snapshot is None or not any(tag.lower() in name.lower() for name in names):
            raise
        commit = snapshot.name
    # The revision is passed as given, since only then does the cache record what it stands for.
    paths = [
        huggingface_hub.hf_hub_download(repository, part, revision=revision)
        for part in _parts_of(_file_tagged(tag, names))
    ]
    return Path(paths[0]), commit


def _cached_snapshot(repository: str, revision: str | None) -> Path | None:
    try:
        repositories = huggingface_hub.scan_cache_dir().repos
    except huggingface_hub.CacheNotFound:
        return None
    revisions = (r for repo in repositories if repo.repo_id == repository for r in repo.revisions)
    wanted = revision or "main"
    return next((r.snapshot_path for r in revisions if wanted in {*r.refs, r.commit_hash}), None)


def _file_tagged(tag: str, names: list[str]) -> str:
    """Returns the file whose name is `tag` or ends with it. It is never a vision projector."""
    models = {_PART.sub(".gguf", n): n for n in names if n.endswith(".gguf") and "mmproj" not in n}
    ending = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    # Of Q4_K_M and UD-Q4_K_M, the shorter name is the plain one.
    matches = sorted(filter(ending.search, models), key=len)
    if not matches or (matches[1:] and len(matches[0]) == len(matches[1])):
        listed = ", ".join(sorted(matches or models))
        problem = f"several files match {tag}" if matches else f"no GGUF file matches {tag}"
        raise KvsiftError(f"{problem}. Name one of: {listed}" if listed else f"{problem}.")
    return models[matches[0]]
