"""Captured decode steps: CUDA graphs on a GPU, and elsewhere the tape that `compile` replays."""

import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

import kvsift
from kvsift.attention.backend import TORCH
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.scheduler import Scheduler
from kvsift.eviction.options import Mode
from kvsift.eviction.policy import Policy
from kvsift.native import tape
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


RECORDER = graphs.CudaRecorder if DEVICE == "cuda" else graphs.TapeRecorder


def spy_on(owner, method):
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


@contextmanager
def replayed_sizes():
    """Yields a list that, once the block ends, holds the batch size of each replay in it."""
    sizes = []
    with spy_on(graphs.CapturedStep, "__call__") as spy:
        yield sizes
    sizes += [len(call.args[0].tokens) for call in spy.call_args_list]


@pytest.fixture
def captures():
    """A spy on each attempt to capture."""
    with spy_on(RECORDER, "record") as spy:
        yield spy


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Makes a CPU take a GPU's decisions, with the tape in place of the CUDA graph."""
    if DEVICE == "cpu":
        monkeypatch.setattr(graphs, "is_cuda", lambda _: True)
        monkeypatch.setattr(decode, "is_cuda", lambda _: True)
        monkeypatch.setattr(graphs, "CudaRecorder", lambda _: graphs.TapeRecorder())


@pytest.fixture
def model():
    return tiny("llama").to(DEVICE)


def logits_of(model, lengths=(100,), new=8, policy="auto", capturing=ON, replays=True, **options):
    """Also asserts that every decode step was replayed, or with `replays=False` that none was."""
    batch = padded([tokens(length, length) for length in lengths])
    batch = {name: tensor.to(DEVICE) for name, tensor in batch.items()}
    with (
        replayed_sizes() as sizes,
        kvsift.sift(model, policy, budget=48, **capturing, **options) as cache,
    ):
        logits = generate(model, batch, cache, new)[1]
    assert len(sizes) == (new - 1 if replays else 0)
    return logits


def assert_as_without_graphs(model, **options):
    expected = logits_of(model, **options | {"capturing": OFF, "replays": False})
    assert_equal(logits_of(model, **options), expected)


@pytest.mark.parametrize(
    ("family", "mode"), [("llama", {"hold": True}), ("llama", {"cache_bits": 8}), ("gemma2", {})]
)
def test_one_graph_serves_growth_evictions_and_other_prompts(captures, monkeypatch, family, mode):
    if "cache_bits" in mode:
        # The tape's SiLU differs from torch's in the last bit, which can tip a code to the next.
        monkeypatch.delitem(tape._ELEMENTWISE, torch.ops.aten.silu.default)
    model = tiny(family).to(DEVICE)
    assert_as_without_graphs(model, lengths=(200, 7, 60), new=80, **mode)
    assert_as_without_graphs(model, lengths=(5, 90, 30, 31), policy="snapkv", **mode)
    assert captures.call_count == 1


def test_rows_join_and_leave_with_one_capture_for_each_bucket(captures, model):
    def answers(captured):
        options = decode.DecodeOptions(**(ON if captured else OFF))
        engine = PagedEngine(model, Policy.of("auto", 48, Mode(hold=True)), options=options)
        engine.overlaps_steps, scheduler, requests = captured, Scheduler(engine), []
        for row, new in enumerate([40, 9, 30, 5, 20, 12]):
            prompt = Prompt(tokens(30 + 20 * row, row)[0].tolist())
            requests.append(Request(prompt, SamplingParams(max_new_tokens=new)))
            scheduler.waiting.append(requests[-1])
            for _ in range(3):
                scheduler.step()
        scheduler.run()
        return [request.tokens for request in requests]

    with replayed_sizes() as sizes:
        assert answers(captured=True) == answers(captured=False)
    assert set(sizes) == {1, 2, 4}
    assert captures.call_count == 3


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


@pytest.mark.filterwarnings("ignore:.*a forward hook")
def test_graphs_give_way_to_a_users_hook_and_return_without_it(captures, model):
    plain, calls = logits_of(model), []
    hook = model.model.layers[1].register_forward_hook(lambda *call: calls.append(1) or call[2] * 2)
    assert_as_without_graphs(model, replays=False)
    assert len(calls) == 2 * (8 + 1)  # With the late cut.
    hook.remove()
    assert_equal(logits_of(model), plain)
    assert captures.call_count == 1


def test_a_replaced_weight_is_seen(captures, model):
    logits_of(model)
    projection = model.model.layers[0].mlp.up_proj
    projection.weight.data = projection.weight.data * 2
    assert_as_without_graphs(model)
    assert captures.call_count == 2


def waiting(model, _):
    norm = model.model.norm
    norm.forward = lambda hidden: type(norm).forward(norm, hidden) * bool(hidden.isfinite().all())
    return model


def dispatched(model, _):
    """As `device_map` leaves the layers of a model that it spreads over several GPUs."""
    for layer in model.model.layers:
        add_hook_to_module(layer, AlignDevicesHook(execution_device=DEVICE))
    return model


def hooked(model, _):
    model.model.norm.register_forward_hook(lambda *_: None)
    return model


def with_dynamic_rope(*_):
    return tiny("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}).to(DEVICE)


def on_an_old_gpu(model, monkeypatch):
    monkeypatch.setattr(decode, "backend_for", lambda _: TORCH)
    return model


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (waiting, "waits for the GPU"),
        (dispatched, "spread over several devices"),
        (hooked, "forward hook"),
        (with_dynamic_rope, "rotary embedding"),
        (on_an_old_gpu, "Ampere"),
        (lambda *_: tiny("qwen3_5_text").to(DEVICE), "recurrent layers"),
    ],
)
def test_a_gpu_warns_once_of_each_reason_for_no_graphs(
    captures, as_on_a_gpu, model, monkeypatch, change, reason
):
    model = change(model, monkeypatch)
    with pytest.warns(UserWarning, match=f"without CUDA graphs.*{reason}") as caught:
        assert_as_without_graphs(model, lengths=(100, 30), capturing={}, replays=False)
    logits_of(model, capturing={}, replays=False)  # A second warning would be an error.
    assert sum("CUDA graphs" in str(warning.message) for warning in caught) == 1
    assert captures.call_count == 0


def test_a_gpu_warns_that_hidden_states_need_eager_steps(as_on_a_gpu, model):
    with pytest.warns(UserWarning, match="hidden states") as caught, kvsift.sift(model) as cache:
        generate(model, tokens(20).to(DEVICE), cache, output_hidden_states=True)
    assert len(caught) == 1


def test_a_failed_capture_warns_once_and_the_answer_is_right(captures, as_on_a_gpu, model):
    captures.side_effect = RuntimeError("operation not permitted when stream is capturing")
    with pytest.warns(UserWarning, match="without CUDA graphs.*not permitted") as caught:
        assert_as_without_graphs(model, capturing={}, replays=False)
    assert (len(caught), captures.call_count) == (1, 1)


@pytest.mark.parametrize("in_capture", [True, False], ids=["in the capture", "before it"])
def test_smaller_batches_keep_their_graphs_when_one_runs_out_of_memory(
    captures, as_on_a_gpu, model, in_capture
):
    """Under capture, a mixture of experts copies its experts' weights for each row."""
    norm, record, failures, recorders = model.model.norm, captures.side_effect, [], []

    def forward(hidden):
        if len(hidden) >= 4 and (recorders or not in_capture):
            failures.append(len(hidden))
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return type(norm).forward(norm, hidden)

    def recording(recorder, run):
        recorders.append(recorder)
        try:
            return record(recorder, run)
        finally:
            recorders.clear()

    norm.forward, captures.side_effect = forward, recording
    assert_as_without_graphs(model, lengths=(100, 30), capturing={})
    with pytest.warns(UserWarning, match="batch size 4.*out of memory") as caught:
        assert_as_without_graphs(model, lengths=(100, 30, 9), capturing={}, replays=False)
    assert_as_without_graphs(model, lengths=(100, 30), capturing={})
    assert_as_without_graphs(model, capturing={})
    assert (len(caught), failures) == (1, [4])
    first, *_, last = (call.args[0] for call in captures.call_args_list)
    assert (first is not last) == in_capture  # A failed capture's memory pool is given up.


def test_warm_up_goes_on_below_a_size_that_fails(captures, as_on_a_gpu, model):
    record = captures.side_effect

    def all_but_the_first_two(recorder, run):
        if captures.call_count <= 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return record(recorder, run)

    captures.side_effect = all_but_the_first_two
    engine = PagedEngine(model, Policy.of("trail", 48))
    with pytest.warns(UserWarning, match="batch size 8") as caught, replayed_sizes() as sizes:
        engine.warm_up(8)
    engine.warm_up(8)
    assert (len(caught), sizes, captures.call_count) == (1, [2, 1], 4)


def test_a_capture_allocates_its_cublas_workspace_in_the_graphs_pool(monkeypatch):
    """A stand-in for CUDA notes where the workspace lies at each matrix product."""
    cuda, workspace, used = mock.MagicMock(), [], []
    graph = cuda.CUDAGraph()

    def run():
        if not workspace:
            capturing = graph.capture_begin.call_count > graph.capture_end.call_count
            workspace.append("the pool" if capturing else "ordinary memory")
        used.extend(workspace)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", workspace.clear, raising=False)
        graphs.CudaRecorder(torch.device("cuda", 0)).record(run)
    run()
    assert used == ["ordinary memory", "the pool", "ordinary memory"]


@only_cuda
def test_a_graph_outlives_torchs_cublas_workspaces():
    # So long an inner dimension makes cuBLAS split the sum, which takes its workspace.
    left, right = torch.randn(2, 64, 2**16, device="cuda", dtype=torch.bfloat16)
    recorder = graphs.CudaRecorder(torch.device("cuda", 0))
    replay = recorder.record(lambda: left @ right.T)
    expected = replay().clone()
    recorder.record(lambda: right @ left.T)  # It is freed at once, which clears the workspaces.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    bystander = torch.zeros(2**26, device="cuda", dtype=torch.uint8)
    assert torch.equal(replay(), expected)
    assert not bystander.any()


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
    with spy_on(graphs.Graphs, "capture") as attempts:
        assert_as_without_graphs(model, replays=False)
    assert attempts.call_count == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_decodes_as_without_graphs(family):
    model = tiny(family).to(DEVICE)
    if family == "gpt2":  # With a pad token it reads its input ids at each step, to warn of pads.
        model.config.pad_token_id = None
    assert_as_without_graphs(model, lengths=(100, 9, 30))
