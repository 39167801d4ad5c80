"""Make and destroy a handle: its weights, its threads, and the workspaces of its runs."""

from __future__ import annotations

from collections.abc import Sequence

from octavo.export.glue import checksum
from octavo.export.glue.language import Function, Glue, Status
from octavo.export.glue.records import MappedFile, Model, Program, Worker, Workspace, library_of
from octavo.export.glue.systems import LOCK_WORDS
from octavo.export.glue.tensors import ALIGNMENT, aligned
from octavo.export.glue.workers import is_forked, start_workers, stop_workers
from octavo.jit.values import I64, Index, Vec
from octavo.runtime import frame


def new_model(b: Glue, program: Program, threads: Index) -> Model:
    model = Model(_new_model(b, program, threads))
    b.refuse_if(model.is_null, Status.OUT_OF_MEMORY, "there is no memory for a handle")
    return model


@Function
def _new_model(b: Glue, program: Program, threads: Vec) -> Vec:
    records = len(MappedFile.FIELDS), threads * len(Worker.FIELDS)
    sizes = (len(Model.FIELDS), LOCK_WORDS, LOCK_WORDS, frame.queue_words(threads), *records)
    first, *parts = _zeroed_parts(b, sizes)
    model = Model(first)
    model.lock, model.alarm, model.queue, model.mapping, model.workers = parts
    model.program, model.weights, model.threads = program, program.weights, threads
    b.system.create_locks(b, model.lock, model.alarm)
    start_workers(b, model)
    return first


@Function
def map_weights(b: Glue, model: Model, path: Vec, error: Vec) -> None:
    library, mapping = library_of(b), model.mapping
    cure = "it is damaged, or was exported with another library"
    b.system.open_file(b, path, mapping)
    mapping.size = size = b.system.file_size(b, mapping)
    b.refuse_if(
        size.differs(library.weights_bytes),
        Status.WRONG_WEIGHTS,
        f'"%s" is not a file of the %lld bytes that this library reads; {cure}',
        *(path, library.weights_bytes),
    )
    b.system.map_file(b, path, mapping)
    found = b.stack(I64, checksum.WORDS)
    checksum.emit_checksum(b, mapping.start, size, found)
    b.refuse_if(
        b.c_int("memcmp", found, library.checksum, 8 * checksum.WORDS).differs(0),
        Status.WRONG_WEIGHTS,
        f'"%s" does not match the checksum in this library; {cure}',
        path,
    )
    model.weights = mapping.start


def refuse_truncated(b: Glue, model: Model) -> None:
    """Reading a mapping past the end of its file would raise a signal."""
    b.refuse_if(
        b.system.file_size(b, model.mapping).differs(model.mapping.size),
        Status.WRONG_WEIGHTS,
        "the weights file was written to while it was open; open it again, and replace it "
        "only by renaming",
    )


@Function
def destroy_model(b: Glue, model: Model) -> None:
    with b.when(~is_forked(b, model)):
        stop_workers(b, model)
        b.system.destroy_locks(b, model.lock, model.alarm)
    with b.loop() as proceed_if:
        proceed_if(~(space := model.idle).is_null)
        model.idle = space.following
        b.c("free", space.arena)
        b.c("free", space)
    with b.when(model.mapping.start.differs(0)):
        b.system.unmap_file(b, model.mapping)
    with b.when(model.mapping.is_open.differs(0)):
        b.system.close_file(b, model.mapping)
    b.c("free", model)


@Function
def take_workspace(b: Glue, model: Model) -> Vec:
    """Return one that no other run is using, or 0 if there is no memory."""
    b.c(b.system.acquire, model.lock)
    with b.when(~(idle := model.idle).is_null):
        model.idle = idle.following
    b.c(b.system.release, model.lock)
    b.return_if(~idle.is_null, idle.address)
    program = model.program
    counts = program.frame_words, program.shape_words, program.input_count, program.size_words
    first, *parts, sizes = _zeroed_parts(b, (len(Workspace.FIELDS), *counts))
    space = Workspace(first)
    space.frame, space.shapes, space.copies = parts
    words = space.frame
    words[frame.SIZES], words[frame.QUEUE] = sizes, model.queue.address
    words[frame.BUDGET] = 2**63 - 1
    return first


def release_workspace(b: Glue, model: Model, space: Workspace) -> None:
    b.c(b.system.acquire, model.lock)
    space.following, model.idle = model.idle, space
    b.c(b.system.release, model.lock)


def _zeroed_parts(b: Glue, word_counts: Sequence[Index]) -> list[Vec]:
    """Allocate arrays on cache lines of their own, to be freed with the first, or return 0."""
    sizes = [8 * b.index(count) for count in word_counts]
    parts = [b.c("calloc", sum(sizes, b.index(ALIGNMENT * len(sizes))), 1)]
    b.return_if(parts[0].equals(0))
    for size in sizes[:-1]:
        parts.append(aligned(parts[-1] + size))
    return parts
