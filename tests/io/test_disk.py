"""Files are written whole and in private, and take the place of nothing but files."""

import os
import stat

import pytest
import torch

from kvsift import KvsiftError
from kvsift.io.disk import held, require_folder, write_atomically
from kvsift.io.tensor_file import Kind

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")


@pytest.fixture(autouse=True)
def permissive_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_new_files_and_every_new_folder_are_private(tmp_path):
    tmp_path.chmod(0o755)
    path = tmp_path / "run" / "records" / "00000.json"
    require_folder(path.parent)
    write_atomically(path, b"secret")
    assert [mode_of(part) for part in (path, *path.parents[:3])] == [0o600, 0o700, 0o700, 0o755]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_replaced_file_keeps_its_mode(tmp_path, mode):
    path = tmp_path / "page.html"
    path.write_text("old")
    path.chmod(mode)
    write_atomically(path, b"new")
    assert (path.read_bytes(), mode_of(path)) == (b"new", mode)


def test_of_two_overlapping_writes_one_stays_whole(tmp_path, monkeypatch):
    path, sync = tmp_path / "doc", os.fsync

    def let_another_writer_in(descriptor):
        monkeypatch.setattr(os, "fsync", sync)
        write_atomically(path, b"short")
        assert path.read_bytes() == b"short"

    monkeypatch.setattr(os, "fsync", let_another_writer_in)
    write_atomically(path, b"the longer of the two")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"the longer of the two", [path])


def test_writing_and_locking_leave_other_files_alone(tmp_path):
    for name in ("doc.partial", "lock"):
        (tmp_path / name).write_text("mine")
    write_atomically(tmp_path / "doc", b"new")
    with pytest.raises(KvsiftError, match="lock is not kvsift's"), held(tmp_path, "training"):
        pass
    assert [(tmp_path / name).read_text() for name in ("doc.partial", "lock")] == ["mine"] * 2


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(KvsiftError, match="not a regular file"):
        write_atomically(tmp_path / "pipe", b"new")
    assert (tmp_path / "pipe").is_fifo()


def test_the_longest_name_can_be_written(tmp_path):
    path = tmp_path / ("n" * os.pathconf(tmp_path, "PC_NAME_MAX"))
    write_atomically(path, b"new")
    assert path.read_bytes() == b"new"


def test_tensors_that_do_not_fit_on_the_disk_leave_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    (path := tmp_path / "doc").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        with pytest.raises(KvsiftError, match=r"Cannot write .*doc: .*too large"):
            Kind("document", "kvsift", 1).write(path, {}, {"keys": torch.ones(1000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
