"""All that cached keys and values depend on, so that they return only to their own model."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from kvsift.identity.model import Identity
from kvsift.identity.settings import changed_setting, rotary_settings, settings_of
from kvsift.identity.weights import Weights, digest

_QUANTISER_OPTIONS = ("quant_method", "bits", "group_size", "load_in_4bit", "load_in_8bit")
_FOUR_BIT_OPTIONS = ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant")


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    identity: Identity
    rotary: dict[str, Any]
    quantisation: dict[str, Any]
    dtype: str
    adapter: list[str]
    """Digests of the active adapters' weights."""
    scales: list[float]
    """The adapters' scale in each layer. Before format 3, each adapter's in its last layer."""
    weights: list[str]
    """A digest of each of the model's own. Their names are left out, since releases change them."""
    settings: dict[str, Any] | None = None
    """The configuration's other settings. Documents before format 3 have none."""

    @classmethod
    def of(cls, model: Any, tokenizer: Any) -> "Fingerprint":
        weights = Weights.of(model)
        return cls(
            identity=Identity.of(model.config, tokenizer, model),
            rotary=rotary_settings(model.config),
            quantisation=_quantisation(model.config),
            dtype=str(model.dtype).removeprefix("torch."),
            adapter=weights.adapter_digests(),
            weights=sorted(set(map(digest, weights.base))),
            settings=settings_of(model.config),
            scales=[use.scale for use in weights.uses if use.scale is not None],
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Fingerprint":
        fields = fields | {"identity": Identity(**fields["identity"])}
        if "scales" not in fields:  # Before format 3 they stood among the digests, as "scale 2".
            entries = [entry.rpartition(" ") for entry in fields["adapter"]]
            fields["adapter"] = [value for label, _, value in entries if not label]
            fields["scales"] = [float(value) for label, _, value in entries if label]
        return cls(**fields)

    def difference(self, model: Any, tokenizer: Any) -> str | None:
        """Names the first thing that this fingerprint has and the model has not."""
        other = Fingerprint.of(model, tokenizer)
        if found := self.identity.difference(dataclasses.replace(other.identity, embeddings=None)):
            return found
        for what, title in (("quantisation",) * 2, ("dtype",) * 2, ("rotary", "rotary settings")):
            if (ours := getattr(self, what)) != (theirs := getattr(other, what)):
                return f"{title} {ours or 'none'}, not {theirs or 'none'}"
        if self.settings is not None and (found := changed_setting(self.settings, model.config)):
            return found
        if self.adapter != other.adapter:
            both = "another adapter" if other.adapter else "an adapter"
            return both if self.adapter else "no adapter"
        if not self._has_scales(other.scales):
            return "the adapter at another scale"
        fewer, more = sorted((set(self.weights), set(other.weights)), key=len)
        return self.identity.difference(other.identity) if fewer <= more else "other weights"

    def _has_scales(self, scales: list[float]) -> bool:
        if self.settings is not None:
            return self.scales == scales
        return {f"{scale:g}" for scale in self.scales} <= {f"{scale:g}" for scale in scales}


def _quantisation(config: Any) -> dict[str, Any]:
    given = getattr(config, "quantization_config", None) or {}
    options = given if isinstance(given, dict) else given.to_dict()
    names = _QUANTISER_OPTIONS + _FOUR_BIT_OPTIONS * bool(options.get("load_in_4bit"))
    return {n: getattr(options[n], "value", options[n]) for n in names if options.get(n)}
