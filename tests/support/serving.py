"""Servers as real processes, on a free port of this machine."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from functools import cached_property

import openai
from prometheus_client.parser import text_string_to_metric_families

from support.scripted import scripted

KEY = "a-test-key"
_STRICT = {"api_key": KEY, "max_retries": 0, "timeout": 60, "_strict_response_validation": True}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, url, log, process):
        self.url, self.log, self.process = url, log, process
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=60)

    @cached_property
    def openai(self):
        """A client that checks every reply and event against the SDK's types."""
        return openai.OpenAI(base_url=f"{self.url}/v1", **_STRICT)

    @cached_property
    def anthropic(self):
        """The same for Anthropic's SDK."""
        import anthropic

        return anthropic.Anthropic(base_url=self.url, **_STRICT)

    def post(self, path, **body):
        headers = {"Authorization": f"Bearer {KEY}"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)

    def metric(self, name):
        request = urllib.request.Request(
            f"{self.url}/metrics", headers={"Authorization": f"Bearer {KEY}"}
        )
        with urllib.request.urlopen(request) as reply:
            families = list(text_string_to_metric_families(reply.read().decode()))
        return sum(s.value for f in families for s in f.samples if s.name == f"kvsift_{name}")


@contextmanager
def launched(folder, command, announcement, seconds=120, **environment):
    """Gives the address that the server announces, its log and its process."""
    log, options = folder / "server.log", {"cwd": folder, "env": os.environ | environment}
    with (
        log.open("w") as file,
        subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options) as process,
    ):

        def announced():
            assert process.poll() is None, log.read_text()
            return announcement.search(log.read_text(errors="replace"))

        try:
            yield wait_until(announced, seconds)[1], log, process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


@contextmanager
def serving(folder, *options):
    command = [sys.executable, "-m", "kvsift", "serve", "--port=0", *options]
    environment = {"KVSIFT_API_KEY": KEY, "XDG_DATA_HOME": str(folder)}
    with launched(folder, command, re.compile(r"(http://\S+)/v1"), **environment) as found:
        yield Server(*found)


def serving_scripted(folder):
    """Yields a server of the scripted model, as a fixture does, and then checks its log."""
    for part in scripted():
        part.save_pretrained(folder / "model")
    with serving(folder, "--model=model", "--budget=48", "--max-cache=8MiB") as running:
        yield running
    assert "Traceback" not in running.log.read_text()
