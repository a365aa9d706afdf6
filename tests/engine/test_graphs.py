"""Captured decode steps: CUDA graphs on a GPU, and elsewhere the tape that `compile` replays."""

import warnings
from unittest import mock

import pytest
import torch

import kvsift
from kvsift.engine.engine import PrefillJob
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.scheduler import Scheduler
from kvsift.eviction.mode import Mode
from kvsift.eviction.policy import Policy
from kvsift.models.runner import ModelRunner
from kvsift.paged import decode, graphs
from kvsift.paged.engine import PagedEngine
from support.models import FAMILIES, assert_equal, generate, padded, tiny, tokens

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.compiles,
    pytest.mark.filterwarnings("error:.*which is slower"),
]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON, OFF = {"compile": DEVICE == "cpu"}, {"cuda_graphs": False}
only_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")


@pytest.fixture
def captures():
    """A spy on each capture."""
    recorder = graphs.CudaRecorder if DEVICE == "cuda" else graphs.TapeRecorder
    with mock.patch.object(recorder, "record", autospec=True, side_effect=recorder.record) as spy:
        yield spy


@pytest.fixture
def model():
    return tiny("llama").to(DEVICE)


def logits_of(model, lengths=(100,), new=8, policy="auto", capturing=ON, **options):
    batch = {name: own.to(DEVICE) for name, own in padded([tokens(n, n) for n in lengths]).items()}
    with kvsift.sift(model, policy, budget=48, **capturing, **options) as cache:
        return generate(model, batch, cache, new)[1]


def assert_as_without_graphs(model, **options):
    assert_equal(logits_of(model, **options), logits_of(model, capturing=OFF, **options))


@pytest.mark.parametrize(
    ("family", "mode"), [("llama", {"hold": True}), ("llama", {"cache_bits": 8}), ("gemma2", {})]
)
def test_one_graph_serves_growth_evictions_and_other_prompts(captures, family, mode):
    model = tiny(family).to(DEVICE)
    assert_as_without_graphs(model, lengths=(200, 7, 60), new=80, **mode)
    assert_as_without_graphs(model, lengths=(5, 90, 30, 31), policy="snapkv", **mode)
    assert captures.call_count == 1


def test_rows_join_and_leave_with_one_capture_for_each_bucket(captures, model):
    def answers(captured):
        options = decode.DecodeOptions(**(ON if captured else OFF))
        engine = PagedEngine(model, Policy.of("auto", 48, Mode(hold=True)), options=options)
        engine.looks_ahead, scheduler, requests = captured, Scheduler(engine), []
        for row, new in enumerate([40, 9, 30, 5, 20, 12]):
            job = PrefillJob(Prompt(tokens(30 + 20 * row, row)[0].tolist()))
            requests.append(Request(job, SamplingParams(max_new_tokens=new)))
            scheduler.waiting.append(requests[-1])
            for _ in range(3):
                scheduler.step()
        scheduler.run()
        return [own.tokens for own in requests]

    assert answers(captured=True) == answers(captured=False)
    assert captures.call_count == len({1, 2, 4})


def test_a_replay_calls_no_forward(captures, model):
    calls, forward = [], type(model.model.layers[0]).forward

    def counted(*args, **kwargs):
        calls.append(1)
        return forward(*args, **kwargs)

    with mock.patch.object(type(model.model.layers[0]), "forward", counted):
        counts = []
        for new in (3, 3, 40):
            calls.clear()
            logits_of(model, new=new)
            counts.append(len(calls))
    assert counts[0] > counts[1] == counts[2]


def test_graphs_give_way_to_a_users_hook_and_return_without_it(captures, model):
    plain, seen = logits_of(model), []
    hook = model.model.layers[1].register_forward_hook(lambda *call: seen.append(1) or call[2] * 2)
    assert_as_without_graphs(model)
    assert len(seen) == 2 * (8 + 1)  # With the late cut.
    hook.remove()
    assert_equal(logits_of(model), plain)
    assert captures.call_count == 1


def test_a_replaced_weight_is_seen(captures, model):
    logits_of(model)
    projection = model.model.layers[0].mlp.up_proj
    projection.weight.data = projection.weight.data * 2
    assert_as_without_graphs(model)
    assert captures.call_count == 2


@only_cuda
def test_a_model_that_waits_for_the_device_is_not_captured(captures, model):
    norm = model.model.norm
    norm.forward = lambda hidden: type(norm).forward(norm, hidden) * bool(hidden.isfinite().all())
    with pytest.warns(UserWarning, match="without CUDA graphs.*waits for the GPU") as caught:
        assert_as_without_graphs(model)
    assert (len(caught), captures.call_count) == (1, 0)


@only_cuda
def test_a_failed_capture_warns_once_and_the_answer_is_right(captures, model):
    captures.side_effect = RuntimeError("operation not permitted when stream is capturing")
    with pytest.warns(UserWarning, match="without CUDA graphs.*not permitted") as caught:
        assert_as_without_graphs(model)
    assert len(caught) == 1


@only_cuda
def test_a_failed_capture_restores_the_stream():
    def run():
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("It cannot be captured.")
        return torch.ones(1, device="cuda")

    before = torch.cuda.current_stream()
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError):
        graphs.CudaRecorder(torch.device("cuda", 0)).record(run)
    assert torch.cuda.current_stream() == before
    assert torch.rand(4, device="cuda").sum() > 0


@pytest.mark.skipif(DEVICE != "cpu", reason="a tape is for a CPU")
@pytest.mark.filterwarnings("ignore:Cannot compile")
@pytest.mark.parametrize(
    "scale",
    [
        lambda hidden: float(hidden.abs().mean()),
        lambda hidden: hidden[0, :1].tolist()[0],
        lambda hidden: torch.tensor(1.0).add_(1),
    ],
    ids=["reads a value", "reads a list", "changes a constant"],
)
def test_what_a_tape_cannot_replay_still_gives_the_right_answer(model, scale, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph)
    norm = model.model.norm
    norm.forward = lambda hidden: type(norm).forward(norm, hidden) * scale(hidden[:, -1])
    assert_as_without_graphs(model)
    assert not ModelRunner.of(model).refresh().derived["graphs"].usable


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("ignore:(Cannot compile|Decoding without CUDA graphs)")
def test_every_family_decodes_as_without_graphs(family):
    assert_as_without_graphs(tiny(family).to(DEVICE), lengths=(100, 9, 30))
