"""A case of the operator benchmark, and seeded inputs for one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper


class Fed(NamedTuple):
    """An input of the model. Anything else that a case lists is a constant."""

    array: np.ndarray


@dataclass
class Case:
    """`name` is an operator, and after a slash what sets this case apart from its others."""

    name: str
    inputs: tuple[Any, ...]
    attributes: dict[str, Any]
    outputs: int

    @property
    def operator(self) -> str:
        return self.name.partition("/")[0]

    @property
    def feeds(self) -> dict[str, np.ndarray]:
        return {f"x{i}": x.array for i, x in enumerate(self.inputs) if isinstance(x, Fed)}

    def model(self, opset: int) -> bytes:
        domain, _, op_type = self.operator.rpartition(".")
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        results, feeds = [f"y{i}" for i in range(self.outputs)], self.feeds
        attributes = {
            name: numpy_helper.from_array(item) if isinstance(item, np.ndarray) else item
            for name, item in self.attributes.items()
        }
        graph = helper.make_graph(
            [helper.make_node(op_type, names, results, domain=domain, **attributes)],
            op_type,
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in feeds.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in results],
            [
                numpy_helper.from_array(np.asarray(x), name)
                for name, x in zip(names, self.inputs, strict=True)
                if name and name not in feeds
            ],
        )
        versions = {"": opset, "com.microsoft": 1, "ai.onnx.ml": 4 + (op_type == "TreeEnsemble")}
        opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def case(name: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Case:
    return Case(name, inputs, attributes, outputs)


def contrib(name: str, *inputs: Any, **attributes: Any) -> Case:
    return case(f"com.microsoft.{name}", *inputs, **attributes)


class Inputs:
    """Makes arrays for the small cases or for the realistic ones."""

    def __init__(self, *, realistic: bool) -> None:
        self.realistic, self.rng = realistic, np.random.default_rng(0)
        self.channels, self.side = self.pick((8, 8), (64, 56))
        self.tokens, self.width = self.pick((4, 64), (256, 768))
        # A convolutional network's feature map, and a transformer's hidden states.
        self.image = self.fed(1, self.channels, self.side, self.side)
        self.hidden = self.fed(1, self.tokens, self.width)

    def pick(self, small: Any, realistic: Any) -> Any:
        return realistic if self.realistic else small

    def floats(self, *shape: int, scale: float = 1) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32) * np.float32(scale)

    def uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def integers(self, low: int, high: int, *shape: int, dtype: Any = np.int64) -> np.ndarray:
        return self.rng.integers(low, high, shape, dtype)

    def bytes(self, *shape: int) -> np.ndarray:
        return self.integers(0, 256, *shape, dtype=np.uint8)

    def weights(self, *shape: int) -> np.ndarray:
        """int8 weights of seven bits, on which ONNX Runtime is exact on every processor."""
        return self.integers(-64, 64, *shape, dtype=np.int8)

    def fed(self, *shape: int) -> Fed:
        return Fed(self.floats(*shape))
