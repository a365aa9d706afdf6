"""A connector is the words between a prompt's text and its repetition."""

import re
from dataclasses import dataclass

from kvsift.errors import KvsiftError, require_choice
from kvsift.io.texts import Markup, require_text

BLANK_LINE = "\n\n"
_CUE = "Pay attention to these key tokens: "
_NEW_TURN = Markup("<|im_end|>\n<|im_start|>user\n")


@dataclass(frozen=True)
class Connector:
    before: tuple[str, ...] = ()
    after: str = ""

    @classmethod
    def of(cls, connector: str) -> "Connector":
        """Parses a connector's name or text. The repetition goes at {}, or else at the end."""
        # A lone word is likelier a misspelt name than a text.
        if re.fullmatch(r"[A-Za-z-]+", require_text("connector", connector)):
            require_choice("connector", connector, NAMED)
            return NAMED[connector]
        if connector.count("{}") > 1:
            raise KvsiftError(f"The connector {connector!r} may hold {{}} only once.")
        if "{}" not in connector:
            connector += "{}" if connector[-1].isspace() else " {}"
        before, _, after = connector.lstrip().partition("{}")
        return cls((before,), after)

    def joining(self, text: str, repeated: str) -> tuple[str, ...]:
        """Returns the parts of the rewritten text."""
        return (text, BLANK_LINE, *self.before, repeated, self.after) if repeated else (text,)


NAMED = {
    "natural": Connector((_CUE,)),
    "chatml": Connector((_NEW_TURN,)),
    "both": Connector((_NEW_TURN, _CUE)),
    "none": Connector(),
    "xml": Connector(("<key_tokens>",), "</key_tokens>"),
    "technical": Connector(
        ("Tokens of the input with the highest information content, in order: ",)
    ),
}
