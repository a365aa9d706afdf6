"""What the Hub refuses is reported in the Hub's own words, and no wait for it is silent."""

import hashlib
import logging
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from kvsift import KvsiftError
from kvsift.gate import file
from kvsift.integrations.loading import quieten
from kvsift.integrations.transformers.checkpoint import TransformersCheckpoint
from kvsift.io import rows

pytestmark = pytest.mark.filterwarnings("ignore:The Hub answered 429")

LIMITED = 429, "Too many requests from you", {"RateLimit": '"resolvers";r=0;t=240'}
REFUSALS = {
    "limited": LIMITED,
    "fine-grained": (403, "This token may not read gated repositories", {}),
    "bad token": (401, "Invalid credentials in Authorization header", {}),
    "gated": (401, "Access is restricted", {"X-Error-Code": "GatedRepo"}),
}


class Handler(BaseHTTPRequestHandler):
    """Serves one folder as every repository, but refuses the paths that match `refused`."""

    def do_GET(self):
        hub, body = self.server, b""
        path = hub.folder / self.path.rpartition("/")[2]
        if re.search(hub.refused, self.path):
            status, message, headers = hub.refusal
            headers = headers | {"X-Error-Message": message}
        elif "/resolve/" in self.path and path.is_file():
            body = path.read_bytes()
            status, headers = 200, {"ETag": hashlib.sha256(body).hexdigest()}
        else:
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for header in (headers | {"X-Repo-Commit": "a" * 40, "Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(saved_model, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.refused, server.waits = saved_model, "^$", []
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It remembers its endpoint.
    monkeypatch.setattr("datasets.config.HF_ENDPOINT", server.url)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    clock = SimpleNamespace(sleep=server.waits.append)
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
    yield server
    server.shutdown()
    server.server_close()


def open_model(**options):
    return TransformersCheckpoint.open("someone/model", device="cpu", **options)


LOADS = {
    "model": (".", open_model),
    "tokenizer": ("tokenizer", open_model),
    "weights": (r"\.safetensors|\.bin", lambda: open_model().load_module()),
    "adapter": ("someone/adapter", lambda: open_model(adapter="someone/adapter")),
    "gate": (".", lambda: file.load("someone/gate")),
    "dataset": (".", lambda: list(rows.on_hub("someone/rows", None, "test", "No dataset came"))),
}


@pytest.mark.parametrize("refusal", REFUSALS)
@pytest.mark.parametrize("what", LOADS)
def test_a_refusal_is_given_in_the_hubs_own_words(hub, what, refusal):
    (hub.refused, load), hub.refusal = LOADS[what], REFUSALS[refusal]
    status, message, _ = hub.refusal
    with pytest.raises(
        KvsiftError, match=f"{what} .*The Hub answered {status}: {message}"
    ) as error:
        load()
    assert ("hf auth login" in str(error.value)) == (status == 401)


def test_a_missing_file_is_named(hub):
    with pytest.raises(KvsiftError, match=r"404 for /someone/gate/resolve/v2/gate\.safetensors"):
        file.load("someone/gate@v2")


def test_a_rate_limit_is_explained_before_it_is_waited_for(hub, monkeypatch):
    hub.refused, hub.refusal, lines = ".", LIMITED, []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [handler])
    quieten(progress_bars=True)

    def wait_until_the_limit_is_lifted(seconds):
        assert warned.list
        assert f"Waiting {seconds}" in lines[-1]
        hub.waits.append(seconds)
        hub.refused = "^$"

    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", wait_until_the_limit_is_lifted)
    with pytest.warns(UserWarning, match="429: Too many requests from you") as warned:
        assert open_model().config.model_type == "llama"
    assert hub.waits == [241]


def test_a_hub_that_is_down_or_switched_off_is_not_blamed_on_the_name(hub, monkeypatch):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(KvsiftError, match=r"the Hub did not answer: .*refused"):
        open_model()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(KvsiftError, match="HF_HUB_OFFLINE has set offline mode"):
        open_model()
