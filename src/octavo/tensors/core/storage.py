"""The memory that a quantized tensor shares with its views, and the weights prepacked from it.

Prepacked weights are a copy, so they must learn of every write. Octavo's own writes report
themselves. Other libraries reach the memory only through a loan, since neither DLPack nor
`np.add.at` respects a read-only flag. While a loan lasts, each product compares the lent elements
with a snapshot of them.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from octavo.dtypes.elements import Array
from octavo.tensors.core.nibbles import Nibbles, element_addresses

if TYPE_CHECKING:
    from octavo.tensors.core.tensor import Tensor

Data = Array | Nibbles

# A write to more than one element in this many discards all prepacked weights.
REPACKED_SHARE = 16
_BASIC = (int, slice, type(None), type(...))


class Prepacked(Protocol):
    size: int

    def absorb_write(self, addresses: Array) -> bool:
        """Take note of a write, or return False to be discarded."""


class _Lent:
    """The base of every array that refers to lent memory, so it lives as long as the loan."""

    def __init__(self, array: Array) -> None:
        self._array, self.__array_interface__ = array, array.__array_interface__


@dataclass(eq=False)
class _Loan:
    lent: weakref.ref[_Lent]
    region: Data
    snapshot: Array | None


class Storage:
    """`prepacked` is keyed by a view's geometry. Nothing here keeps a tensor alive."""

    __slots__ = ("_prune_at", "_tensors", "loans", "prepacked", "size")

    def __init__(self, owner: Tensor) -> None:
        self.size: int = owner.size
        self.prepacked: dict[Hashable, Any] = {}
        self.loans: list[_Loan] = []
        self._tensors, self._prune_at = [weakref.ref(owner)], 16

    def add_view(self, view: Tensor) -> None:
        self._tensors.append(weakref.ref(view))
        if len(self._tensors) > self._prune_at:
            self._tensors = [tensor for tensor in self._tensors if tensor() is not None]
            self._prune_at = 2 * len(self._tensors) + 16

    def tensors(self) -> list[Tensor]:
        return [tensor for held in self._tensors if (tensor := held()) is not None]

    def record_write(self, data: Data, key: Any = ...) -> None:
        """Tell the prepacked weights that `data[key]` has changed."""
        packed: set[Prepacked] = set(filter(None, self.prepacked.values()))
        addresses = _written_addresses(data, key, self.size // REPACKED_SHARE) if packed else None
        if addresses is None:
            self.prepacked = {}
        elif addresses.size:
            kept = {weights for weights in packed if weights.absorb_write(addresses)}
            self.prepacked = {view: w for view, w in self.prepacked.items() if w in kept}

    def lend(self, region: Data, array: Array) -> Array:
        """Return `array`, through which `region` can be reached, for use outside the tensor."""
        self.check_loans(ended_only=True)
        lent = _Lent(array)
        snapshot = _bytes_of(region).copy("K") if self.prepacked else None
        self.loans.append(_Loan(weakref.ref(lent), region, snapshot))
        return np.asarray(lent)

    def lend_forever(self, region: Data) -> None:
        """Watch memory that belongs to someone else."""
        self.loans.append(_Loan(weakref.ref(_NEVER_RETURNED), region, None))

    def check_loans(self, *, ended_only: bool = False) -> None:
        """Record what borrowers have written, and forget the loans that have ended."""
        ended = {loan for loan in self.loans if loan.lent() is None}
        for loan in ended if ended_only else self.loans:
            current = _bytes_of(loan.region)
            if loan.snapshot is not None:
                if _same_bytes(current, loan.snapshot):
                    continue
                changed = current != loan.snapshot if current is loan.region else ...
                self.record_write(loan.region, changed)
            loan.snapshot = None if loan in ended else current.copy("K")
        self.loans = [loan for loan in self.loans if loan not in ended]


_NEVER_RETURNED = _Lent(np.empty(0))


def start_address(data: Data) -> int:
    """Return where the first element is: in nibbles for `Nibbles`, as their strides are."""
    return data.offset if isinstance(data, Nibbles) else data.ctypes.data


def _bytes_of(region: Data) -> Array:
    return region.packed[region.span()] if isinstance(region, Nibbles) else region


def _same_bytes(a: Array, b: Array) -> bool:
    a, b = a.ravel("K"), b.ravel("K")
    word = np.uint8 if a.nbytes % 8 else np.uint64
    return np.array_equal(a.view(word), b.view(word))


def _written_addresses(data: Data, key: Any, limit: int) -> Array | None:
    """Return the address of each element of `data[key]`, unless they are more than `limit`."""
    items = key if type(key) is tuple else (key,)
    if all(type(item) in _BASIC for item in items):
        view = items if ... in items else (*items, ...)
        data, key = (data.select(lambda x: x[view]) if type(data) is Nibbles else data[view]), ...
    if np.broadcast_to(np.False_, data.shape)[key].size > limit:
        return None
    start = start_address(data)
    return element_addresses(start, data.shape, data.strides, lambda x: x[key]).ravel()
