"""The tests of the Responses and Messages APIs, with their scripted model as a GGUF file."""

import pytest

from serve.test_agent_apis import *  # noqa: F403
from support.serving import serving


@pytest.fixture(scope="module")
def server(tmp_path_factory, files):
    options = "--model", files["scripted"], "--name=model", "--budget=48"
    with serving(tmp_path_factory.mktemp("agent-apis"), *options) as running:
        yield running
    assert "Traceback" not in running.log.read_text()
