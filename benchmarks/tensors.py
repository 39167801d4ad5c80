"""Tensor operations against PyTorch, ONNX Runtime and NumPy, at equal thread counts.

Contestants take turns. A figure is the lowest of the turns' medians, and each result is checked
against the peer's first. The output is Markdown.
"""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import octavo as oc
from octavo.session.timing import time_calls

Call = Callable[[], Any]
Rows = Iterator[list[str]]

SIZES = {"1 K": 2**10, "64 K": 2**16, "1 M": 2**20, "16 M": 2**24}
TURNS, TURN_SECONDS = 5, 0.02
# Long enough for the workers of the last contestant to stop spinning.
REST_SECONDS = 0.02
LAYER_OUTPUT: dict[str, Any] = {"scale": 0.05, "zero_point": 128}

rng = np.random.default_rng(0)


def race(*calls: Call, rest: float = REST_SECONDS) -> list[float]:
    """Return the microseconds that each call takes."""
    best = [float("inf")] * len(calls)
    for _ in range(TURNS):
        for i, call in enumerate(calls):
            time.sleep(rest)
            best[i] = min(best[i], statistics.median(time_calls(call, TURN_SECONDS, at_least=2)))
    return [seconds * 1e6 for seconds in best]


def cells(own: float, peer: float) -> list[str]:
    return [micro(own), micro(peer), f"{peer / own:.2f}"]


def micro(time: float) -> str:
    return f"{time:,.1f}" if time < 100 else f"{time:,.0f}"


def require_near(own: oc.Tensor, theirs: Any) -> None:
    difference = own.int_repr().numpy().astype(int) - theirs.int_repr().numpy()
    assert np.abs(difference).max() <= 1


def per_tensor(threads: int) -> Rows:
    import torch

    yield ["Operation", "Elements", "Octavo, µs", "PyTorch, µs", "Speed"]
    for label, size in SIZES.items():
        x = rng.standard_normal(size, np.float32)
        own = partial(oc.quantize_per_tensor, oc.tensor(x), 0.05, 128, oc.quint8)
        theirs = partial(torch.quantize_per_tensor, torch.tensor(x), 0.05, 128, torch.quint8)
        require_near(own(), theirs())
        yield ["quantize", label, *cells(*race(own, theirs))]
        yield ["dequantize", label, *cells(*race(own().dequantize, theirs().dequantize))]


def per_channel(threads: int) -> Rows:
    import torch

    yield ["Axis", "Elements", "Octavo, µs", "PyTorch, µs", "Speed", "Copy of the input, µs"]
    for axis in (0, 1):
        for label, size in SIZES.items():
            side = int(size**0.5)
            x = rng.standard_normal((side, side), np.float32)
            given = (x, rng.uniform(0.02, 0.05, side), rng.integers(-9, 9, side))
            own = partial(oc.quantize_per_channel, *map(oc.tensor, given), axis, oc.qint8)
            theirs = partial(
                torch.quantize_per_channel, *map(torch.tensor, given), axis, torch.qint8
            )
            require_near(own(), theirs())
            *times, copy = race(own, theirs, x.copy)
            yield [str(axis), label, *cells(*times), micro(copy)]


def one_node(name: str, shape: tuple[int, ...], threads: int, **attributes: Any) -> Any:
    import onnxruntime
    from onnx import TensorProto, helper

    x = helper.make_tensor_value_info("x", TensorProto.UINT8, shape)
    y = helper.make_tensor_value_info("y", TensorProto.UINT8, None)
    graph = helper.make_graph([helper.make_node(name, ["x"], ["y"], **attributes)], name, [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def shuffles(threads: int) -> Rows:
    yield ["Operation", "Elements", "Octavo, µs", "ONNX Runtime, µs", "Speed", "Copy, µs"]
    for name, function, block in (
        (name, function, block)
        for name, function in (
            ("DepthToSpace", oc.depth_to_space),
            ("SpaceToDepth", oc.space_to_depth),
        )
        for block in (2, 3, 4)
    ):
        for label, size in SIZES.items():
            if block > 2 and size < 2**20:
                continue
            side = round((size / 4) ** 0.5 / block)
            shape = (1, 4 * block**2, side, side)
            shape = shape if function is oc.depth_to_space else (1, 4, side * block, side * block)
            x = rng.integers(0, 256, shape, np.uint8)
            own = partial(function, oc.tensor(x), block)
            theirs = partial(one_node(name, shape, threads, blocksize=block).run, None, {"x": x})
            assert np.array_equal(own(), theirs()[0])
            *times, copy = race(own, theirs, x.copy)
            yield [f"{function.__name__}, block {block}", label, *cells(*times), micro(copy)]


def operand(shape: tuple[int, ...], dtype: oc.DType, uniform: bool) -> oc.Tensor:
    """Normal values with scales that cover them, or integers spread over the whole range."""
    x = rng.uniform(-1, 1, shape) if uniform else rng.standard_normal(shape)
    if dtype is oc.quint8:
        return oc.quantize_per_tensor_dynamic(x, dtype)
    scales = np.abs(x).reshape(len(x), -1).max(1) / 127
    return oc.quantize_per_channel(x, scales, None, 0, dtype)


def products(threads: int) -> Rows:
    import torch

    yield ["Operation", "Data", "Octavo, µs", "PyTorch, µs", "Speed", "PyTorch's wrong results"]
    ops = torch.ops.quantized
    for x_shape, w_shape in (
        ((1, 1024), (1024, 1024)),
        ((16, 64), (64, 64)),
        ((128, 768), (768, 768)),
        ((128, 768), (3072, 768)),
        ((1024, 1024), (1024, 1024)),
        ((1, 64, 56, 56), (64, 64, 3, 3)),
        ((1, 256, 56, 56), (64, 256, 1, 1)),
        ((8, 256, 14, 14), (256, 256, 3, 3)),
        ((1, 144, 56, 56), (144, 1, 3, 3)),
    ):
        for uniform in (False, True):
            x, w = operand(x_shape, oc.quint8, uniform), operand(w_shape, oc.qint8, uniform)
            bias = rng.standard_normal(w_shape[0], np.float32)
            weights = (w.to_torch(), torch.tensor(bias))
            if len(x_shape) == 2:
                real, theirs, packed = oc.linear, ops.linear, ops.linear_prepack(*weights)
            else:
                pad, groups = w_shape[2] // 2, x_shape[1] // w_shape[1]
                real, theirs = partial(oc.conv2d, padding=pad, groups=groups), ops.conv2d
                packed = ops.conv2d_prepack(*weights, [1, 1], [pad, pad], [1, 1], groups)
            # Both give channels last, so that is how a layer's input lies.
            inputs = x.to_torch()
            inputs = inputs if x.ndim == 2 else inputs.contiguous(memory_format=torch.channels_last)
            x = oc.from_torch(inputs)
            exact = real(x.dequantize(), w.dequantize(), bias)
            scale = abs(exact).max().item() / 127
            own = partial(real, x, w, oc.tensor(bias), scale=scale, zero_point=128, dtype=oc.quint8)
            theirs = partial(theirs, inputs, packed, scale, 128)
            assert abs(own() - exact).max() <= 0.51 * scale
            wrong = (abs(exact - theirs()) > 1.5 * scale).mean().item()
            sizes = " by ".join("x".join(map(str, shape)) for shape in (x_shape, w_shape))
            name = f"{'linear' if x.ndim == 2 else 'conv2d'} {sizes}"
            data = "uniform" if uniform else "normal"
            yield [name, data, *cells(*race(own, theirs)), f"{wrong:.0%}"]


def image_layers(channels: int) -> dict[str, tuple[Callable[..., Any], Callable[..., Any]]]:
    """Each layer in Octavo and in PyTorch, with the same quantized result."""
    import torch

    functional, ops = torch.nn.functional, torch.ops.quantized
    vectors = rng.uniform(0.5, 1, (4, channels)).astype(np.float32)
    mean, variance, weight, bias = map(torch.tensor, vectors)
    filters = oc.quantize_per_tensor(
        rng.normal(0, 0.02, (channels, channels, 4, 4)), 0.002, 0, oc.qint8
    )
    packed = ops.conv_transpose2d_prepack(
        filters.to_torch(), bias, [2, 2], [1, 1], [0, 0], [1, 1], 1
    )

    def alike(name: str, *arguments: Any, moves: bool = False, **options: Any) -> Any:
        own, theirs = getattr(oc, name), getattr(functional, name)
        more = options if moves else options | LAYER_OUTPUT
        return lambda x: own(x, *arguments, **more), lambda x: theirs(x, *arguments, **options)

    statistics, offsets = tuple(map(oc.tensor, vectors)), oc.tensor(vectors[3])
    return {
        "interpolate, nearest, 2": alike("interpolate", scale_factor=2, moves=True),
        "interpolate, nearest, 1.5": alike("interpolate", scale_factor=1.5, moves=True),
        "interpolate, bilinear, 2": alike("interpolate", scale_factor=2, mode="bilinear"),
        "adaptive_avg_pool2d, 1": alike("adaptive_avg_pool2d", 1),
        "adaptive_avg_pool2d, 8": alike("adaptive_avg_pool2d", 8),
        "adaptive_avg_pool2d, 7": alike("adaptive_avg_pool2d", 7),
        "avg_pool2d, 2": alike("avg_pool2d", 2),
        "max_pool2d, 3, stride 2": alike("max_pool2d", 3, 2, 1, moves=True),
        "channel_shuffle, 2": alike("channel_shuffle", 2, moves=True),
        "leaky_relu": alike("leaky_relu", 0.1),
        "hardswish": (
            partial(oc.hardswish, **LAYER_OUTPUT),
            lambda x: ops.hardswish(x, *LAYER_OUTPUT.values()),
        ),
        "batch_norm": (
            lambda x: oc.batch_norm(x, *statistics, **LAYER_OUTPUT),
            lambda x: ops.batch_norm2d(
                x, weight, bias, mean, variance, 1e-5, *LAYER_OUTPUT.values()
            ),
        ),
        "conv_transpose2d, 4x4, stride 2": (
            lambda x: oc.conv_transpose2d(x, filters, offsets, 2, 1, **LAYER_OUTPUT),
            lambda x: ops.conv_transpose2d(x, packed, *LAYER_OUTPUT.values()),
        ),
    }


def row_layers(size: int) -> Iterator[tuple[str, Call, Call]]:
    import torch

    x = oc.quantize_per_tensor(
        rng.standard_normal((size // 512, 512)), *LAYER_OUTPUT.values(), oc.quint8
    )
    vectors = rng.uniform(0.5, 1, (2, 512)).astype(np.float32)
    yield (
        "layer_norm",
        partial(oc.layer_norm, x, 512, *map(oc.tensor, vectors), **LAYER_OUTPUT),
        partial(
            torch.ops.quantized.layer_norm,
            x.to_torch(),
            [512],
            *map(torch.tensor, vectors),
            1e-5,
            *LAYER_OUTPUT.values(),
        ),
    )
    bags = rng.integers(0, 100_000, size // 64), np.arange(0, size // 64, 32)
    for dtype, name in ((oc.quint8, "embedding_bag_byte"), (oc.quint4, "embedding_bag_4bit")):
        parameters = rng.uniform(4, 8, 100_000) / dtype.max, np.full(100_000, dtype.max / 2)
        table = oc.quantize_per_channel(rng.standard_normal((100_000, 64)), *parameters, 0, dtype)
        packed = torch.ops.quantized.embedding_bag_prepack(table.to_torch())
        table = oc.from_torch(packed.unpack())
        yield (
            f"embedding_bag, {dtype.bits} bits",
            partial(oc.embedding_bag, oc.tensor(bags[0]), table, oc.tensor(bags[1]), mode="sum"),
            partial(getattr(torch.ops.quantized, name), packed, *map(torch.tensor, bags)),
        )


def layers(threads: int) -> Rows:
    import torch

    sides = {"64 K": 32, "1 M": 128}
    yield [
        "µs: Octavo / PyTorch",
        *(f"{label}{layout}" for label in sides for layout in ("", ", NHWC")),
    ]

    def cell(own: Call, theirs: Call) -> str:
        assert abs(own() - theirs()).max() <= 1.01 * LAYER_OUTPUT["scale"]
        return " / ".join(map(micro, race(own, theirs)))

    for name, (own, theirs) in image_layers(64).items():
        row = [name]
        for side in sides.values():
            real = torch.tensor(rng.standard_normal((1, 64, side, side), np.float32))
            x = torch.quantize_per_tensor(real, *LAYER_OUTPUT.values(), torch.quint8)
            for images in (x, x.contiguous(memory_format=torch.channels_last)):
                row.append(cell(partial(own, oc.from_torch(images)), partial(theirs, images)))
        yield row
    for cases in zip(*(row_layers(64 * side**2) for side in sides.values()), strict=True):
        yield [cases[0][0], *(text for _, *calls in cases for text in (cell(*calls), ""))]


PLAIN: dict[str, Callable[[Any, Any, Any], Any]] = {
    "a + b": lambda m, a, b: a + b,
    "a * 3": lambda m, a, b: a * 3,
    "a // b": lambda m, a, b: a // b,
    "a < b": lambda m, a, b: a < b,
    "a >> 2": lambda m, a, b: a >> 2,
    "~a": lambda m, a, b: ~a,
    "bitwise_count(a)": lambda m, a, b: m.bitwise_count(a),
    "a.sum()": lambda m, a, b: a.sum(),
    "a.argmax()": lambda m, a, b: a.argmax(),
    "a[::2]": lambda m, a, b: a[::2],
    "a[b]": lambda m, a, b: a[b],
    "a.take(b)": lambda m, a, b: a.take(b),
    "a.reshape(-1, 4)": lambda m, a, b: a.reshape(-1, 4),
    "a.astype(int64)": lambda m, a, b: a.astype(m.int64),
    "a.clip(3, 90)": lambda m, a, b: a.clip(3, 90),
    "where(a < b, a, b)": lambda m, a, b: m.where(a < b, a, b),
    "concat([a, b])": lambda m, a, b: m.concat([a, b]),
    "zeros(n, uint16)": lambda m, a, b: m.zeros(a.shape, m.uint16),
    "sort(a)": lambda m, a, b: m.sort(a),
}


def plain(threads: int) -> Rows:
    labels = ("1 K", "1 M")
    yield ["uint32, µs: Octavo / NumPy", *labels]
    arrays = [rng.integers(1, SIZES[label], (2, SIZES[label]), np.uint32) for label in labels]
    for name, use in PLAIN.items():
        row = [f"`{name}`"]
        for a, b in arrays:
            own, theirs = partial(use, oc, *map(oc.as_tensor, (a, b))), partial(use, np, a, b)
            assert np.array_equal(own(), theirs())
            row.append(" / ".join(map(micro, race(own, theirs, rest=0))))
        yield row


SECTIONS = {f.__name__: f for f in (per_tensor, per_channel, shuffles, products, layers, plain)}


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    warnings.filterwarnings("ignore", ".*deprecated")
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=SECTIONS, help=", ".join(SECTIONS))
    parser.add_argument("--threads", type=int, default=oc.get_num_threads())
    args = parser.parse_args()
    oc.set_num_threads(args.threads)
    torch.set_num_threads(args.threads)
    for name in args.sections:
        print()
        for number, row in enumerate(SECTIONS[name](args.threads)):
            print(f"| {' | '.join(row)} |", flush=True)
            if not number:
                print(f"|{'---|' * len(row)}")


if __name__ == "__main__":
    main()
