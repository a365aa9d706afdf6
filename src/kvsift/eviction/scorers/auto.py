"""The default: whichever of kvsift's own scorers suits the prompt."""

from kvsift.eviction.scorer import traits
from kvsift.eviction.scorers.linger import Linger
from kvsift.eviction.scorers.recital import Recital

FIRST_AUTO = "trail"
"""What it stood for in files that do not say."""


class Auto(Linger):
    """It takes no options, so that a later release may choose otherwise."""

    stands_for = "linger"
    """With a question in view. Saved documents and run folders record it."""
    _traits = traits(Linger())._replace(for_documents=Recital())
