"""Choosing the engine for a model."""

import warnings
from typing import Any

from kvsift.engine.engine import Engine
from kvsift.engine.stock import StockEngine
from kvsift.eviction.policy import Policy
from kvsift.models.running import unwrap
from kvsift.models.support import CannotEvictError
from kvsift.paged.decode import DEFAULT_DECODING, DecodeOptions
from kvsift.paged.engine import PagedEngine
from kvsift.text.prompts import Prompts


def create_engine(
    model: Any,
    policy: Policy,
    evicts: bool,
    prompts: Prompts | None = None,
    options: DecodeOptions = DEFAULT_DECODING,
) -> Engine[Any]:
    """Unless the work `evicts`, a model that the paged engine refuses runs on its own cache."""
    try:
        return PagedEngine(model, policy, prompts, options)
    except CannotEvictError as error:
        if evicts:
            raise
        if options.compile:
            warnings.warn(f"This model decodes uncompiled, because {error}", stacklevel=4)
        return StockEngine(unwrap(model))
