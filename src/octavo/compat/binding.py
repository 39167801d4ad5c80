"""`IOBinding`: a run's inputs, and the caller's buffers that its outputs are written into."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from octavo.compat.values import OrtValue, array_at, require_cpu, unwrapped
from octavo.dtypes.elements import Array
from octavo.errors import InvalidValueError
from octavo.ops.core.interpreter import fresh

if TYPE_CHECKING:
    from octavo.session.inference import Session


class IOBinding:
    """`buffers` has each bound output, with None for one that every run allocates anew."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.feeds: dict[str, Any] = {}
        self.buffers: dict[str, Array | None] = {}
        self.results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.feeds[name] = unwrapped(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self.buffers[name] = None
        elif element_type is None or shape is None:
            raise InvalidValueError(f'the buffer of output "{name}" needs element_type and shape')
        else:
            self.buffers[name] = array_at(buffer_ptr, element_type, shape)
        self.results.pop(name, None)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.buffers[name] = ortvalue.numpy()
        self.results.pop(name, None)

    def get_outputs(self) -> list[OrtValue]:
        """Return the outputs in the order in which they were bound."""
        return [OrtValue(self.results.get(name, buffer)) for name, buffer in self.buffers.items()]

    def get_outputs_as_ortvaluevector(self) -> list[OrtValue]:
        return self.get_outputs()

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [fresh(value.contents) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self.feeds = {}

    def clear_binding_outputs(self) -> None:
        self.buffers, self.results = {}, {}

    def synchronize_inputs(self) -> None:
        """Do nothing, since the CPU's memory is always current."""

    def synchronize_outputs(self) -> None:
        """Do nothing, since a run returns only when its outputs are written."""

    @property
    def _iobinding(self) -> Self:
        """ONNX Runtime's native binding, which programs reach for to call `get_outputs`."""
        return self
