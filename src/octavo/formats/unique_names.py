"""Names for values and nodes, of which a graph may have each only once."""

from collections.abc import Iterable


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys(taken, 0)

    def reserve(self, taken: Iterable[str]) -> None:
        self._uses |= dict.fromkeys(taken, 0)

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}~{self._uses[wanted]}"
        self._uses[name] = 0
        return name
