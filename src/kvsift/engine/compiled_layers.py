"""One compiled decoder layer, shared by all the layers of a model.

Its weights and storage are inputs, and the storage's length is left open. So one graph serves
every layer, budget and prompt length, and builds far sooner than a whole model does.
"""

import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from kvsift.cache.block_pool import Pages
from kvsift.models.patches import Patches
from kvsift.models.runner import current_visitor
from kvsift.models.tuning import Patch, decoder_layers, threaded_linear

# A graph is built for each architecture, batch size and kind of layer in the process.
_DYNAMO_SETTINGS = {"recompile_limit": 256}


class _Activity(threading.local):
    graphs_built = 0
    last_call: tuple[Callable[..., Any], tuple[Any, ...], Any] | None = None


activity = _Activity()


def compiled_modules(model: Any, linears: list[Patch]) -> Iterator[Patch]:
    """`linears` are traced into the layers. The output layer, if among them, is compiled too."""
    head = model.get_output_embeddings()
    if any(module is head for module, _, _ in linears):
        yield head, "forward", partial(_run_head, head)
    for layer in decoder_layers(model):
        inside = set(layer.modules())
        traced = Patches(patch for patch in linears if patch[0] in inside)
        yield layer, "forward", partial(_run_layer, layer, traced)


def _run_head(head: nn.Module, hidden: Tensor) -> Tensor:
    replays = current_visitor().runway.replays
    if replay := replays.get(head):
        return replay([hidden])
    with torch._dynamo.config.patch(_DYNAMO_SETTINGS):
        logits = _compiled(threaded_linear)(head, hidden)
    replays[head] = _replay_of_last_call([hidden], [*head.parameters()], logits)
    return logits


def _run_layer(layer: nn.Module, traced: Patches, /, *args: Any, **kwargs: Any) -> Any:
    visitor = current_visitor()
    replays, (now, pages) = visitor.runway.replays, visitor.next_layer()
    fresh = _tensors_in([*args, *kwargs.values()])
    if replay := replays.get(id(pages)):
        return replay(fresh)
    _leave_length_open(pages)
    with torch._dynamo.config.patch(_DYNAMO_SETTINGS), traced:
        output = _compiled(_layer)(layer, *args, **kwargs, kvsift_step=(now, pages))
    lasting = [*layer.parameters(), *layer.buffers(), now, *_tensors_in([*pages])]
    replays[id(pages)] = _replay_of_last_call(fresh, lasting, output)
    return output


def _replay_of_last_call(
    fresh: list[Tensor], lasting: list[Tensor], output: object
) -> Callable[[list[Tensor]], Tensor] | None:
    """Call the graph directly from now on: torch.compile's checks are a fifth of a CPU step.

    They run again for each runway. None where an input or the output cannot be accounted for.
    """
    call, activity.last_call = activity.last_call, None
    if call is None:
        return None
    graph, inputs, outputs = call
    places = {id(tensor): place for place, tensor in enumerate(fresh)}
    known = places.keys() | map(id, lasting)
    if len(outputs) != 1 or outputs[0] is not output:
        return None
    if any(isinstance(item, Tensor) and id(item) not in known for item in inputs):
        return None
    swaps = [(at, places[id(item)]) for at, item in enumerate(inputs) if id(item) in places]
    fixed = [None if id(item) in places else item for item in inputs]

    def replay(tensors: list[Tensor]) -> Tensor:
        arguments = fixed.copy()
        for at, place in swaps:
            arguments[at] = tensors[place]
        return graph(*arguments)[0]

    return replay


def _tensors_in(values: list[Any]) -> list[Tensor]:
    nested = (value if isinstance(value, tuple) else (value,) for value in values)
    return [item for items in nested for item in items if isinstance(item, Tensor)]


def _layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _inductor(module: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    activity.graphs_built += 1
    graph: Any = compile_fx(module, examples, config_patches={"size_asserts": False})

    def noted(*inputs: Any) -> Any:
        outputs = graph(*inputs)
        activity.last_call = graph, inputs, outputs
        return outputs

    return noted


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, backend=_inductor, fullgraph=True, dynamic=False)


def _leave_length_open(pages: Pages) -> None:
    mark = torch._dynamo.maybe_mark_dynamic
    for part in (pages.keys, pages.values, pages.positions):
        mark(part, 1 if pages.table is None else 0)
    if pages.table is not None:
        mark(pages.table.owners, 0)
        mark(pages.table.pages, 1)
        mark(pages.table.padding, 1)
