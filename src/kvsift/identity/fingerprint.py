"""Records all that a KV cache depends on, so that a saved cache is loaded only by its model."""

from dataclasses import dataclass, replace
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
    """The adapters' scale in each layer. Formats 1 and 2 hold only each adapter's last scale."""
    weights: list[str]
    """A digest of each base weight. Names are left out, since transformers changes them."""
    settings: dict[str, Any] | None = None
    """The configuration's other settings. Documents before format 3 have none."""

    @classmethod
    def of(cls, model: Any, tokenizer: Any) -> "Fingerprint":
        weights = Weights(model)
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
        if "scales" not in fields:  # Formats 1 and 2 list them among the digests, as "scale 2".
            entries = [entry.rpartition(" ") for entry in fields["adapter"]]
            fields["adapter"] = [value for label, _, value in entries if not label]
            fields["scales"] = [float(value) for label, _, value in entries if label]
        return cls(**fields)

    def difference(self, model: Any, tokenizer: Any) -> str | None:
        """Describes the first way in which this fingerprint differs from the model, if any."""
        other = Fingerprint.of(model, tokenizer)
        if change := self.identity.difference(replace(other.identity, embeddings=None)):
            return change
        for field, title in (("quantisation",) * 2, ("dtype",) * 2, ("rotary", "rotary settings")):
            if (ours := getattr(self, field)) != (theirs := getattr(other, field)):
                return f"{title} {ours or 'none'}, not {theirs or 'none'}"
        if self.settings is not None and (change := changed_setting(self.settings, model.config)):
            return change
        if self.adapter != other.adapter:
            description = "another adapter" if other.adapter else "an adapter"
            return description if self.adapter else "no adapter"
        if not self._has_scales(other.scales):
            return "the adapter at another scale"
        fewer, more = sorted((set(self.weights), set(other.weights)), key=len)
        return self.identity.difference(other.identity) if fewer <= more else "other weights"

    def _has_scales(self, scales: list[float]) -> bool:
        if self.settings is not None:
            return self.scales == scales
        return {f"{scale:g}" for scale in self.scales} <= {f"{scale:g}" for scale in scales}


def _quantisation(config: Any) -> dict[str, Any]:
    quantization = getattr(config, "quantization_config", None) or {}
    options = quantization if isinstance(quantization, dict) else quantization.to_dict()
    names = _QUANTISER_OPTIONS + _FOUR_BIT_OPTIONS * bool(options.get("load_in_4bit"))
    return {n: getattr(options[n], "value", options[n]) for n in names if options.get(n)}
