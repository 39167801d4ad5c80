"""For operators whose output shapes depend on data, so that no plan can hold them.

Such a declaration may give a `staged` function, `staged(run, *arrays, **attributes)`. It settles
the shapes in Python and leaves the work to `run`, which has the signature of `evaluate`. In a
compiled model, that is a compiled program for each operator that it is asked for.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from octavo.dtypes.elements import Array

Evaluate = Callable[[str, Sequence[Any], Mapping[str, Any], int], list[Any]]


def carrying_sizes(sizes: Sequence[Any]) -> Array:
    """Return an empty array with these sizes after its first axis. A plan takes them as symbols."""
    return np.empty((0, *sizes), np.uint8)
