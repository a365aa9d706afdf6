"""A server as a process on this machine, and clients that time its streams."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

CLIENTS = 8
_SECONDS_TO_START = 600

Chat = list[dict[str, str]]


class Stream(NamedTuple):
    sent: float
    arrivals: list[float]
    """Of each piece of text."""
    tokens: int


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    pid: int

    @contextmanager
    def stopped(self) -> Iterator[None]:
        os.kill(self.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.pid, signal.SIGCONT)

    def answer(self, messages: Chat, **options: Any) -> str:
        with urllib.request.urlopen(self._request(messages, options)) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    def post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        with urllib.request.urlopen(self._request_to(route, body)) as reply:
            return json.load(reply)

    def _request(self, text: str | Chat, options: dict[str, Any]) -> urllib.request.Request:
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        return self._request_to("/v1/chat/completions", {"messages": messages} | options)

    def _request_to(self, route: str, body: dict[str, Any]) -> urllib.request.Request:
        return urllib.request.Request(
            self.url + route,
            json.dumps({"model": self.model, "temperature": 0} | body).encode(),
            {"Content-Type": "application/json"},
        )

    def stream(
        self,
        text: str | Chat,
        leave_early: bool = False,
        on_decoding: Callable[[], object] = bool,
        **options: Any,
    ) -> Stream:
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        request = self._request(text, streaming | options)
        sent, arrivals, tokens = time.perf_counter(), [], 0
        with urllib.request.urlopen(request) as reply:
            for line in (line for line in reply if line.startswith(b"data: {")):
                chunk = json.loads(line[5:])
                if "error" in chunk:
                    raise RuntimeError(chunk["error"])
                if any(choice["delta"].get("content") for choice in chunk["choices"]):
                    arrivals.append(time.perf_counter())
                    if len(arrivals) == 2:  # The first piece is sent while the prefill is timed.
                        on_decoding()
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                if leave_early:
                    break
        return Stream(sent, arrivals, tokens)

    def streams(
        self, texts: Sequence[str | Chat], leaving: int = 0, **options: Any
    ) -> list[Stream]:
        """The first `leaving` of them hang up after one piece."""
        with ThreadPoolExecutor(CLIENTS) as pool:
            jobs = [
                pool.submit(self.stream, t, n < leaving, **options) for n, t in enumerate(texts)
            ]
        return [job.result() for job in jobs]

    def metrics(self) -> dict[str, float]:
        with urllib.request.urlopen(f"{self.url}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return {sample.name: sample.value for family in families for sample in family.samples}


@contextmanager
def started(model: str, *arguments: str, env: dict[str, str] | None = None) -> Iterator[Server]:
    """`arguments` follow `python -m`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *arguments, "--host=127.0.0.1", f"--port={port}"]
    deadline = time.monotonic() + _SECONDS_TO_START
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=env) as process,
    ):
        server = Server(f"http://127.0.0.1:{port}", model, process.pid)
        try:
            while not _is_healthy(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{log.read()[-3000:]}\nThe server did not start.")
                time.sleep(0.5)
            yield server
        finally:
            process.kill()


def _is_healthy(server: Server) -> bool:
    try:
        with urllib.request.urlopen(f"{server.url}/health", timeout=10):
            return True
    except OSError:
        return False
