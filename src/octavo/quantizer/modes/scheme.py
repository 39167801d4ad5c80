"""What the ways to quantize have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Protocol

from octavo.quantizer.editing import Editor
from octavo.quantizer.layers import Layer

# With `int8 weights` a layer is stored in eight bits, and computed in float.
Precision = Literal["int4", "int8 static", "int8 dynamic", "int8 weights", "float"]

# A refinement that costs speed on x86 without VNNI, where smaller integers multiply faster.
LAST_BIT = "the last bit"


class Scheme(Protocol):
    """A way to quantize one model. It keeps what it works out, so that applying it again is quick.

    `refinements` are steps that usually help, and whether each is in use. They are tried on samples
    where there are some.
    """

    refinements: dict[str, bool]

    def precision_of(self, layer: Layer) -> Precision:
        """Say what `apply` does to a layer."""

    def apply(self, editor: Editor, layers: Sequence[Layer]) -> None:
        """Rewrite these layers."""
