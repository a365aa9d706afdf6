"""All that cached keys and values depend on, so that they return only to their own model."""

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvsift.models.identity import Identity

_SAMPLED_NUMBERS = 256
_QUANTISER_OPTIONS = ("quant_method", "bits", "group_size", "load_in_4bit", "load_in_8bit")
_FOUR_BIT_OPTIONS = ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant")


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    identity: Identity
    rotary: dict[str, Any]
    quantisation: dict[str, Any]
    dtype: str
    adapter: list[str]
    """Digests of the active adapters' weights, and their scales."""
    weights: list[str]
    """A digest of each of the model's own. Their names are left out, since releases change them."""

    @classmethod
    def of(cls, model: Any, tokenizer: Any) -> "Fingerprint":
        adapters, active = set(getattr(model, "peft_config", ())), _active_adapters(model)
        own, added = set(), {f"scale {scale:g}" for scale in active.values() if scale}
        for name, weight in model.named_parameters():
            # Quantised weights are packed anew for each device, and offloaded ones are not here.
            if weight.is_meta or not weight.is_floating_point():
                continue
            if not (owners := adapters.intersection(name.split("."))):
                own.add(_digest(weight))
            elif owners & active.keys():
                added.add(_digest(weight))
        return cls(
            identity=Identity.of(model.config, tokenizer, model),
            rotary=rotary_settings(model.config),
            quantisation=_quantisation(model.config),
            dtype=str(model.dtype).removeprefix("torch."),
            adapter=sorted(added),
            weights=sorted(own),
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Fingerprint":
        fields = fields | {"identity": Identity(**fields["identity"])}
        return cls(**fields)

    def difference(self, other: "Fingerprint") -> str | None:
        """What this has and `other` has not."""
        if found := self.identity.difference(dataclasses.replace(other.identity, embeddings=None)):
            return found
        for what, title in (("quantisation",) * 2, ("dtype",) * 2, ("rotary", "rotary settings")):
            if (ours := getattr(self, what)) != (theirs := getattr(other, what)):
                return f"{title} {ours or 'none'}, not {theirs or 'none'}"
        if self.adapter != other.adapter:
            both = "another adapter" if other.adapter else "an adapter"
            return both if self.adapter else "no adapter"
        fewer, more = sorted((set(self.weights), set(other.weights)), key=len)
        return self.identity.difference(other.identity) if fewer <= more else "other weights"


def rotary_settings(config: Any) -> dict[str, Any]:
    def stated(settings: dict[str, Any]) -> dict[str, Any]:
        return {
            name: stated(value) if isinstance(value, dict) else value
            for name, value in settings.items()
            if value is not None and name != "type"
            if (name, value) != ("partial_rotary_factor", 1)
        }

    return stated(getattr(config.get_text_config(), "rope_parameters", None) or {})


def _quantisation(config: Any) -> dict[str, Any]:
    given = getattr(config, "quantization_config", None) or {}
    options = given if isinstance(given, dict) else given.to_dict()
    names = _QUANTISER_OPTIONS + _FOUR_BIT_OPTIONS * bool(options.get("load_in_4bit"))
    return {n: getattr(options[n], "value", options[n]) for n in names if options.get(n)}


def _active_adapters(model: Any) -> dict[str, float | None]:
    """By name, with the scale where it has one."""
    return {
        name: getattr(layer, "scaling", {}).get(name)
        for layer in model.modules()
        if hasattr(layer, "adapter_layer_names") and not layer.disable_adapters
        for name in layer.active_adapters
    }


def _digest(weight: Tensor) -> str:
    flat = weight.detach().flatten()
    sample = flat[:: len(flat) // _SAMPLED_NUMBERS | 1].float().cpu().contiguous()
    return f"{zlib.crc32(sample.numpy().data):08x}"
