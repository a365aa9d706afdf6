import os

import pytest


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    from llama_engine.tiny_files import Files

    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "gguf"
    folder.mkdir(exist_ok=True)
    return Files(folder)
