"""Octavo as an `onnx.backend`. The module itself can be given to ONNX's backend test runner."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from octavo.compat.inference import InferenceSession
from octavo.errors import InvalidValueError, UnsupportedError
from octavo.ops.upgrade.rewrites import NEWEST_OPSET


class OctavoRep(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._outputs = namedtupledict("Outputs", [port.name for port in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on a dict of feeds, on a list of them in the graph's order, or on a single array."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            inputs = _named([port.name for port in self.session.get_inputs()], listed)
        return self._outputs(*self.session.run(None, inputs))


class OctavoBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> OctavoRep:
        """Open a model. `threads` and `fuse` go to the session; runners pass other keywords too."""
        if not cls.supports_device(device):
            raise UnsupportedError(f'octavo runs on "CPU", not on "{device}"')
        options = {name: kwargs[name] for name in ("threads", "fuse") if name in kwargs}
        return OctavoRep(InferenceSession(model, **options))

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...] | None:
        """Run one node, in the opset that the keyword `opset_version` gives or else the newest."""
        names = list(filter(None, node.input))
        feeds = inputs if isinstance(inputs, Mapping) else _named(names, inputs)
        graph = helper.make_graph(
            [node],
            node.op_type,
            [ValueInfoProto(name=name) for name in dict.fromkeys(names)],
            [ValueInfoProto(name=name) for name in node.output if name],
        )
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", NEWEST_OPSET))
        return cls.run_model(
            helper.make_model(graph, opset_imports=[opset]), feeds, device, **kwargs
        )


def _named(names: Sequence[str], inputs: Sequence[Any]) -> dict[str, Any]:
    if len(inputs) != len(names):
        raise InvalidValueError(f"{len(inputs)} inputs were given, but the model takes {names}")
    return dict(zip(names, inputs, strict=True))


is_compatible = OctavoBackend.is_compatible
prepare = OctavoBackend.prepare
run_model = OctavoBackend.run_model
run_node = OctavoBackend.run_node
supports_device = OctavoBackend.supports_device
