"""What each of PyTorch's quantized operators computes, in float operators and fragments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from octavo.converter import fragments
from octavo.converter.fragments import Fragment
from octavo.converter.tracing import Placeholders, untraced
from octavo.errors import UnsupportedError
from octavo.tensors import from_int_repr, from_torch
from octavo.tensors.interop.state_dict import recurrent_weights

_BIAS_LIMIT = 2**30
_CELLS = (
    "quantized_lstm_cell",
    "quantized_gru_cell",
    "quantized_rnn_tanh_cell",
    "quantized_rnn_relu_cell",
)


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, eps: float, *_: Any
) -> Any:
    return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)


# By the operator's name, without a final `_relu`. The output's scale and zero point are not needed,
# since the real result shows them.
_IN_FLOATS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, *_: a + b,
    "add_scalar": lambda a, b: a + b,
    "mul": lambda a, b, *_: a * b,
    "mul_scalar": lambda a, b: a * b,
    "matmul": lambda a, b, *_: a @ b,
    "cat": lambda parts, dim, *_: torch.cat(parts, dim),
    "clamp": torch.clamp,
    "threshold": functional.threshold,
    "relu6": lambda x, *_: functional.relu6(x),
    "leaky_relu": lambda x, slope, *_: functional.leaky_relu(x, slope),
    "prelu": lambda x, weight, *_: functional.prelu(x, weight),
    "elu": lambda x, _, __, alpha=1.0: functional.elu(x, alpha),
    "celu": lambda x, _, __, alpha=1.0: functional.celu(x, alpha),
    "hardswish": lambda x, *_: functional.hardswish(x),
    "sigmoid": lambda x, *_: torch.sigmoid(x),
    "softmax": lambda x, dim, *_: torch.softmax(x, dim),
    "dropout": lambda x, *_: x,
    "max_pool1d": functional.max_pool1d,
    "max_pool2d": functional.max_pool2d,
    **dict.fromkeys(("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"), _batch_norm),
    "layer_norm": lambda x, shape, weight, bias, eps, *_: functional.layer_norm(
        x, shape, weight, bias, eps
    ),
    "group_norm": lambda x, groups, weight, bias, eps, *_: functional.group_norm(
        x, groups, weight, bias, eps
    ),
    "instance_norm": lambda x, weight, bias, eps, *_: functional.instance_norm(
        x, weight=weight, bias=bias, eps=eps
    ),
}


class QuantizedOperators:
    """Traces operators on float32 tensors that stand for their quantized arguments."""

    def __init__(self, placeholders: Placeholders) -> None:
        self._emit = placeholders.emit
        self._made: dict[Any, Any] = {}

    def in_floats(self, name: str, input_scale: float | None) -> tuple[Callable[..., Any], bool]:
        """Return the function for an operator, and whether a ReLU follows it."""
        base = name if "leaky" in name or "cell" in name else name.replace("_relu", "")
        linear = partial(self._linear, input_scale)
        convolution = partial(self._convolution, input_scale)
        functions: dict[str, Callable[..., Any]] = {
            **_IN_FLOATS,
            "linear": linear,
            "linear_tanh": lambda *given: torch.tanh(linear(*given)),
            "linear_leaky_relu": lambda *given: functional.leaky_relu(linear(*given), given[-1]),
            **{f"conv{kind}{n}d": convolution for kind in ("", "_transpose") for n in (1, 2, 3)},
            "conv2d_add": lambda x, other, *rest: convolution(x, *rest) + other,
            "linear_dynamic": self._dynamic_linear,
            "linear_dynamic_fp16": self._dynamic_linear,
            "embedding_byte": self._embedding,
            "embedding_4bit": self._embedding,
            "embedding_bag_byte": self._embedding_bag,
            "embedding_bag_4bit": self._embedding_bag,
            "quantized_lstm": self._recurrent,
            "quantized_gru": self._recurrent,
            **{f"{cell}_dynamic": partial(self._cell, cell) for cell in _CELLS},
        }
        if base not in functions:
            raise UnsupportedError(
                f"PyTorch's quantized operator {name} has no ONNX form; keep that layer in float"
            )
        return functions[base], base != name

    def constant(self, fragment: Fragment, shape: Sequence[int]) -> Any:
        return self._emit(fragment, lambda _: [shape])

    def _once(self, packed: Any, make: Callable[[], Any]) -> Any:
        """A layer that runs several times stores its weights once."""
        if packed not in self._made:
            with untraced():
                self._made[packed] = make()
        return self._made[packed]

    def _weight_and_bias(self, scale: float | None, packed: Any, rank: int) -> Any:
        """The bias is int32 where that holds it, which is how integer kernels take it."""

        def unpack() -> Any:
            weight, bias = packed.unpack()
            weight = from_torch(weight.squeeze(2) if weight.ndim > rank else weight)
            return weight, fragments.dequantized(weight), None if bias is None else bias.detach()

        weight, fragment, bias = self._once(packed, unpack)
        real = self.constant(fragment, weight.shape)
        with untraced():
            values = None if bias is None else bias.numpy()
        parameters = weight._quantization
        if values is None or scale is None or parameters.scales.size not in (1, values.size):
            return real, bias
        scales = np.broadcast_to(np.float32(scale) * parameters.scales, values.shape)
        if not (np.abs(values) < _BIAS_LIMIT * scales).all():
            return real, bias
        integers = from_int_repr(np.rint(values / scales).astype(np.int32), scales, axis=0)
        return real, self.constant(fragments.dequantized(integers), values.shape)

    def _linear(self, scale: float | None, x: Any, packed: Any, *_: Any) -> Any:
        return functional.linear(x, *self._weight_and_bias(scale, packed, 2))

    def _convolution(self, scale: float | None, x: Any, packed: Any, *_: Any) -> Any:
        """PyTorch packs a one-dimensional convolution as a two-dimensional one of height 1."""
        axes = x.ndim - 2
        with untraced():
            stride, padding, dilation, extra = (
                list(getattr(packed, name)())[-axes:]
                for name in ("stride", "padding", "dilation", "output_padding")
            )
            window = (stride, padding, dilation, packed.transpose(), extra, packed.groups())
        weight, bias = self._weight_and_bias(scale, packed, x.ndim)
        return torch._convolution(x, weight, bias, *window, False, False, False, False)

    def _dynamic_linear(self, x: Any, packed: Any, reduce_range: bool = False) -> Any:
        def fragment() -> Fragment:
            weight, bias = packed.__getstate__()[0]
            return _linear_fragment(weight, bias, reduce_range)

        return self._apply_linear(self._once(packed, fragment), x)

    def _apply_linear(self, fragment: Fragment, x: Any) -> Any:
        outputs = len(fragment.constants["bias"])
        return self._emit(fragment, lambda shape: [[*shape[:-1], outputs]], x)

    def _embedding(self, packed: Any, indices: Any, *_: Any, **__: Any) -> Any:
        def unpack() -> Any:
            table = from_torch(packed.unpack())
            return fragments.embedding(table), table.shape[1]

        fragment, width = self._once(packed, unpack)
        return self._emit(fragment, lambda shape: [[*shape, width]], indices)

    def _embedding_bag(self, packed: Any, indices: Any, offsets: Any, *options: Any) -> Any:
        """PyTorch's quantized bags are always sums."""
        *_, weights, _, include_last_offset = options
        rows = self._embedding(packed, indices)
        rows = rows if weights is None else rows * weights.reshape(indices.shape).unsqueeze(-1)
        if indices.ndim == 2:
            return rows.sum(1)
        offsets = offsets.long()
        starts = torch.zeros(indices.shape[0] + 1, dtype=torch.int64)
        bags = starts.scatter_add(0, offsets, torch.ones_like(offsets)).cumsum(0)[:-1] - 1
        sums = torch.zeros(offsets.shape[0], rows.shape[1])
        sums = sums.scatter_add(0, bags.unsqueeze(1).expand_as(rows), rows)
        return sums[:-1] if include_last_offset else sums

    def _recurrent(self, x: Any, first: Any, cells: Any, *options: Any, **__: Any) -> Any:
        if not isinstance(cells[0], torch.ScriptObject):
            raise UnsupportedError("a PackedSequence cannot be converted; pass a padded tensor")
        *_, bidirectional, batch_first = options
        is_lstm, directions = not isinstance(first, torch.Tensor), 1 + bidirectional
        x, last = x.transpose(0, 1) if batch_first else x, []
        for layer in range(0, len(cells), directions):
            outputs = []
            for number in range(layer, layer + directions):
                projection, hidden = self._once(
                    cells[number], partial(_cell_fragments, cells[number])
                )
                states = [state[number] for state in (first if is_lstm else [first])]
                output, *states = self._scan(
                    self._apply_linear(projection, x), hidden, states, number > layer
                )
                outputs.append(output)
                last.append(states)
            x = torch.cat(outputs, -1) if bidirectional else outputs[0]
        return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))

    def _scan(self, projected: Any, hidden: Fragment, states: list[Any], reverse: bool) -> Any:
        size = len(hidden.constants["weight"])
        fragment = fragments.recurrence(hidden, is_lstm=len(states) == 2, reverse=reverse)

        def shapes(shape: list[Any]) -> list[list[Any]]:
            return [[*shape[:2], size], *[[shape[1], size]] * len(states)]

        return self._emit(fragment, shapes, projected, *states)

    def _cell(self, cell: str, x: Any, state: Any, packed_ih: Any, packed_hh: Any, *_: Any) -> Any:
        """A cell always reduces the range."""
        projected = self._dynamic_linear(x, packed_ih, True)
        if cell.startswith("quantized_rnn"):
            total = projected + self._dynamic_linear(state, packed_hh, True)
            return torch.relu(total) if "relu" in cell else torch.tanh(total)
        unpacked = partial(_linear_fragment, reduce_range=True)
        hidden = self._once(packed_hh, lambda: unpacked(*packed_hh.unpack()))
        states = [state] if isinstance(state, torch.Tensor) else list(state)
        last = self._scan(projected.unsqueeze(0), hidden, states, False)[1:]
        return last if len(last) > 1 else last[0]


def _linear_fragment(weight: Any, bias: Any, reduce_range: bool) -> Fragment:
    offsets = None if bias is None else bias.detach().numpy()
    return fragments.dynamic_linear(from_torch(weight), offsets, reduce_range)


def _cell_fragments(cell: Any) -> tuple[Fragment, Fragment]:
    weights = recurrent_weights(cell)
    return (
        _linear_fragment(weights.weight_ih, weights.bias_ih, weights.reduce_range),
        _linear_fragment(weights.weight_hh, weights.bias_hh, weights.reduce_range),
    )
