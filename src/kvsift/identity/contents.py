"""Names a model for the store, so that only a model that makes the same keys finds them."""

import hashlib
import json
import secrets
import zlib
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor, nn

from kvsift.identity.settings import rotary_settings
from kvsift.identity.stamp import Stamp

# Reading every weight is slow, so each model's latest checksum is kept with the sample it was for.
_checksums: WeakKeyDictionary[nn.Module, tuple[str, str]] = WeakKeyDictionary()


def store_scope(model: Any, is_lasting: bool) -> str:
    """Returns a digest of the model as it now is, and of the precision that it runs in.

    A lasting store meets other models, so there the digest covers every byte of the weights.
    A private store meets one model, and needs only to notice that it has changed.
    """
    stamp, weights = Stamp(model), list(model.parameters())
    kind = weights[0].device.type
    settings = [
        transformers.__version__,
        sorted({type(module).__qualname__ for module in model.modules()}),
        stamp.settings,
        rotary_settings(model.config),
        getattr(model.config, "quantization_config", None),
        stamp.uses,
        kind,
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        torch.backends.cuda.matmul.fp32_precision,
    ]
    # torch counts the changes that are made to a tensor in place, except through `data`.
    places = [(id(w), w.dtype, 0 if w.is_inference() else w._version) for w in weights]  # noqa: SLF001
    sample = _digest([settings, places, stamp.base.tolist(), stamp.adapter.tolist()])
    if not is_lasting:
        return sample
    if model not in _checksums or _checksums[model][0] != sample:
        _checksums[model] = sample, _checksum_of_weights(model)
    return _digest([settings, _checksums[model][1]])


def _checksum_of_weights(model: nn.Module) -> str:
    tensors = {n: t for n, t in model.state_dict().items() if isinstance(t, Tensor)}
    # Offloaded weights cannot be read here, nor can some quantisers'. Such a model shares nothing.
    if any(t.is_meta or type(t) not in (Tensor, nn.Parameter) for t in tensors.values()):
        return secrets.token_hex()
    return _digest([(name, t.dtype, t.shape, _crc32(t)) for name, t in tensors.items()])


def _crc32(tensor: Tensor) -> int:
    return zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()
