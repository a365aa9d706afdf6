"""Lists the weights that a model is using: the base weights and those of its active adapters."""

import zlib
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

_SAMPLED_VALUES = 256


class AdapterUse(NamedTuple):
    """One layer's use of one PEFT adapter."""

    name: str
    scale: float | None
    is_merged: bool


class Weights:
    """Lists a model's weights. It skips offloaded ones, and quantised ones, as packing varies."""

    def __init__(self, model: Any) -> None:
        modules = list(model.named_modules())
        self.uses = [use for _, module in modules for use in _adapter_uses(module)]
        """The active adapters of each layer, in layer order."""
        adapters, active = set(getattr(model, "peft_config", ())), {use.name for use in self.uses}
        base: dict[int, Tensor] = {}  # The key is the id, so that a tied weight counts once.
        adapter: dict[int, Tensor] = {}
        for path, module in modules:
            for name, weight in vars(module)["_parameters"].items():
                if weight is None or weight.is_meta or not weight.is_floating_point():
                    continue
                if not (owners := adapters.intersection([*path.split("."), name])):
                    base[id(weight)] = weight
                elif owners & active:
                    adapter[id(weight)] = weight
        self.base, self.adapter = list(base.values()), list(adapter.values())

    def adapter_digests(self) -> list[str]:
        """Identifies the active adapters by their weights, whatever their names."""
        return sorted(set(map(digest, self.adapter)))


def _adapter_uses(module: nn.Module) -> list[AdapterUse]:
    layer: Any = module
    if not hasattr(type(layer), "adapter_layer_names") or layer.disable_adapters:
        return []
    # A layer lists every active adapter, even one that does not target it.
    present = {name for part in layer.adapter_layer_names for name in attrgetter(part)(layer)}
    merged, scales = layer.merged_adapters, vars(layer).get("scaling", {})
    names = (name for name in merged or layer.active_adapters if name in present)
    return [AdapterUse(name, scales.get(name), bool(merged)) for name in names]


def digest(weight: Tensor) -> str:
    flat = weight.detach().flatten()
    sample = flat[:: len(flat) // _SAMPLED_VALUES | 1].float().cpu().contiguous()
    return f"{zlib.crc32(sample.numpy().data):08x}"
