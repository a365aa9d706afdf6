"""Running another revision of kvsift beside this one."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.records import ROOT

HELP = "a git revision of kvsift to measure too"


@contextmanager
def environment_of(revision: str | None) -> Iterator[dict[str, str]]:
    """In which Python imports that revision."""
    if revision is None:
        yield dict(os.environ)
        return
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", revision, "src"], cwd=ROOT)
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        yield os.environ | {"PYTHONPATH": f"{folder}/src"}
