"""The default: whichever of kvsift's own scorers suits the prompt."""

from kvsift.eviction.scorer import traits
from kvsift.eviction.scorers.recital import Recital
from kvsift.eviction.scorers.trail import Trail


class Auto(Trail):
    """It takes no options, so that a later release may choose otherwise."""

    _traits = traits(Trail())._replace(for_documents=Recital())

    def __init__(self) -> None:
        super().__init__()
