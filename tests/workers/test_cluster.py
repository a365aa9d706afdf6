"""A real Ray cluster on this machine gives what one process gives, though a worker is killed."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch

from kvsift.evaluate.folder import RunFolder
from kvsift.gate import collect, file, shards
from support.evaluating import assert_same_records, records, write_lines, write_questions

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")]

HEAD = """
import ray, sys
started = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, _temp_dir=sys.argv[1],
                   object_store_memory=10**8)
print(started.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def cluster():
    """Yields a local cluster's address and its head process."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as short_path:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_worker_niceness", "0")  # Otherwise other work starves the workers.
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        arguments, pipe = [sys.executable, "-c", HEAD, short_path], subprocess.PIPE
        with subprocess.Popen(arguments, stdin=pipe, stdout=pipe, text=True) as head:
            yield head.stdout.readline().strip(), psutil.Process(head.pid)


def killing_a_worker_at_first(write, head):
    """Wraps `write` to kill a worker on its first call, when that worker has or awaits a job."""
    killed = []

    def writing(*arguments):
        if not killed:
            actors = [p for p in head.children(recursive=True) if "ray::_Actor" in str(p.cmdline())]
            killed.append(max(actors, key=lambda actor: sum(actor.cpu_times()[:2])))
            killed[0].send_signal(signal.SIGKILL)
        return write(*arguments)

    return writing


def test_an_evaluation(cluster, evaluate, monkeypatch):
    (address, head), options = cluster, ["--policy=knorm,h2o", "--budget=40"]
    write_questions(count=8)
    evaluate(*options, "--output=straight")
    dying = killing_a_worker_at_first(RunFolder.save_record, head)
    monkeypatch.setattr(RunFolder, "save_record", dying)
    monkeypatch.setattr("kvsift.workers.local.ThisProcess", None)
    status, _, err = evaluate(*options, "--ray", address, "--workers=2")
    assert status == 0, err
    assert "A Ray worker died" in err
    assert_same_records(records(), records("straight"))


def test_gate_labelling(cluster, command, saved_model, monkeypatch):
    address, head = cluster
    write_lines("c.jsonl", [{"text": f"{n} and then some more words " * 9} for n in range(12)])
    monkeypatch.setattr(shards, "SHARD_TOKENS", 400)
    train = ["gate", "train", "c.jsonl", "--model", saved_model, "--device=cpu", "--epochs=2"]
    command(*train, "--output=straight")
    dying = killing_a_worker_at_first(collect.write_tensors, head)
    monkeypatch.setattr(collect, "write_tensors", dying)
    monkeypatch.setattr("kvsift.workers.local.ThisProcess", None)
    status, _, err = command(*train, "--output=spread", "--ray", address)
    assert status == 0, err
    assert "A Ray worker died" in err
    spread, straight = (file.load(name).network.state_dict() for name in ("spread", "straight"))
    torch.testing.assert_close(spread, straight)


def test_a_cluster_that_is_not_there(evaluate):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, _, err = evaluate("--ray", f"127.0.0.1:{unused.getsockname()[1]}")
    assert status == 1
    assert "Cannot reach Ray" in err
    assert not Path("run/run.json").exists()
