"""Run a program as `runtime.executor` does: choose a plan, give it memory, call its entry point."""

from __future__ import annotations

from octavo.dtypes.elements import MAX_AXES
from octavo.export.glue import kv_cache
from octavo.export.glue.handles import release_workspace, take_workspace
from octavo.export.glue.language import Field, Function, Glue, Record, Status, number
from octavo.export.glue.records import NO_INPUT, Model, Plan, Tensor, Workspace
from octavo.export.glue.tensors import (
    Owner,
    aligned,
    allocate,
    dense_data,
    free_tensors,
    own_tensor,
    scalar_value,
)
from octavo.export.glue.workers import wake_workers
from octavo.jit.memory import Pointer
from octavo.jit.values import I64, U8, Index, Vec
from octavo.runtime import frame
from octavo.runtime.executor import FAILURES
from octavo.runtime.plan import CACHE_BYTES, RECORD_ROWS, ROWS_AXIS, SETTINGS, SPARE_ROWS, THREADS

_SPARE_IN, _SPARE_OUT = map(SETTINGS.index, SPARE_ROWS)
_SHAPES_TEXT_BYTES = 240


class _Run(Record):
    """`spare_in` and `spare_out` are the spare rows of the KV caches that come in and go out."""

    model, space, inputs, outputs = Field(Model), Field(Workspace), Field(Tensor), Field(Tensor)
    spare_in, spare_out, is_in_place = number(), number(), number()


@Function
def execute(b: Glue, model: Model, inputs: Tensor, outputs: Tensor, error: Vec) -> Vec:
    """Run on inputs that have been checked. The outputs are all zeros, and stay so on failure."""
    space = Workspace(take_workspace(b, model))
    b.refuse_if(space.is_null, Status.OUT_OF_MEMORY, "there is no memory for a run")
    run = b.local(_Run)
    run.model, run.space, run.inputs, run.outputs = model, space, inputs, outputs
    status = _plan_and_launch(b, run, error)
    release_workspace(b, model, space)
    return status


@Function
def _plan_and_launch(b: Glue, run: _Run, error: Vec) -> Vec:
    b.check(_select_plan(b, run, error))
    plan, inputs = run.space.plan, run.inputs
    with b.when(plan.cache_count > 0):
        run.spare_in = spare = kv_cache.common_spare_rows(b, plan, inputs)
        past = kv_cache.first_past(plan, inputs)
        length = _sizes(run.space)[plan.outputs.item(plan.caches[0]).shape[ROWS_AXIS]]
        left = past.shape[ROWS_AXIS] + spare - length
        with b.when((spare > 0) & (left >= RECORD_ROWS)):
            run.is_in_place = kv_cache.claim_spare_rows(b, plan, inputs)
        with b.when(run.is_in_place.differs(0)):
            run.spare_out = left
            # The kernel refuses to overwrite a past token. Then the caches are copied after all.
            status = _attempt(b, run, error)
            b.return_if(status.differs(Status.INVALID_DATA), status)
            b.clear_message()
            run.is_in_place = 0
        with b.when(kv_cache.is_fed_back(b, past).differs(0)):
            run.spare_out = (length // 2).at_least(64) + RECORD_ROWS
    return _attempt(b, run, error)


@Function
def _select_plan(b: Glue, run: _Run, error: Vec) -> None:
    """Leave the workspace with the first plan that holds, and its sizes."""
    space, program = run.space, run.model.program
    with b.when(~space.plan.is_null):
        b.return_if(_write_shapes(b, run, space.plan).equals(0))
    for _, plan in program.plans.each(program.plan_count):
        _write_shapes(b, run, plan)
        status = _work_out_sizes(b, run, plan, error)
        b.return_if(status.differs(Status.WRONG_SHAPE), status)
    b.refuse(
        Status.WRONG_SHAPE,
        "no plan of this library holds for these inputs, of shapes %s; if the model takes them, "
        "export it again with them as a sample (--inputs)",
        _shapes_text(b, run),
    )


@Function
def _write_shapes(b: Glue, run: _Run, plan: Plan) -> Vec:
    """Write the shapes and the settings as a plan takes them, and return whether any changed."""
    model, space = run.model, run.space
    count, changes = b.variable(0), b.variable(0)

    def append(word: Index) -> None:
        changes.value |= space.shapes[count.value] ^ word
        space.shapes[count.value] = word
        count.value += 1

    for position, tensor in run.inputs.each(model.program.input_count):
        append(tensor.rank + plan.is_scalar[position])
        for axis in b.range(tensor.rank):
            append(tensor.shape[axis])
        with b.when(plan.is_scalar[position].differs(0)):
            append(scalar_value(b, tensor))
    append(len(SETTINGS))
    space.settings = space.shapes + count.value
    known = {THREADS: model.threads, CACHE_BYTES: model.cache_bytes}
    for setting in SETTINGS:
        append(known.get(setting, 0))
    space.frame[frame.SHAPE_WORDS] = count.value
    return changes.value


@Function
def _work_out_sizes(b: Glue, run: _Run, plan: Plan, error: Vec) -> Index | None:
    model, space, words = run.model, run.space, run.space.frame
    is_new, space.plan = plan.address.differs(space.plan.address), 0
    words[frame.TABLE], words[frame.CODE] = plan.table, plan.code
    words[frame.SHAPES] = space.shapes.address
    words[frame.ARENA_BYTES] = -(2**63)  # With too little memory, nothing runs.
    status = b.call(model.program.run, words.address)
    words[frame.SHAPES] = 0
    b.return_if(status.equals(frame.SHAPES_DO_NOT_FIT), Status.WRONG_SHAPE)
    with b.when(status.differs(frame.NEEDS_MEMORY)):
        message = "inputs of shapes %s make too large a tensor; use smaller ones"
        b.refuse(Status.OUT_OF_MEMORY, message, _shapes_text(b, run))
    space.plan = plan
    for constant in b.range(is_new.select(plan.constant_count, 0)):
        words[frame.FRAME_HEADER + constant] = model.weights + plan.constants[constant]
    return None


@Function
def _attempt(b: Glue, run: _Run, error: Vec) -> Vec:
    status, program, copies = _launch(b, run, error), run.model.program, run.space.copies
    for position in b.range(program.input_count):
        with b.when(copies[position].differs(0)):
            b.c("free", copies[position])
            copies[position] = 0
    with b.when(status.differs(Status.OK)):
        free_tensors(b, run.outputs, program.output_count)
    return status


@Function
def _launch(b: Glue, run: _Run, error: Vec) -> None:
    model, space = run.model, run.space
    plan, words, settings = space.plan, space.frame, space.settings
    with b.when(
        settings[_SPARE_IN].differs(run.spare_in) | settings[_SPARE_OUT].differs(run.spare_out)
    ):
        settings[_SPARE_IN], settings[_SPARE_OUT] = run.spare_in, run.spare_out
        b.check(_work_out_sizes(b, run, plan, error))
    with b.when(words[frame.SHARED].differs(0)):
        wake_workers(b, model)
    _reserve_arena(b, space)
    addresses = words + frame.FRAME_HEADER + plan.constant_count
    for position, tensor in run.inputs.each(model.program.input_count):
        addresses[position] = tensor.data
        with b.when(plan.is_past[position].equals(0) | tensor.spare_rows.differs(run.spare_in)):
            addresses[position] = dense_data(b, tensor, space.copies + position)
    _allocate_outputs(b, run, addresses + model.program.input_count, error)
    words[frame.RESUME] = 0
    b.return_if(b.call(model.program.run, words.address).equals(frame.DONE))
    step = plan.step_names[words[frame.RESUME] - 2]
    for cause, (_, text) in FAILURES.items():
        b.refuse_if(
            words[frame.FAILED].equals(cause),
            Status.INVALID_DATA,
            "%.300s: " + text.replace("{}", "%lld"),
            *(step, words[frame.BAD_VALUE], words[frame.BAD_LIMIT]),
        )
    b.refuse(Status.INVALID_DATA, "%.300s: the run cannot go on", step)


def _reserve_arena(b: Glue, space: Workspace) -> None:
    needed = _sizes(space)[space.plan.arena_bytes]
    with b.when(space.arena_bytes < needed):
        # Sizes that creep upward, as a decoder's do, should not need new pages on each run.
        size = needed.at_least(space.arena_bytes + space.arena_bytes // 8)
        b.c("free", space.arena)
        # Kernels multiply unwritten padding by zero, which valgrind would report.
        space.arena = memory = allocate(b, size, 1)
        space.arena_bytes = memory.equals(0).select(0, size)
        message = "this process cannot get %lld bytes of working memory; use smaller inputs"
        b.refuse_if(memory.equals(0), Status.OUT_OF_MEMORY, message, size)
    space.frame[frame.ARENA] = aligned(space.arena)
    space.frame[frame.ARENA_BYTES] = space.arena_bytes


def _allocate_outputs(b: Glue, run: _Run, addresses: Pointer, error: Vec) -> None:
    like, sizes, total = b.local(Tensor), _sizes(run.space), b.variable(0)
    like.shape = b.stack(I64, MAX_AXES)
    for position, output in run.space.plan.outputs.each(run.model.program.output_count):
        for axis in b.range(output.rank):
            like.shape[axis] = sizes[output.shape[axis]]
        is_cache, storage = output.past.differs(NO_INPUT), b.variable(0)
        like.dtype, like.rank = output.dtype, output.rank
        like.spare_rows = is_cache.select(run.spare_out, 0)
        with b.when(is_cache & run.is_in_place.differs(0)):
            storage.value = Owner(run.inputs.item(output.past).owner).storage.address
        result = run.outputs.item(position)
        b.check(own_tensor(b, result, like, storage.value, error))
        addresses[position] = result.data
        total.value += result.bytes
    with b.when((total.value > run.space.max_output_bytes) & (run.model.program.output_count > 1)):
        run.space.max_output_bytes = max_bytes = 2 * total.value
        b.system.keep_freed_memory(b, max_bytes)


def _sizes(space: Workspace) -> Pointer:
    return Pointer.at(space.frame[frame.SIZES], I64)


def _shapes_text(b: Glue, run: _Run) -> Pointer:
    text = b.stack(U8, _SHAPES_TEXT_BYTES)
    _print_shapes(b, text, run.inputs, run.model.program.input_count)
    return text


@Function
def _print_shapes(b: Glue, text: Vec, tensors: Tensor, count: Vec) -> None:
    length = b.variable(0)

    def append(template: str, *values: Vec) -> None:
        remaining = _SHAPES_TEXT_BYTES - length.value
        with b.when(remaining < 32):
            b.print(text + length.value, remaining, "...")
            b.ret(0)
        length.value += b.print(text + length.value, remaining, template, *values)

    def separator(position: Index) -> Vec:
        return b.index(position).equals(0).select(b.word(""), b.word(", "))

    Pointer.at(text, U8)[0] = 0
    for position, tensor in tensors.each(count):
        append("%s[", separator(position))
        for axis in b.range(tensor.rank):
            append("%s%lld", separator(axis), tensor.shape[axis])
        append("]")
