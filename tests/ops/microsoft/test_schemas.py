"""Every attribute, input and output of ONNX Runtime's own operators is taken or refused.

The reader refuses an attribute or input that a declaration does not name. So one can be ignored
only if it is named and never read, which is what these tests look for. What each does is held to
ONNX Runtime in the other tests here.
"""

import ast
import inspect
import textwrap

import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from octavo.errors import UnsupportedError
from octavo.graph.nodes import Node, Value
from octavo.ops.core.signatures import check_node, signature
from octavo.ops.core.table import operators

DOMAIN = "com.microsoft"
SCHEMAS = {f"{s.domain}.{s.name}": s for s in get_all_operator_schema() if s.domain == DOMAIN}
DECLARED = sorted(name for name in operators() if name.startswith(f"{DOMAIN}."))


def parsed(function):
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def loaded(tree):
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is ast.Load}


def quoted(function):
    """The strings in the modules of a function and of those that it calls."""
    callees = map(function.__globals__.get, loaded(parsed(function)))
    modules = {inspect.getmodule(f) for f in (function, *filter(inspect.isfunction, callees))}
    trees = (ast.parse(inspect.getsource(module)) for module in modules)
    found = {str(n.value) for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant)}
    return found | {prefix + rest for prefix in found if prefix.endswith("_") for rest in found}


def unread(function):
    """The parameters that a function neither reads, nor has looked up in its `locals()`."""
    names = loaded(parsed(function))
    names |= quoted(function) if "locals" in names else set()
    return set(inspect.signature(function).parameters) - names


def default_of(attribute):
    proto = onnx.AttributeProto.FromString(attribute._default_value)
    value = onnx.helper.get_attribute_value(proto) if proto.type else None
    return value.decode() if isinstance(value, bytes) else value


def test_an_ignored_parameter_is_found():
    def careless(x, mask=None, *, alpha=1, beta=2):
        return x * locals()["alpha"]

    assert sorted(unread(careless)) == "beta mask".split()  # noqa: SIM905


@pytest.mark.parametrize("name", DECLARED)
def test_every_parameter_is_read(name):
    assert unread(operators()[name].function) == set()


@pytest.mark.parametrize("name", DECLARED)
def test_every_attribute_is_taken_with_its_default_or_refused(name):
    inputs, attributes, kinds = signature(name)
    assert inspect.Parameter.VAR_KEYWORD not in kinds
    for key, attribute in SCHEMAS[name].attributes.items():
        if key not in attributes:
            with pytest.raises(UnsupportedError, match=key):
                check_node(Node(name, [Value() for _ in inputs], [Value()], {key: 1}))
        elif attribute.required:
            assert attributes[key].default is inspect.Parameter.empty, key
        elif (default := default_of(attribute)) is not None:
            assert attributes[key].default == pytest.approx(default), key


@pytest.mark.parametrize("name", DECLARED)
def test_every_input_is_taken_or_refused(name):
    inputs, _, kinds = signature(name)
    count = len(SCHEMAS[name].inputs)
    assert len(inputs) <= count
    if len(inputs) < count and inspect.Parameter.VAR_POSITIONAL not in kinds:
        with pytest.raises(UnsupportedError, match="inputs"):
            check_node(Node(name, [Value() for _ in range(len(inputs) + 1)], [Value()]))


@pytest.mark.parametrize("name", DECLARED)
def test_every_output_is_given_or_counted(name):
    """A declaration that is not told the number of outputs must return them all."""
    declared, count = operators()[name], len(SCHEMAS[name].outputs)
    if count > 1 and "outputs" not in declared.parameters:
        members = inspect.signature(declared.function, eval_str=True).return_annotation.__args__
        assert members[-1] is ... or len(members) == count
