"""Check the tensors that a caller gives, and allocate and free those that it is given."""

from __future__ import annotations

import math

from octavo.dtypes.elements import MAX_AXES
from octavo.export.glue.language import Field, Function, Glue, Record, Status, Word, number
from octavo.export.glue.records import ScalarType, Tensor, library_of
from octavo.export.scalar_types import CODE_COUNT, code_of
from octavo.jit.memory import Pointer
from octavo.jit.values import BOOL, I64, Index, Vec
from octavo.runtime.plan import ROWS_AXIS

ALIGNMENT = 128
_CACHE_RANK = ROWS_AXIS + 2
_MAX_BYTES = 2**59


class Storage(Record):
    """Elements follow this. A KV cache's storage has a reference from each run that extended it."""

    references = number()

    @property
    def data(self) -> Vec:
        return aligned(self.end().address)


class Owner(Record):
    """What a tensor's `owner` points to. The shape follows it."""

    library, storage, spare_rows, is_continued = number(), Field(Storage), number(), number()


def aligned(address: Vec) -> Vec:
    return address + (ALIGNMENT - 1) & -ALIGNMENT


def scalar_type(b: Glue, code: Vec) -> ScalarType:
    return library_of(b).scalar_types.item(code)


def refuse_unknown_type(b: Glue, code: Vec, label: Word) -> None:
    is_listed = (code >= 0) & (code < CODE_COUNT)
    unknown = ~is_listed | scalar_type(b, is_listed.select(code, 0)).size.equals(0)
    b.refuse_if(unknown, Status.WRONG_DTYPE, "%s has the unknown dtype %lld", label, code)


@Function
def allocate(b: Glue, size: Vec, is_zeroed: Vec) -> Vec:
    """Return memory with room to align `size` bytes after a small record, or 0."""
    b.return_if((size < 0) | (size > _MAX_BYTES))
    start, padded = b.variable(0), size + 2 * ALIGNMENT
    for zeroed in b.either(is_zeroed.differs(0)):
        start.value = b.c("calloc", padded, 1) if zeroed else b.c("malloc", padded)
    with b.when(start.value.differs(0)):
        b.system.prefer_huge_pages(b, start.value, size)
    return start.value


@Function
def byte_count(b: Glue, tensor: Tensor, spare_rows: Vec) -> Index:
    """Return the bytes of a dtype and a shape with so many spare rows, or -1 if it is absurd."""
    total, is_empty = b.variable(scalar_type(b, tensor.dtype).size), b.variable(b.constant(0, BOOL))
    for axis in b.range(tensor.rank):
        size, spare = tensor.shape[axis], b.index(axis).equals(ROWS_AXIS).select(spare_rows, 0)
        b.return_if((size < 0) | (size.at_least(spare) > _MAX_BYTES), -1)
        size += spare
        b.return_if(size > _MAX_BYTES // total.value, -1)
        is_empty.value |= size.equals(0)
        total.value *= size.at_least(1)
    return is_empty.value.select(0, total.value)


@Function
def check_tensor(b: Glue, tensor: Tensor, label: Vec, error: Vec) -> None:
    """Make sure that the fields agree with one another, so that the elements can be read."""
    invalid, wrong_shape = Status.INVALID_ARGUMENT, Status.WRONG_SHAPE
    b.refuse_if(tensor.is_null, invalid, "%s is null", label)
    refuse_unknown_type(b, tensor.dtype, label)
    rank, spare = tensor.rank, tensor.spare_rows
    b.refuse_if((rank < 0) | (rank > MAX_AXES), wrong_shape, "%s has rank %lld", label, rank)
    b.refuse_if((rank > 0) & tensor.shape.address.equals(0), invalid, "%s has a null shape", label)
    b.refuse_if(
        (spare < 0) | (spare > 0) & rank.differs(_CACHE_RANK),
        wrong_shape,
        "%s has %lld spare rows; set them to 0 unless it is a KV cache",
        *(label, spare),
    )
    size = byte_count(b, tensor, spare)
    b.refuse_if(size < 0, wrong_shape, "%s has a size that is negative or too large", label)
    b.refuse_if(
        size.differs(tensor.bytes),
        wrong_shape,
        "%s has %lld bytes, but its dtype and shape take %lld",
        *(label, tensor.bytes, size),
    )
    b.refuse_if((size > 0) & tensor.data.equals(0), invalid, "%s has null data", label)


@Function
def scalar_value(b: Glue, tensor: Tensor) -> Vec:
    """Return the one integer or truth value of a checked tensor, or else a negative number."""
    known, word = scalar_type(b, tensor.dtype), b.stack(I64, 1)
    b.return_if(tensor.bytes.differs(known.size), -1)
    word[0] = 0
    b.c("memmove", word, tensor.data, known.size)
    b.return_if(tensor.dtype.equals(code_of("bool")), b.index(word[0].differs(0)))
    return ((known.lowest < 0) & (word[0] > known.highest)).select(-1, word[0])


@Function
def own_tensor(b: Glue, result: Tensor, like: Tensor, storage: Storage, error: Vec) -> None:
    """Fill `result` with a dtype, shape and spare rows, and with new storage unless it is given."""
    size = byte_count(b, like, like.spare_rows)
    owner, used = (
        Owner(b.c("calloc", len(Owner.FIELDS) + like.rank, 8)),
        b.variable(storage.address),
    )
    with b.when(storage.is_null & ~owner.is_null):
        used.value = allocate(b, size, 0)
        with b.when(used.value.differs(0)):
            Storage(used.value).references = 0
    storage = Storage(used.value)
    with b.when(owner.is_null | storage.is_null):
        b.c("free", owner)
        b.refuse(Status.OUT_OF_MEMORY, "there is no memory for an output; use smaller inputs")
    storage.field("references").atomic("add", b.index(1))
    owner.library, owner.storage, owner.spare_rows = library_of(b), storage, like.spare_rows
    for axis in b.range(like.rank):
        owner.end()[axis] = like.shape[axis]
    result.dtype, result.rank, result.shape = like.dtype, like.rank, owner.end()
    result.data, result.bytes, result.spare_rows = storage.data, size, like.spare_rows
    result.owner = owner


@Function
def free_tensors(b: Glue, tensors: Tensor, count: Vec) -> None:
    for _, tensor in tensors.each(tensors.is_null.select(0, count)):
        with b.when(~(owner := Owner(tensor.owner)).is_null):
            with b.when(owner.storage.field("references").atomic("sub", b.index(1)).equals(1)):
                b.c("free", owner.storage)
            b.c("free", owner)
            tensor.clear()


@Function
def copy_densely(b: Glue, tensor: Tensor, destination: Vec) -> None:
    """Copy a checked tensor's elements, without its spare rows."""
    size = byte_count(b, tensor, 0)
    b.return_if(size.equals(0))
    heads = b.variable(1)
    with b.when(tensor.spare_rows > 0):
        heads.value = math.prod(tensor.shape[axis] for axis in range(ROWS_AXIS))
    used, stride = size // heads.value, tensor.bytes // heads.value
    for head in b.range(heads.value):
        b.c("memmove", destination + head * used, tensor.data + head * stride, used)


def dense_data(b: Glue, tensor: Tensor, copy: Pointer) -> Vec:
    """Return the address of a tensor's elements, in `copy[0]` if they had spare rows to lose."""
    data = b.variable(tensor.data)
    with b.when(tensor.spare_rows > 0):
        copy[0] = memory = allocate(b, byte_count(b, tensor, 0), 0)
        b.refuse_if(memory.equals(0), Status.OUT_OF_MEMORY, "there is no memory to copy an input")
        data.value = aligned(memory)
        copy_densely(b, tensor, data.value)
    return data.value
