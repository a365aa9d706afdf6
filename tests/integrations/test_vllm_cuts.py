"""The plugin's parts that need no vLLM."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvsift.vllm
from kvsift import KvsiftError
from kvsift.cli.launchers import vllm_arguments
from kvsift.eviction.schedule import CutSchedule
from kvsift.vllm.cuts import CutPlan
from kvsift.vllm.settings import Settings


@given(
    st.sampled_from(["auto", "snapkv", "knorm"]),
    st.integers(33, 300),
    st.booleans(),
    st.integers(1, 2000),
    st.integers(1, 600),
    st.sampled_from([16, 64]),
)
def test_cuts_free_whole_blocks_and_keep_to_the_budget(policy, budget, hold, prompt, new, block):
    plan = CutPlan(Settings.checked(policy, budget, hold), prompt, prompt + new, block)
    cuts = list(plan.cuts())
    assert [cut.length for cut in cuts] == sorted({cut.length for cut in cuts})
    assert [cut.evicted for cut in cuts] == sorted({cut.evicted for cut in cuts})
    for cut in cuts:
        assert cut.evicted % block == 0
        assert cut.window.stop == cut.length
        assert bool(cut.window) == (policy != "knorm")
        assert cut.length - cut.evicted >= budget - CutSchedule(plan.policy).stride
    if new > 17:
        held = prompt + new - 2 - (cuts[-1].evicted if cuts else 0)
        assert held < budget + block + (0 if hold else new)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"policy": "trail"}, "Use even:trail"),
        ({"policy": "graphkv:cake"}, "Use even:graphkv:cake"),
        ({"policy": "recital"}, "needs a replay"),
        ({"policy": "h2o", "hold": True}, "cannot hold in vLLM"),
        ({"policy": kvsift.Scorer()}, "module:name"),
        ({"budget": 8}, "below the 32"),
    ],
)
def test_what_cannot_work_is_refused_by_name(options, cause):
    with pytest.raises(KvsiftError, match=cause):
        kvsift.vllm.options(**options)


def test_another_release_is_refused(monkeypatch):
    monkeypatch.setattr("kvsift.vllm.version", lambda _: "0.36.1")
    with pytest.raises(KvsiftError, match=r"vLLM 0\.35\.0 only, and found 0\.36\.1"):
        kvsift.vllm.options()


def test_a_users_options_are_merged(monkeypatch):
    monkeypatch.setattr("kvsift.vllm.version", lambda _: "0.35.0+cu130")
    given = ["--port", "1", '--additional-config={"a": 1}', "--logits-processors", "m:P"]
    arguments = " ".join(vllm_arguments("auto", "64", False, given))
    assert arguments.startswith("--port 1 ")
    assert '{"a": 1, "kvsift": {' in arguments
    assert "--logits-processors m:P kvsift" in arguments
    with pytest.raises(KvsiftError, match="itself"):
        vllm_arguments("auto", "64", False, ["--scheduler-cls=mine"])


@pytest.mark.parametrize(
    ("server", "extra", "kept"),
    [
        ({}, {}, 4096),
        ({}, {"kvsift_budget": 256}, 256),
        ({}, {"kvsift_policy": "snapkv"}, 1024),
        ({"budget": 256}, {}, 256),
        ({"policy": "snapkv"}, {}, 1024),
        ({"hold": True}, {}, 1024 - 124),
        ({"policy": "full"}, {"kvsift_budget": 256}, 4096),
    ],
)
def test_it_evicts_only_when_the_server_or_the_request_asks(
    monkeypatch, capsys, server, extra, kept
):
    monkeypatch.setattr("kvsift.vllm.version", lambda _: "0.35.0")
    settings = Settings(**kvsift.vllm.options(**server)["additional_config"]["kvsift"])
    assert CutSchedule(settings.overridden(extra).for_prompt(4096)).kept(4096) == kept
    assert ("kvsift tune" in capsys.readouterr().err) == (not server)


def test_the_command_names_its_policy_and_budget(monkeypatch, capsys):
    monkeypatch.setattr("kvsift.vllm.version", lambda _: "0.35.0")
    vllm_arguments(None, "64", False, [])
    assert "the policy auto, to a budget of 64" in capsys.readouterr().err
    assert '"policy": null' in " ".join(vllm_arguments(None, None, False, []))
    assert capsys.readouterr().err.count("evicts nothing") == 1
