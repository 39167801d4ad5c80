"""Every integer type gives what Python's integers give, wrapped to its width."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from octavo.dtypes.elements import INTEGERS, element, integer_limits, to_onnx
from octavo.errors import DivisionByZeroError
from octavo.ops.core.build import evaluate
from octavo.ops.core.operands import BYTE_INTEGERS


@pytest.fixture(params=sorted(BYTE_INTEGERS))
def dtype(request):
    return np.dtype(request.param)


def edges(dtype):
    """The values at which signs, overflow and detours through floats show."""
    low, high = integer_limits(dtype)
    bits = 8 * dtype.itemsize
    candidates = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, bits - 1, bits, 2**24 + 1, 2**53 + 1]
    return sorted({x for x in [*candidates, high // 2 + 1, high - 1, high] if low <= x <= high})


def wrap(number, dtype):
    low, high = integer_limits(dtype)
    return (number - low) % (high - low + 1) + low


def run(name, *inputs, **attributes):
    return evaluate(name, inputs, attributes)[0]


def assert_exact(result, numbers, dtype):
    assert result.dtype == dtype
    assert result.tolist() == [wrap(number, dtype) for number in numbers]


def quotient(a, b):
    return math.trunc(Fraction(a, b))


BINARY = [
    ("Add", {}, operator.add),
    ("Sub", {}, operator.sub),
    ("Mul", {}, operator.mul),
    ("Div", {}, quotient),
    ("Mod", {}, operator.mod),
    ("Mod", {"fmod": 1}, lambda a, b: a - quotient(a, b) * b),
    ("Min", {}, min),
    ("Max", {}, max),
    ("Clip", {}, max),
    ("BitwiseAnd", {}, operator.and_),
    ("BitwiseOr", {}, operator.or_),
    ("BitwiseXor", {}, operator.xor),
    ("BitShift", {"direction": "LEFT"}, lambda a, b: a << b if 0 <= b < 64 else 0),
    ("BitShift", {"direction": "RIGHT"}, lambda a, b: a >> (b if 0 <= b < 64 else 64)),
    ("PRelu", {}, lambda a, b: a * b if a < 0 else a),
]


@pytest.mark.parametrize(("name", "attributes", "function"), BINARY)
def test_binary_operators(dtype, name, attributes, function):
    pairs = [
        p for p in itertools.product(edges(dtype), repeat=2) if p[1] or name not in ("Div", "Mod")
    ]
    result = run(name, *np.array(pairs, dtype).T, **attributes)
    assert_exact(result, itertools.starmap(function, pairs), dtype)


def test_comparisons(dtype):
    pairs = list(itertools.product(edges(dtype), repeat=2))
    names = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
    for name, short in zip(names, ("eq", "lt", "le", "gt", "ge"), strict=True):
        expected = list(itertools.starmap(getattr(operator, short), pairs))
        assert run(name, *np.array(pairs, dtype).T).tolist() == expected


def test_unary_operators(dtype):
    numbers = edges(dtype)
    for name, function in {
        "Neg": operator.neg,
        "Abs": abs,
        "BitwiseNot": operator.invert,
        "Relu": lambda x: max(x, 0),
        "Sign": lambda x: (x > 0) - (x < 0),
    }.items():
        assert_exact(run(name, np.array(numbers, dtype)), map(function, numbers), dtype)


@pytest.mark.parametrize(("bias", "lambd"), [(0, 0.5), (1.5, 1.5), (-2, 2), (8.5, 1), (1, 300)])
def test_shrink(dtype, bias, lambd):
    numbers, shift = edges(dtype), Fraction(bias)
    expected = [int(x + shift if x < -lambd else x - shift if x > lambd else 0) for x in numbers]
    assert_exact(run("Shrink", np.array(numbers, dtype), bias=bias, lambd=lambd), expected, dtype)


@pytest.mark.parametrize("exponent_type", ["int8", "int64", "uint64"])
def test_powers(dtype, exponent_type):
    def power(base, exponent):
        return pow(base, abs(exponent), 2**64) if exponent >= 0 or abs(base) == 1 else 0

    for exponent in edges(np.dtype(exponent_type)):
        bases = [base for base in edges(dtype) if base or exponent >= 0]
        result = run("Pow", np.array(bases, dtype), np.array(exponent, exponent_type))
        assert_exact(result, [power(base, exponent) for base in bases], dtype)


def test_a_whole_float_exponent_is_exact():
    assert run("Pow", np.int64([3, 17]), np.float32([39, 0.5])).tolist() == [3**39, 4]


def test_dividing_by_zero_is_an_error(dtype):
    for name in ("Div", "Mod"):
        with pytest.raises(DivisionByZeroError):
            run(name, np.ones(2, dtype), np.array([1, 0], dtype))
        assert run(name, np.ones(0, dtype), np.zeros(1, dtype)).size == 0
    with pytest.raises(DivisionByZeroError):
        run("Pow", np.zeros(1, dtype), np.int64([-1]))
    with pytest.raises(DivisionByZeroError):
        run("ReduceMean", np.zeros(0, dtype))


def triples(dtype):
    rows = list(itertools.product(edges(dtype), repeat=3))[::7]
    return rows, np.array(rows, dtype)


def test_reductions(dtype):
    rows, data = triples(dtype)
    for name, function in {
        "Sum": sum,
        "Prod": math.prod,
        "Max": max,
        "Min": min,
        "Mean": lambda row: quotient(sum(row), 3),
        "L1": lambda row: sum(map(abs, row)),
        "SumSquare": lambda row: sum(x * x for x in row),
        "L2": lambda row: math.isqrt(sum(x * x for x in row)),
    }.items():
        result = run(f"Reduce{name}", data, np.int64([1]), keepdims=0)
        assert_exact(result, map(function, rows), dtype)
        assert_exact(run(f"Reduce{name}", data[-1]), [function(rows[-1])], dtype)


def test_running_totals_and_contractions(dtype):
    rows, data = triples(dtype)
    assert_exact(run("CumSum", data, np.array(1))[:, -1], map(sum, rows), dtype)
    products = run("CumProd", data, np.array(1), exclusive=1, reverse=1)
    assert_exact(products[:, 0], [b * c for _, b, c in rows], dtype)
    squares = [sum(x * x for x in row) for row in rows]
    assert_exact(run("Einsum", data, data, equation="ij,ij->i"), squares, dtype)


def test_ranking(dtype):
    rows, data = triples(dtype)
    assert run("ArgMax", data, axis=1, keepdims=0).tolist() == [r.index(max(r)) for r in rows]
    last = run("ArgMin", data, axis=1, keepdims=0, select_last_index=1)
    assert last.tolist() == [2 - r[::-1].index(min(r)) for r in rows]
    for largest in (0, 1):
        _, positions = evaluate("TopK", [data, np.int64([2])], {"largest": largest}, 2)
        expected = [sorted(range(3), key=r.__getitem__, reverse=bool(largest))[:2] for r in rows]
        assert positions.tolist() == expected
    assert run("Unique", data).tolist() == edges(dtype)


def test_scattered_reductions(dtype):
    rows, data = triples(dtype)
    indices = np.zeros((len(rows), 2), np.int32)
    functions = {
        "add": sum,
        "mul": math.prod,
        "max": max,
        "min": min,
        "mean": lambda r: sum(r) // 3,
    }
    for name, function in functions.items():
        result = run("ScatterElements", data[:, :1], indices, data[:, 1:], axis=1, reduction=name)
        assert_exact(result[:, 0], map(function, rows), dtype)


def test_a_range_spans_its_whole_type(dtype):
    low, high = integer_limits(dtype)
    step = high // 3
    result = run("Range", *(np.array(number, dtype) for number in (low, high, step)))
    assert_exact(result, range(low, high, step), dtype)


@pytest.mark.parametrize("source", sorted(INTEGERS))
def test_casts_wrap_and_strings_are_exact(source):
    numbers = edges(element(source))
    data = np.array(numbers, element(source))
    for target in map(element, INTEGERS):
        assert_exact(run("Cast", data, to=to_onnx(target)), numbers, target)
    text = run("Cast", data, to=to_onnx(np.dtype(object)))
    assert text.tolist() == [str(number) for number in numbers]
    assert_exact(run("Cast", text, to=to_onnx(data.dtype)), numbers, data.dtype)
