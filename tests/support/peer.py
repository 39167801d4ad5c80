"""Hold one operator against ONNX Runtime: on arrays, and built once for symbolic shapes."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from octavo.graph.assumptions import Assumptions
from octavo.graph.dims import substitute, symbol
from octavo.graph.nodes import TensorType, Value, constant, topological_order
from octavo.ops.core.build import build, evaluate, sizes_array
from octavo.ops.core.interpreter import compute_values, run_node
from octavo.ops.core.table import lookup

# ONNX Runtime has no kernels for these past opset 21.
_OLDER_KERNELS = ("RoiAlign", "MaxRoiPool", "NegativeLogLikelihoodLoss")


class Free:
    """A fed input whose named axes are symbols: `Free(x, "batch length")`. `_` is fixed."""

    def __init__(self, array, names=""):
        self.array = array
        self.names = dict(pair for pair in enumerate(names.split()) if pair[1] != "_")


class Length(Free):
    """An integer input that a model would compute from its shapes."""

    def __init__(self, array, name):
        super().__init__(array)
        self.name = name


class Draw:
    """Seeded inputs."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def scales(self, *shape):
        return self.rng.uniform(0.01, 0.05, shape).astype(np.float32)

    def integers(self, low, high, *shape, dtype=np.int32):
        return self.rng.integers(low, high, shape).astype(dtype)

    def bytes(self, *shape):
        return self.integers(0, 256, *shape, dtype=np.uint8)


def arrays_of(inputs):
    return [x if x is None else np.asarray(x.array if isinstance(x, Free) else x) for x in inputs]


def run_peer(name, inputs, attributes, outputs=1):
    opset = 21 if name in _OLDER_KERNELS else 23
    attributes = {
        key: numpy_helper.from_array(item) if isinstance(item, np.ndarray) else item
        for key, item in attributes.items()
    }
    domain, _, op_type = name.rpartition(".")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    arrays = dict(zip(names, arrays_of(inputs), strict=True))
    feeds = {n: arrays[n] for n, x in zip(names, inputs, strict=True) if isinstance(x, Free)}
    results = [f"y{i}" for i in range(outputs)]
    declared = [helper.make_empty_tensor_value_info(n) for n in results]
    if op_type.endswith("MultiHeadAttention"):  # It does not infer the type of its scores.
        declared = [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in results]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        "peer",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in feeds.items()
        ],
        declared,
        [numpy_helper.from_array(x, n) for n, x in arrays.items() if n and n not in feeds],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    opsets.append(helper.make_opsetid("ai.onnx.ml", 5 if op_type == "TreeEnsemble" else 4))
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def build_symbolic(name, inputs, attributes, outputs=1):
    """Return the outputs, the fed arrays by value, the symbols' sizes and the assumptions."""
    values, fed, sizes = [], {}, {}
    for x, array in zip(inputs, arrays_of(inputs), strict=True):
        if not isinstance(x, Free):
            values.append(None if x is None else constant(array))
            continue
        shape = tuple(symbol(x.names[i]) if i in x.names else n for i, n in enumerate(array.shape))
        sizes |= {name: array.shape[axis] for axis, name in x.names.items()}
        values.append(Value(type=TensorType(array.dtype, shape)))
        fed[values[-1]] = array
        if isinstance(x, Length):
            values[-1].symbolic = np.full(shape, symbol(x.name), object)
            sizes[x.name] = array.item()
    with Assumptions().recording() as assumptions:
        return build(name, values, attributes, outputs), fed, sizes, assumptions


def run_symbolic(name, inputs, attributes, outputs=1):
    """Run the symbolic expansion, checking its assumptions and the type of every value in it."""
    results, fed, sizes, assumptions = build_symbolic(name, inputs, attributes, outputs)
    assert [size for size in assumptions.non_negative if substitute(size, sizes) < 0] == []

    def run(node, arrays):
        if node.op == "octavo.Sizes":
            known = [substitute(size, sizes) for size in node.attributes["sizes"]]
            return [sizes_array(**node.attributes | {"sizes": known})]
        computed = run_node(node, arrays)
        for value, array in zip(node.outputs, computed, strict=True):
            assert array.dtype == value.dtype, node
            assert array.shape == tuple(substitute(size, sizes) for size in value.shape), node
        return computed

    return compute_values(results, fed, run)


def expansion(name, inputs, attributes, outputs=1):
    """Return the names of the nodes that an operator becomes."""
    return [
        node.op for node in topological_order(build_symbolic(name, inputs, attributes, outputs)[0])
    ]


def assert_close(got, want, tolerance):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.hasobject:
        assert got.tolist() == want.tolist()
        return
    scale = tolerance if want.dtype.kind == "f" else 0
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=scale, atol=tolerance)


def check(name, *inputs, outputs=1, tolerance=2e-5, expected=None, typed=True, **attributes):
    """Compare with `expected`, or else with ONNX Runtime. `typed` demands a symbolic expansion."""
    expected = expected or run_peer(name, inputs, attributes, outputs)
    runs = [evaluate(name, arrays_of(inputs), attributes, outputs)]
    if prepared := lookup(name).prepared:
        runs.append([prepared(lookup(name).defaults | attributes)(*arrays_of(inputs))])
    if typed:
        runs.append(run_symbolic(name, inputs, attributes, outputs))
    for results in runs:
        for got, want in zip(results, expected, strict=True):
            assert_close(got, want, tolerance)
