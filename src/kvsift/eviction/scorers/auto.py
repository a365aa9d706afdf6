"""The default: whichever of kvsift's own scorers suits the prompt."""

from kvsift.eviction.scorer import traits
from kvsift.eviction.scorers.recital import Recital
from kvsift.eviction.scorers.trail import Trail

FIRST_AUTO = "trail"
"""What it stood for in files that do not say."""


class Auto(Trail):
    """It takes no options, so that a later release may choose otherwise."""

    stands_for = "trail"
    """With a question in view. Saved documents and run folders record it."""
    _traits = traits(Trail())._replace(for_documents=Recital())

    def __init__(self) -> None:
        super().__init__()
