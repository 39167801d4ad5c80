"""The structs of a library: those of its header, its constants, and what it allocates."""

from octavo.export.glue.language import Field, Glue, Record, array, number
from octavo.jit.values import F32, I32

PER_TENSOR = -1
ANY_SIZE = -1
NO_INPUT = -1


# These three are in the header, and in the C# sources.
class Tensor(Record):
    dtype, rank, shape = number(), number(), array()
    data, bytes, spare_rows, owner = number(), number(), number(), number()


class Quantization(Record):
    axis, count, scales, zero_points = number(), number(), array(F32), array(I32)


class Port(Record):
    name, dtype, rank, shape = number(), number(), number(), array()
    dimension_names, quantization = array(), Field(Quantization)


class Output(Record):
    """`shape` has positions among the plan's sizes, and `past` is the input that a KV cache
    extends."""

    dtype, rank, shape, past = number(), number(), array(), number()


class Plan(Record):
    """`constants` are offsets into the weights, and `arena_bytes` is a position among the sizes.
    `caches` lists the outputs that are KV caches. Each input has two flags: whether it is a cache's
    past, and whether its one number counts as a last axis of its shape."""

    table, code, step_names, arena_bytes = number(), number(), array(), number()
    constants, constant_count, outputs = array(), number(), Field(Output)
    caches, cache_count, is_past, is_scalar = array(), number(), array(), array()


class Program(Record):
    """A graph's plans for one target, its entry point, and the space that the largest plan needs.

    `weights` are the constants of a program that does not read the model's file.
    """

    run, work, plans, plan_count, weights = number(), number(), Field(Plan), number(), number()
    input_count, output_count = number(), number()
    frame_words, size_words, shape_words = number(), number(), number()


class TargetCode(Record):
    """`quantize` and `dequantize` have the address of a program, or 0, for each scalar type."""

    name, is_supported, model = number(), number(), Field(Program)
    quantize, dequantize = array(), array()


class ScalarType(Record):
    """`storage` is the code of the plain type. A code that is not in use has a size of 0."""

    name, size, storage, lowest, highest = number(), number(), number(), number(), number()


class Library(Record):
    targets, target_count, target_names = Field(TargetCode), number(), number()
    inputs, input_count, outputs, output_count = Field(Port), number(), Field(Port), number()
    weights_bytes, checksum, scalar_types = number(), array(), Field(ScalarType)


class MappedFile(Record):
    """`file` is a descriptor or a handle, if `is_open`."""

    is_open, file, start, size = number(), number(), number(), number()


class Workspace(Record):
    """The memory of one run at a time. `frame` and the sizes are set up for `plan`, and `shapes`
    chose it. `copies` has the dense copy, or 0, of each input."""

    following, frame, plan = number(), array(), Field(Plan)
    shapes, settings, copies = array(), array(), array()
    arena, arena_bytes, max_output_bytes = number(), number(), number()


class Worker(Record):
    model, position, thread = number(), number(), number()


class Model(Record):
    """What a handle points to. `lock` guards `idle`, `wakings` and `sleepers`."""

    program, weights, mapping = Field(Program), number(), Field(MappedFile)
    threads, queue, workers, worker_count = number(), array(), Field(Worker), number()
    lock, alarm, wakings, sleepers, process = number(), number(), number(), number(), number()
    idle, cache_bytes = Field(Workspace), number()


def library_of(b: Glue) -> Library:
    return Library(b.word(b.module.library))
