"""Models as people have them: blobs, split files, the Hub, and damaged downloads."""

import hashlib
import json
import random
import shutil
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import huggingface_hub
import pytest
from huggingface_hub import constants

import kvsift
from kvsift import KvsiftError, Reader
from kvsift.llama_cpp.files import locate
from llama_engine.driving import ids_of, run
from support.models import assert_equal

COMMIT = "a" * 40


def logits_of(model):
    return run(model.engine(), ids_of(30))[1]


def test_a_blob_with_no_extension_and_an_odd_path_opens(files, tmp_path):
    (folder := tmp_path / "mes modèles, 2").mkdir()
    blob = shutil.copy(files["llama"], folder / f"sha256-{'0' * 64}")
    assert_equal(
        logits_of(kvsift.load_gguf(blob, dtype="float32")[0]), logits_of(files.load("llama")[0])
    )


def test_any_part_of_a_split_file_opens_the_whole(files, tmp_path):
    parts = [shutil.copy(part, tmp_path) for part in sorted(files.folder.glob("split-*.gguf"))]
    (split, _), (whole, _) = kvsift.load_gguf(parts[1], dtype="float32"), files.load("llama")
    assert len(parts) == 3
    assert_equal(logits_of(split), logits_of(whole))
    assert split.difference_from(whole.fingerprint()) is None
    (tmp_path / "split-00003-of-00003.gguf").unlink()
    with pytest.raises(KvsiftError, match=r"its part split-00003-of-00003\.gguf is missing"):
        kvsift.load_gguf(parts[0])


def with_setting(data, key, value):
    place = data.index(key) + len(key) + 4
    return data[:place] + struct.pack("I", value) + data[place + 4 :]


DAMAGE = {
    "empty": (lambda data: b"", "not a GGUF file"),
    "pointer": (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF file"),
    "header cut": (lambda data: data[:900], "llama.cpp cannot load"),
    "weights cut": (lambda data: data[:-900], "not within the file bounds"),
    "newer": (lambda data: data.replace(b"llama", b"lemur"), "unknown model architecture: 'lemur'"),
    "aborts": (
        lambda data: with_setting(data, b"llama.block_count", 10**6),
        "llama.cpp cannot load",
    ),
    "no heads": (lambda data: with_setting(data, b"attention.head_count", 0), "llama.cpp cannot"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_refused_in_one_line(files, command, damage, tmp_path):
    change, message = DAMAGE[damage]
    (tmp_path / "model.gguf").write_bytes(change(files["llama"].read_bytes()))
    status, _, error = command("plan", "--model=model.gguf", "--tokens=9")
    assert status == 1
    assert message in error
    assert error.count("\n") == 1


def test_a_file_that_aborts_its_first_pass_is_refused(files, tmp_path):
    with pytest.raises(KvsiftError, match=r"GGML_ASSERT.*may be damaged"):
        kvsift.load_gguf(files["unloadable"])
    with pytest.raises(KvsiftError, match="Ollama writes some models in a form of its own"):
        kvsift.load_gguf(shutil.copy(files["unloadable"], tmp_path / "sha256-0"))


def test_bytes_changed_in_the_header_never_end_the_process(files, tmp_path):
    data, rng = files["llama"].read_bytes(), random.Random(0)
    header, refused = gguf.GGUFReader(files["llama"]).data_offset, 0
    for number in range(12):
        changed = bytearray(data)
        changed[rng.randrange(4, 900 if number % 2 else header)] = rng.randrange(256)
        (path := tmp_path / f"{number}.gguf").write_bytes(changed)
        try:
            Reader(*kvsift.load_gguf(path), budget=40).ask("tide " * 20, "When?", max_new_tokens=2)
        except KvsiftError:
            refused += 1
    assert 0 < refused < 12


def test_weights_that_are_not_numbers_are_an_error(files, tmp_path):
    reader = gguf.GGUFReader(path := shutil.copy(files["llama"], tmp_path / "nan.gguf"), "r+")
    next(t for t in reader.tensors if t.name == "blk.1.ffn_up.weight").data[0] = float("nan")
    reader.data.flush()
    with pytest.raises(KvsiftError, match="are not numbers"):
        kvsift.load_gguf(path)


def test_another_release_of_llama_cpp_is_refused():
    code = "import llama_cpp; llama_cpp.__version__ = '0.3.1'; import kvsift.llama_cpp.library"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs llama-cpp-python 0.3.38, not 0.3.1" in result.stderr


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        names, name = self.server.files, self.path.partition("/resolve/")[2].partition("/")[2]
        listing = {"id": "o/r", "sha": COMMIT, "siblings": [{"rfilename": n} for n in names]}
        body = names[name].read_bytes() if name else json.dumps(listing).encode()
        self.send_response(200)
        headers = {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.server.fetched += [name] * bool(name)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    names = "m-Q4_K_M", "m-UD-Q4_K_M", "m-IQ4_NL", "mmproj-F16", "m-BF16", "a-Q6_K", "b-Q6_K"
    server.files, server.fetched = {f"{name}.gguf": files["llama"] for name in names}, []
    for part in files.folder.glob("split-*.gguf"):
        server.files[part.name.replace("split", "Q8_0/m-Q8_0")] = part
    url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    yield server
    server.shutdown()
    server.server_close()


def test_a_tag_downloads_only_its_file_with_a_bar_and_then_needs_no_hub(hub, monkeypatch, capsys):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # The Hub then draws its bar with no terminal.
    huggingface_hub.utils.enable_progress_bars()
    (path,), commit = locate("o/r:q4_k_m", None)
    assert (hub.fetched, commit) == (["m-Q4_K_M.gguf"], COMMIT)
    assert "m-Q4_K_M.gguf:" in capsys.readouterr().err
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("hf.co/o/r:Q4_K_M", None) == locate("o/r:Q4_K_M", COMMIT) == ([path], COMMIT)
    with pytest.raises(KvsiftError, match="ffline"):
        locate("o/r:Q8_0", None)


def test_a_split_model_loads_from_the_hub(hub, files):
    model, _ = kvsift.load_gguf("o/r:Q8_0", dtype="float32")
    assert len(hub.fetched) == 3
    assert_equal(logits_of(model), logits_of(files.load("llama")[0]))


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("F16", "no GGUF file matches F16. Name one of: Q8_0/m-Q8_0.gguf, a-Q6_K.gguf"),
        ("Q6_K", "several files match Q6_K. Name one of: a-Q6_K.gguf, b-Q6_K.gguf$"),
    ],
)
def test_a_tag_that_names_no_one_file_lists_the_choices(hub, tag, message):
    with pytest.raises(KvsiftError, match=message):
        locate(f"o/r:{tag}", None)
    assert locate("o/r:b-Q6_K.gguf", None)[0][0].name == "b-Q6_K.gguf"
