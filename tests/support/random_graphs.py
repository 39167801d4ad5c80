"""Seeded random graphs in the QDQ, QOperator, dynamically quantized and float styles."""

import math

import numpy as np

from support.nets import Net, normal, whole_range

F32 = np.float32
_MAX_ELEMENTS = 20_000


class RandomGraph:
    """Each layer takes a float value and gives one, or None if it does not suit that value."""

    def __init__(self, seed):
        self.rng, self.net = np.random.default_rng(seed), Net()
        self.style = self.pick("qdq", "qdq", "qoperator", "dynamic", "float", "float")
        shape = [self.pick(1, 2, 3, 5, 8, 17) for _ in range(self.pick(2, 3, 3, 4, 4, 4))]
        self.symbolic = self.pick(0, 0.4, 0.9)
        self.values = [self.fed(shape)]
        self.byte_values = []
        layers = [self.convolution, self.product, self.binary, self.transpose] * 2
        layers += [self.unary, self.pool, self.reshape, self.slice, self.concat, self.gather]
        layers += [self.expand, self.reduce, self.normalize, self.choose, self.attention]
        layers += [self.pad, self.resize, self.upsample, self.split, self.by_channel, self.narrow]
        layers += [self.four_bit, self.scaled_by_axis]
        for _ in range(self.rng.integers(2, 12)):
            x = self.values[-1] if self.chance(0.75) else self.pick(*self.values)
            y = self.pick(*layers)(x)
            if y is not None and 0 < self.net[y].size < _MAX_ELEMENTS and self.net[y].ndim:
                quantizes = self.style in ("qdq", "qoperator") and self.chance(0.8)
                self.values.append(self.rounded(y) if quantizes else y)
        extras = [v for v in (*self.values, *self.byte_values) if self.chance(0.12)]
        self.outputs = [self.values[-1], *extras]

    def resized_feeds(self):
        """Return feeds in which some symbolic sizes differ. The graph may well refuse them."""
        sizes = {size: self.pick(size, size, 0, 1, size + 1, 2 * size, 7) for size in range(999)}
        feeds = []
        for x, known in zip(self.net.feeds, self.net.types, strict=True):
            axes = zip(x.shape, known.shape, strict=True)
            shape = [n if n == size else sizes.get(n, n) for n, size in axes]
            feeds.append(self.rng.choice(x.ravel(), shape))
        return feeds

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def shape(self, x):
        return self.net[x].shape

    def axis(self, x):
        return int(self.rng.integers(len(self.shape(x))))

    def fed(self, shape):
        names = (
            f"n{len(self.net.inputs)}_{i}" if self.chance(self.symbolic) else "_" for i in range(9)
        )
        return self.net.input(normal(self.rng, *shape), " ".join(names))

    def parameters(self, x):
        """Return a scale and a zero point that cover most of a value's range."""
        dtype, array = self.pick(np.uint8, np.int8), self.net[x]
        scale = F32(max(np.abs(array).max(), 0.01) / self.rng.uniform(70, 200))
        scale = F32(2.0 ** np.round(np.log2(scale))) if self.chance(0.2) else scale
        zero_point = dtype(np.iinfo(dtype).min + self.pick(0, 128, 128, 97, 140, 255))
        shape = self.pick((), (), (), (1,))
        return scale.reshape(shape), zero_point.reshape(shape)

    def quantized(self, x):
        parameters = self.parameters(x)
        self.byte_values.append(self.net.QuantizeLinear(x, *parameters))
        return self.byte_values[-1], *parameters

    def rounded(self, x):
        return self.net.DequantizeLinear(*self.quantized(x))

    def weights(self, shape, axis):
        dtype, count = self.pick(np.uint8, np.int8), self.pick((), (shape[axis],))
        centre = np.full(count, 128 * (dtype == np.uint8), dtype)
        zero_point = centre if self.chance(0.6) else whole_range(self.rng, dtype, *count)
        scale = self.rng.uniform(0.001, 0.004, count).astype(F32)
        return whole_range(self.rng, dtype, *shape), scale, zero_point

    def weighted(self, name, x, shape, axis, **attributes):
        """Apply Conv or MatMul with a bias, as this graph's style spells it."""
        net, w, count = self.net, self.weights(shape, axis), shape[axis]
        is_conv = name == "Conv"
        spread = (count, *[1] * (len(shape) - 2)) if is_conv else (count,)

        def with_bias(x, w, bias):
            if is_conv:
                return net.Conv(x, w, bias, **attributes)
            return net.MatMul(x, w) if bias is None else net.Add(net.MatMul(x, w), bias)

        real = net.DequantizeLinear(*w, axis=axis)
        if self.style == "float":
            real = net.input(net[real]) if self.chance(0.2) else real
            return with_bias(x, real, self.pick(None, normal(self.rng, count)))
        if self.style == "dynamic":
            q, scale, zero_point = net.DynamicQuantizeLinear(x, outputs=3)
            sums = net.node(f"{name}Integer", q, w[0], zero_point, w[2], **attributes)
            factor = net.Mul(scale, w[1].reshape(spread) if w[1].ndim else w[1])
            return net.Add(net.Mul(net.Cast(sums, to=1), factor), normal(self.rng, *spread))
        q, bias = self.quantized(x), self.rng.integers(-5000, 5000, count, np.int32)
        real_bias = net.DequantizeLinear(bias, np.asarray(q[1] * w[1]), axis=0)
        y = with_bias(net.DequantizeLinear(*q), real, self.pick(real_bias, real_bias, None))
        if self.style == "qdq":
            return y
        result = self.parameters(y)
        y = net.node(f"QLinear{name}", *q, *w, *result, *[bias] * is_conv, **attributes)
        return net.DequantizeLinear(y, *result)

    def window(self, x):
        kernel = [min(self.pick(1, 2, 3), size + 1) for size in self.shape(x)[2:]]
        pads = [k // 2 for k in kernel] + [self.pick(k // 2, k - 1) for k in kernel]
        return {"kernel_shape": kernel, "pads": pads, "strides": [self.pick(1, 2) for _ in kernel]}

    def convolution(self, x):
        if len(self.shape(x)) < 3:
            return None
        channels, window = self.shape(x)[1], self.window(x)
        group = self.pick(1, 1, channels, math.gcd(channels, 2))
        count = group * (self.pick(1, 1, 2) if group > 2 else self.pick(1, 4, 16, 19))
        shape = (count, channels // group, *window["kernel_shape"])
        return self.weighted("Conv", x, shape, 0, group=group, **window)

    def product(self, x):
        if self.shape(x)[-1] > 300:
            return None
        if len(self.shape(x)) > 1 and self.chance(0.3):
            other = self.partner(x, stretched=False)
            if self.style != "float":
                x, other = self.rounded(x), self.rounded(other)
            return self.net.MatMul(x, self.swapped(other))
        return self.weighted("MatMul", x, (self.shape(x)[-1], self.pick(1, 4, 16, 19, 33)), 1)

    def swapped(self, x):
        *leading, rows, columns = range(len(self.shape(x)))
        return self.net.Transpose(x, perm=[*leading, columns, rows])

    def pool(self, x):
        if len(self.shape(x)) < 3:
            return None
        if self.chance(0.25):
            return self.net.GlobalAveragePool(x)
        return self.net.node(self.pick("MaxPool", "AveragePool"), x, **self.window(x))

    def partner(self, x, stretched=True):
        """Return an earlier value, an input or a constant that broadcasts against `x`."""
        shape = self.shape(x)
        if self.chance(0.5):
            return self.pick(*(v for v in (*self.values, x) if self.shape(v) == shape))
        if stretched:
            shape = [self.pick(1, size, size) for size in shape[self.pick(0, self.axis(x)) :]]
        return self.fed(shape) if self.chance(0.5) else self.net.Identity(normal(self.rng, *shape))

    def binary(self, x):
        operands = self.pick([x, self.partner(x)], [self.partner(x), x])
        name = self.pick("Add", "Add", "Mul", "Sub", "Max", "Min")
        if self.style != "qoperator" or name not in ("Add", "Mul"):
            return self.net.node(name, *operands)
        first, second = self.quantized(operands[0]), self.quantized(operands[1])
        result = first[1] * F32(1.7), first[2]
        second = self.net.QuantizeLinear(operands[1], second[1], first[2]), second[1], first[2]
        y = self.net.node(f"com.microsoft.QLinear{name}", *first, *second, *result)
        return self.net.DequantizeLinear(y, *result)

    def unary(self, x):
        if self.chance(0.2):
            return self.net.Clip(x, F32(0), F32(self.pick(0.5, 6)))
        names = "Relu", "Relu", "Sigmoid", "Tanh", "Gelu", "Neg", "Abs", "HardSwish", "LeakyRelu"
        return self.net.node(self.pick(*names, "Identity", "Sin", "Asinh"), x)

    def choose(self, x):
        mask = self.net.input(self.rng.random(self.shape(x)[self.axis(x) :]) < 0.5)
        return self.net.Where(mask, x, self.partner(x))

    def transpose(self, x):
        return self.net.Transpose(x, perm=self.rng.permutation(len(self.shape(x))).tolist())

    def reshape(self, x):
        shape, axis = self.shape(x), self.axis(x)
        if axis and self.chance(0.5):
            return self.net.Reshape(x, [*[0] * (axis - 1), -1, *shape[axis + 1 :]])
        if len(shape) == 4 and shape[1] % 4 == 0:
            return self.net.DepthToSpace(x, blocksize=2, mode=self.pick("DCR", "CRD"))
        if len(shape) >= 4:
            return self.net.Flatten(x, axis=axis)
        factor = math.gcd(shape[axis], self.pick(2, 4, 3))
        return self.net.Reshape(x, [*[0] * axis, -1, factor, *shape[axis + 1 :]])

    def slice(self, x):
        start, end, step = self.pick((1, 99, 1), (0, -1, 1), (0, 99, 2), (-1, -99, -1), (0, 1, 1))
        return self.net.Slice(x, [start], [end], [self.axis(x)], [step])

    def concat(self, x):
        parts = [x, *(self.partner(x, stretched=False) for _ in range(self.pick(0, 1, 1, 2)))]
        return self.net.Concat(*self.pick(parts, parts[::-1]), axis=self.axis(x))

    def gather(self, x):
        axis = self.axis(x)
        size = self.shape(x)[axis]
        indices = np.asarray(self.rng.integers(-size, size, self.pick((), (1,), (3,), (2, 2))))
        return self.net.Gather(x, self.pick(indices, self.net.input(indices)), axis=axis)

    def expand(self, x):
        return self.net.Expand(x, [self.pick(2, 3) if n == 1 else 1 for n in self.shape(x)])

    def reduce(self, x):
        name = self.pick("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
        axes, keeps = sorted({self.axis(x), self.pick(self.axis(x), 0)}), self.pick(0, 1, 1)
        y = self.net.node(name, x, self.pick(axes, axes[-1:], [-1]), keepdims=keeps)
        return self.net.Sub(x, y) if keeps and self.chance(0.5) else y

    def normalize(self, x):
        if self.chance(0.5):
            return self.net.Softmax(x, axis=self.axis(x))
        weights = normal(self.rng, 2, self.shape(x)[-1])
        return self.net.LayerNormalization(x, *weights, epsilon=0.01)

    def pad(self, x):
        mode = self.pick("constant", "edge", "wrap")
        pads = [self.pick(0, 1, 2), self.pick(0, 1, 3)]
        return self.net.Pad(x, pads, self.pick(None, F32(0.5)), [self.axis(x)], mode=mode)

    def resize(self, x):
        if self.chance(0.3):
            return self.net.Tile(x, [self.pick(1, 1, 2) for _ in self.shape(x)])
        factor, mode = F32([self.pick(2, 3, 1.5)]), self.pick("nearest", "linear")
        return self.net.Resize(x, None, factor, axes=[self.axis(x)], mode=mode)

    def upsample(self, x):
        if len(self.shape(x)) not in (3, 4):
            return None
        kernel, stride = self.pick((2, 2), (3, 2), (4, 2), (3, 1))
        axes = len(self.shape(x)) - 2
        w = self.net.DequantizeLinear(*self.weights((self.shape(x)[1], 3, *[kernel] * axes), 1))
        pads = [self.pick(0, (kernel - 1) // 2)] * 2 * axes
        return self.net.ConvTranspose(x, w, strides=[stride] * axes, pads=pads)

    def split(self, x):
        axis = self.axis(x)
        if self.shape(x)[axis] % 2:
            return None
        gate, value = self.net.Split(x, axis=axis, num_outputs=2, outputs=2)
        return self.net.Mul(self.net.Sigmoid(gate), value)

    def by_channel(self, x):
        if len(self.shape(x)) < 3:
            return None
        scale, bias, mean, spread = normal(self.rng, 4, self.shape(x)[1])
        if self.chance(0.5):
            return self.net.InstanceNormalization(x, scale, bias, epsilon=0.01)
        return self.net.BatchNormalization(x, scale, bias, mean, spread**2 + F32(0.5))

    def narrow(self, x):
        """Cast an input, since a narrowing of computed floats would amplify their last bits."""
        values = self.net[self.partner(x)] * F32(3)
        fed = self.net.input(values.astype(self.pick(np.float16, np.int8, np.int64, np.bool_)))
        return self.net.Add(x, self.net.Cast(fed, to=1))

    def four_bit(self, x):
        depth, columns = self.shape(x)[-1], self.pick(3, 16, 33)
        if depth > 300:
            return None
        blocks = -(-depth // 16)
        w, scales = (
            whole_range(self.rng, np.uint8, columns, blocks, 8),
            normal(self.rng, columns, blocks),
        )
        layout = {"K": depth, "N": columns, "block_size": 16}
        return self.net.node("com.microsoft.MatMulNBits", x, w, scales / 20, **layout)

    def scaled_by_axis(self, x):
        axis = self.axis(x)
        _, *parameters = self.weights((self.shape(x)[axis],), 0)
        parameters[0] = np.asarray(parameters[0] * F32(10))
        q = self.net.QuantizeLinear(x, *parameters, axis=axis)
        return self.net.DequantizeLinear(q, *parameters, axis=axis)

    def attention(self, x):
        if len(self.shape(x)) < 2 or self.shape(x)[-2] > 40:
            return None
        net, (k, v) = self.net, (self.partner(x, stretched=False) for _ in range(2))
        scale = F32(1 / max(1, np.abs(net[x]).max() * np.abs(net[k]).max()))
        scores = net.Mul(net.MatMul(x, self.swapped(k)), scale)
        scores = net.Add(scores, self.partner(scores)) if self.chance(0.6) else scores
        return net.MatMul(net.Softmax(scores), v)
