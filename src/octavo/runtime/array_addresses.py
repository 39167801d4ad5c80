"""Write the addresses of a list of arrays into a frame, through Python's stable C API.

Asking each array in Python takes a microsecond, and a decoder has over a hundred.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from octavo.jit import cache as code_cache
from octavo.jit import targets
from octavo.jit.memory import Pointer
from octavo.jit.targets.target import Target
from octavo.jit.values import I32, I64

if TYPE_CHECKING:
    from octavo.jit.builder import Builder

_API = ("PyList_Size", "PyList_GetItem", "PyObject_GetBuffer", "PyBuffer_Release")
# A `Py_buffer` has fewer words than this, and its first is the address of the memory.
_BUFFER_WORDS = 16


def address_writer(arrays: list[Any], words: int) -> Callable[[], object]:
    """Return a function that writes the address of each item that `arrays` then holds, from the
    address `words` on. It raises ValueError if one is not contiguous."""
    function, api = _loaded()
    return partial(function, api, ctypes.py_object(arrays), ctypes.c_void_p(words))


def load_address_writer(target: Target) -> str:
    """Make sure that the native function is compiled, and return its key."""
    key = code_cache.key_of("array addresses", target)
    code_cache.load(key, lambda function: _emit(function(code_cache.symbol(key), 3)), target)
    return key


@cache
def _loaded() -> tuple[Callable[..., object], Any]:
    """A `PYFUNCTYPE` keeps the GIL, and raises the exception that the function leaves."""
    address = code_cache.address(load_address_writer(targets.current()))
    api = (ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p) for name in _API)
    return ctypes.PYFUNCTYPE(None)(address), (ctypes.c_void_p * len(_API))(*api)


def _emit(b: Builder) -> None:
    api, arrays, words = Pointer.at(b.arguments[0], I64), *b.arguments[1:]
    length, item_at, get_buffer, release = (api[i] for i in range(len(_API)))
    view = b.stack(I64, _BUFFER_WORDS)
    for i in b.range(b.call(length, arrays)):
        failed = b.call(get_buffer, b.call(item_at, arrays, i), view.address, 0).cast(I32)
        with b.when(failed.differs(0), rarely=True):
            b.ret(0)
        word = Pointer.at(words, I64) + i
        # Writing even the same value would take the line out of the workers' caches.
        with b.when(word[0].differs(view[0])):
            word[0] = view[0]
        b.call(release, view.address)
    b.ret(0)
