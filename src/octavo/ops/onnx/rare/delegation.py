"""The long tail of rare float and string operators, which `onnx.reference` computes."""

from functools import lru_cache
from typing import Any

import numpy as np

from octavo.dtypes.elements import FLOATS, NUMBERS, Array, is_integer
from octavo.errors import InvalidValueError
from octavo.ops.core.table import delegated

_STRINGS = frozenset({"object"})

# The classical models that take NUMBERS are defined on floats, so integers are converted here.
_ACCEPTS = {
    "NegativeLogLikelihoodLoss": FLOATS,
    "SoftmaxCrossEntropyLoss": FLOATS,
    "RegexFullMatch": _STRINGS,
    "StringSplit": _STRINGS,
    "ai.onnx.ml.LinearClassifier": NUMBERS,
    "ai.onnx.ml.LinearRegressor": NUMBERS,
    "ai.onnx.ml.SVMClassifier": NUMBERS,
    "ai.onnx.ml.SVMRegressor": NUMBERS,
    "ai.onnx.ml.TreeEnsemble": FLOATS,
    "ai.onnx.ml.TreeEnsembleClassifier": NUMBERS,
    "ai.onnx.ml.TreeEnsembleRegressor": NUMBERS,
    "ai.onnx.preview.training.Adagrad": FLOATS,
    "ai.onnx.preview.training.Adam": FLOATS,
    "ai.onnx.preview.training.Momentum": FLOATS,
}


def _declare(key: str, accepts: frozenset[str]) -> None:
    @delegated(key, accepts)
    def compute(first: Array, *others: Any, outputs: int, **attributes: Any) -> tuple[Array, ...]:
        from onnx import numpy_helper

        inputs = [first.astype(np.float32) if is_integer(first.dtype) else first, *others]
        names = tuple("" if x is None else f"input{i}" for i, x in enumerate(inputs))
        hashable = tuple(
            (k, numpy_helper.from_array(v).SerializeToString() if isinstance(v, np.ndarray) else v)
            for k, v in attributes.items()
        )
        try:
            evaluator = _evaluator(key, names, outputs, hashable)
            results = evaluator.run(None, dict(zip(names, inputs, strict=True)) | {"": None})
        except MemoryError:
            raise
        except Exception as error:  # It reports bad input with errors of every type.
            raise InvalidValueError(f"onnx.reference failed: {error.__cause__ or error}") from error
        arrays = [np.asarray(result) for result in results]
        if accepts == NUMBERS:  # These give float32 whatever they are given.
            arrays = [x.astype(np.float32) if x.dtype.kind == "f" else x for x in arrays]
        return tuple(x.astype(object) if x.dtype.kind == "U" else x for x in arrays)


@lru_cache(maxsize=16)
def _evaluator(
    key: str, inputs: tuple[str, ...], outputs: int, attributes: tuple[tuple[str, Any], ...]
) -> Any:
    from onnx import TensorProto, ValueInfoProto, defs, helper
    from onnx.reference import ReferenceEvaluator

    domain, _, name = key.rpartition(".")
    schema = defs.get_schema(name, domain=domain)
    node = helper.make_node(name, inputs, [f"output{i}" for i in range(outputs)], domain=domain)
    for attribute, value in attributes:
        kind: Any = schema.attributes[attribute].type.value  # type: ignore[attr-defined]
        value = TensorProto.FromString(value) if isinstance(value, bytes) else value
        node.attribute.append(helper.make_attribute(attribute, value, attr_type=kind))
    ends = [[ValueInfoProto(name=n) for n in names if n] for names in (node.input, node.output)]
    graph = helper.make_graph([node], name, ends[0], ends[1])
    return ReferenceEvaluator(graph, opsets={domain: schema.since_version})


for _key, _accepts in _ACCEPTS.items():
    _declare(_key, _accepts)
