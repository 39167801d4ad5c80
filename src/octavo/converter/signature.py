"""A module's inputs and outputs as flat lists of named tensors."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from octavo.errors import InvalidTypeError, InvalidValueError

# For each input, the axes whose size may vary, and a name that axes of equal size share.
DynamicAxes = dict[str, dict[int, str]]
Tensors = Sequence[torch.Tensor]

_IMAGE_RANK = 4


class Call:
    """A module with example arguments. What is not a tensor in them is a constant of the model."""

    def __init__(self, module: torch.nn.Module, example: Any) -> None:
        if isinstance(example, Mapping):
            arguments, options = (), dict(example)
        else:
            arguments, options = (
                tuple(example) if type(example) in (tuple, list) else (example,),
                {},
            )
        self.module = module
        paths, self._structure = pytree.tree_flatten_with_path((arguments, options))
        self._leaves = [leaf for _, leaf in paths]
        positional = _positional_names(module, len(arguments))
        self.names, self.inputs = [], []
        for (group, first, *rest), leaf in paths:
            if isinstance(leaf, torch.Tensor):
                stem = _key(first) if _key(group) else positional[_key(first)]
                self.names.append("_".join([stem, *(str(_key(part)) for part in rest)]))
                self.inputs.append(leaf.detach())
        if not self.inputs:
            raise InvalidTypeError("the example inputs hold no torch.Tensor; pass a tuple of them")

    def __call__(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        """Return the tensors among the module's results, named by their keys if they have any."""
        given = iter(inputs)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        arguments, options = pytree.tree_unflatten(leaves, self._structure)
        outputs = {}
        for path, leaf in pytree.tree_flatten_with_path(self.module(*arguments, **options))[0]:
            if isinstance(leaf, torch.Tensor):
                keys = [_key(part) for part in path]
                name = "_".join(map(str, keys))
                if not keys or not isinstance(keys[0], str) or name in self.names:
                    name = f"output_{name}".rstrip("_")
                outputs[name] = leaf
        return outputs

    def resized(self, axes: DynamicAxes, change: int = 1) -> list[torch.Tensor]:
        """Return the example with each of these axes shorter, or longer by repeating its end, which
        keeps offsets in order."""
        inputs = []
        for name, x in zip(self.names, self.inputs, strict=True):
            for axis in axes.get(name, ()):
                last = x.shape[axis] - 1
                x = x.index_select(axis, torch.arange(last + 1 + change).clamp(max=last))
            inputs.append(x)
        return inputs

    def other_example(self, axes: DynamicAxes) -> list[torch.Tensor] | None:
        """Return inputs of other sizes on these axes, if the module takes any."""
        sizes = [
            x.shape[a]
            for n, x in zip(self.names, self.inputs, strict=True)
            for a in axes.get(n, ())
        ]
        for change in (1, -1) if min(sizes, default=0) > 2 else (1,):
            try:
                self(inputs := self.resized(axes, change))
            except Exception:  # A module refuses a size with an error of any kind.
                continue
            return inputs
        return None

    def free_axes(self) -> DynamicAxes:
        """Find the axes on which the module takes another size. Of images, only the batch is tried.

        Axes of one size change together, as the tokens and their mask must.
        """
        by_position, by_size = defaultdict(list), defaultdict(list)
        for name, x in zip(self.names, self.inputs, strict=True):
            for axis, size in enumerate(x.shape[: 1 if x.ndim >= _IMAGE_RANK else None]):
                by_position[axis, size].append((name, axis))
                by_size[size].append((name, axis))
        alone = [[member] for group in by_position.values() for member in group]
        found: DynamicAxes = {}
        tried = []
        for group in (*by_position.values(), *by_size.values(), *alone):
            if group in tried or any(axis in found.get(name, ()) for name, axis in group):
                continue
            tried.append(group)
            more = {name: dict(axes) for name, axes in found.items()}
            for name, axis in group:
                more.setdefault(name, {})[axis] = "{}_{}".format(*group[0])
            if self.other_example(more) is not None:
                found = more
        return found

    def checked_axes(self, given: Mapping[str, Any]) -> DynamicAxes:
        """Take `dynamic_axes` as `torch.onnx.export` does: a list of axes, or their names."""
        ranks = {name: x.ndim for name, x in zip(self.names, self.inputs, strict=True)}
        axes: DynamicAxes = {}
        for name, chosen in given.items():
            if name not in ranks:
                raise InvalidValueError(
                    f'dynamic_axes names "{name}", but the inputs are {", ".join(ranks)}'
                )
            for axis in chosen:
                if type(axis) is not int or not -ranks[name] <= axis < ranks[name]:
                    raise InvalidValueError(f'input "{name}" has no axis {axis!r}')
                label = chosen[axis] if isinstance(chosen, Mapping) else f"{name}_{axis}"
                axes.setdefault(name, {})[axis % ranks[name]] = label
        return axes


def _key(part: Any) -> Any:
    return next(getattr(part, name) for name in ("idx", "key", "name") if hasattr(part, name))


def _positional_names(module: torch.nn.Module, count: int) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule):
        forward: Any = module.forward
        names = [argument.name for argument in forward.schema.arguments[1:]]
    else:
        parameters = inspect.signature(module.forward).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"input_{i}" for i in range(len(names), count))]
