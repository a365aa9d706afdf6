"""Compiles one decoder layer with torch.compile, and runs all of a model's layers through it.

The weights are inputs, and attention is an opaque operator. So one graph for each batch size serves
every layer, budget and prompt length, and it compiles far faster than a whole model does.
"""

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from kvsift.errors import first_line
from kvsift.models.running import Patches
from kvsift.models.tuning import decoder_layers

# A graph is built for each architecture, batch size and kind of layer in the process.
_DYNAMO_SETTINGS = {"recompile_limit": 256}

_Replay = Callable[[list[Tensor]], Tensor]


class CompileError(Exception):
    """torch.compile failed. The model can still decode uncompiled."""


class _Activity(threading.local):
    graphs_built = 0
    last_call: tuple[Callable[..., Any], tuple[Any, ...], Any] | None = None


activity = _Activity()


def why_not_compiled(model: nn.Module) -> str | None:
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not quantizer.is_compileable:
        return f"{type(quantizer).__name__} does not compile"
    if not (layers := decoder_layers(model)):
        return "its decoder layers were not found"
    if any(hasattr(layer, "_hf_hook") for layer in layers):
        return "it is offloaded or spread over several devices"
    return None


class CompiledLayers:
    """A model's compiled layers. They skip torch's guards, so discard them if the model changes."""

    def __init__(self, model: Any) -> None:
        # For each batch size, this maps a layer to the direct call of its graph.
        self._replays: dict[int, dict[nn.Module, _Replay | None]] = {}
        self._current: dict[nn.Module, _Replay | None] = {}
        self._patches = Patches(
            (layer, "forward", partial(self._run, layer)) for layer in decoder_layers(model)
        )

    @property
    def sizes(self) -> list[int]:
        """Returns the batch sizes that have been compiled."""
        return [rows for rows, replays in self._replays.items() if replays]

    def for_rows(self, rows: int) -> Patches:
        self._current = self._replays.setdefault(rows, {})
        return self._patches

    def _run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        activations = _tensors_in([*args, *kwargs.values()])
        if replay := self._current.get(module):
            return replay(activations)
        dynamo = torch._dynamo
        try:
            with dynamo.config.patch(_DYNAMO_SETTINGS):
                output = _compiled()(module, *args, **kwargs)
        except (dynamo.exc.TorchDynamoException, dynamo.exc.FailOnRecompileLimitHit) as error:
            raise CompileError(first_line(getattr(error, "inner_exception", error))) from error
        weights = [*module.parameters(), *module.buffers()]
        self._current[module] = _replay_of_last_call(activations, weights, output)
        return output


def _replay_of_last_call(
    activations: list[Tensor], weights: list[Tensor], output: object
) -> _Replay | None:
    """Returns a direct call of the graph that just ran. Guards would add 15% to a bfloat16 step.

    The result is None unless each of the graph's tensor inputs is among `activations` or `weights`,
    and its only output is `output`.
    """
    call, activity.last_call = activity.last_call, None
    if call is None:
        return None
    graph, inputs, outputs = call
    indices = {id(tensor): index for index, tensor in enumerate(activations)}
    expected_ids = indices.keys() | map(id, weights)
    unexpected = any(isinstance(item, Tensor) and id(item) not in expected_ids for item in inputs)
    if unexpected or len(outputs) != 1 or outputs[0] is not output:
        return None
    swaps = [(slot, indices[id(item)]) for slot, item in enumerate(inputs) if id(item) in indices]
    fixed = [None if id(item) in indices else item for item in inputs]

    def replay(tensors: list[Tensor]) -> Tensor:
        arguments = fixed.copy()
        for slot, index in swaps:
            arguments[slot] = tensors[index]
        return graph(*arguments)[0]

    return replay


def _tensors_in(values: list[Any]) -> list[Tensor]:
    nested = (value if isinstance(value, tuple) else (value,) for value in values)
    return [item for items in nested for item in items if isinstance(item, Tensor)]


def _layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs, kvsift_compiled=True)


def _inductor(module: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    activity.graphs_built += 1
    graph: Any = compile_fx(module, examples, config_patches={"size_asserts": False})

    def run_and_record(*inputs: Any) -> Any:
        outputs = graph(*inputs)
        activity.last_call = graph, inputs, outputs
        return outputs

    return run_and_record


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(_layer, backend=_inductor, fullgraph=True, dynamic=False)
