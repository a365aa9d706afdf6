import pytest

from kvsift import KvsiftError
from kvsift.workers.cluster import placement

HEAD, NODE = {"CPU": 4}, {"CPU": 32, "GPU": 4}


@pytest.mark.parametrize(
    ("nodes", "device", "count", "expected"),
    [
        ([HEAD, NODE, NODE], "auto", None, (8, 8, 1)),
        ([HEAD, NODE, NODE], "auto", 1, (1, 32, 4)),
        ([HEAD, NODE, NODE], "auto", 3, (3, 16, 2)),
        ([HEAD, NODE], "cpu", None, (2, 4, 0)),
        ([HEAD], "cuda", 4, (4, 1, 1)),
    ],
)
def test_every_worker_fits_a_node(nodes, device, count, expected):
    assert placement(nodes, device, count) == expected


def test_too_many_workers_are_refused_and_a_cluster_with_no_gpu_is_named():
    with pytest.raises(KvsiftError, match="more than the Ray cluster's 4 GPUs"):
        placement([HEAD, NODE], "auto", 5)
    with pytest.warns(UserWarning, match="scaled to zero, add --device cuda"):
        assert placement([HEAD], "auto", None) == (1, 4, 0)
