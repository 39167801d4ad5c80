"""Every operation on every dtype, against NumPy and against Python's integers."""

import math
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.operations import CASES, SHAPE
from support.tensors import (
    INTEGERS,
    PLAIN,
    QUANTIZED,
    SCHEMES,
    examples,
    name_of,
    random_quantized,
    random_values,
    values,
    wrapped,
)

import octavo as oc
from octavo.dtypes.elements import name_of as element_name
from octavo.ops.core.table import lookup
from octavo.tensors.ops.arithmetic import UFUNCS
from octavo.tensors.ops.dispatch import OPERATIONS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DIVISIONS = ("divide", "floor_divide", "remainder", "fmod")
# These add in another order than the reference does, or approximate a function.
ROUNDED = {"sigmoid", "erf", "gelu", "softmax", "log_softmax", "avg_pool2d"}
ROUNDED |= {"adaptive_avg_pool2d", "batch_norm", "layer_norm", "embedding_bag", "hardswish"}
PRODUCTS = {"matmul", "linear", "conv2d", "conv_transpose2d"}


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def test_every_operation_has_a_case():
    assert set(CASES) == set(OPERATIONS)


def check(name, operands, arrays, compare):
    own, reference = CASES[name]
    try:
        expected = reference(*arrays)
    except (TypeError, ValueError) as refused:
        with pytest.raises(TypeError if isinstance(refused, TypeError) else ValueError) as caught:
            own(*operands)
        assert isinstance(caught.value, oc.OctavoError)
        return
    for actual, wanted in zip(listed(own(*operands)), listed(expected), strict=True):
        assert actual.shape == wanted.shape, name
        compare(actual, wanted)


@pytest.mark.parametrize("dtype", PLAIN, ids=name_of)
@pytest.mark.parametrize("name", CASES)
def test_plain_tensors_agree_with_numpy(name, dtype):
    def compare(actual, expected):
        narrows = expected.dtype == dtype.working and name != "bitwise_count"
        assert actual.dtype == (dtype if narrows else expected.dtype)
        if narrows and dtype.bits < 8:
            expected = wrapped(expected, dtype).astype(dtype.working)
        elif narrows:
            expected = expected.astype(dtype.numpy).astype(dtype.working)
        if expected.dtype.kind == "f" and name in ROUNDED | PRODUCTS:
            tolerance = 2.0 ** (3 - actual.dtype.digits)
            # Terms cancel, so the error goes with the largest of them: 4, or a product of two.
            margin = tolerance * (16 if name in PRODUCTS else 4)
            np.testing.assert_allclose(values(actual), expected, tolerance, margin)
        else:
            np.testing.assert_array_equal(values(actual), expected)

    for seed in range(4):
        rng = np.random.default_rng(seed)
        a, b = (random_values(rng, dtype, SHAPE) for _ in range(2))
        if name in DIVISIONS and not dtype.is_floating_point:
            b[b == 0] = 1
        if name == "power" and seed and dtype.working.kind == "i":
            b[b < 0] = 5
        if name in ROUNDED and dtype.working.kind in "iu":
            a %= 8
        check(name, [oc.tensor(x, dtype) for x in (a, b)], (a, b), compare)


@pytest.mark.parametrize("dtype", QUANTIZED, ids=name_of)
@pytest.mark.parametrize("name", CASES)
def test_quantized_tensors_agree_with_numpy_on_their_values(name, dtype):
    def compare(actual, expected):
        assert actual.dtype in (dtype, expected.dtype)
        if name in ("clamp", "scatter"):  # A new value takes the nearest step, within the range.
            inside = np.abs(values(actual) - expected) <= 2.0 ** (1 - min(dtype.bits, 21))
            ends = np.isin(values(actual.int_repr()), (dtype.min, dtype.max))
            assert (inside | ends).all()
        elif name in ROUNDED | PRODUCTS:
            np.testing.assert_allclose(values(actual), expected, 1e-5, 1e-5)
        else:
            np.testing.assert_array_equal(values(actual), expected)

    rng = np.random.default_rng(0)
    for scheme in SCHEMES[: 2 if name in PRODUCTS and dtype.bits > 8 else None]:
        (x, a), (y, b) = (random_quantized(rng, dtype, scheme, SHAPE) for _ in range(2))
        check(name, (x, y), (a, b), compare)


PYTHON_OPERATORS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(operator.and_, operator.or_, operator.xor),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
]


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
@examples(25)
@given(data=st.data())
def test_integers_are_exact(dtype, data):
    numbers = st.integers(dtype.min, dtype.max) | st.sampled_from([dtype.min, dtype.max, 0, 1])
    pairs = data.draw(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=7))
    left, right = ([pair[i] for pair in pairs] for i in (0, 1))
    a, b = oc.tensor(left, dtype), oc.tensor(right, dtype)

    def exact(numbers):
        return wrapped(np.array(list(numbers), object), dtype).tolist()

    for function in PYTHON_OPERATORS:
        if function in (operator.floordiv, operator.mod) and 0 in right:
            with pytest.raises(ZeroDivisionError):
                function(a, b)
            continue
        expected = exact(map(function, left, right))
        assert function(a, b).tolist() == expected
        assert function(a, right[0]).tolist()[0] == function(left[0], b).tolist()[0] == expected[0]
    shift = data.draw(st.integers(0, min(dtype.max, dtype.bits + 1)))
    assert (a << shift).tolist() == exact(x << shift for x in left)
    assert (a >> shift).tolist() == [x >> shift for x in left]
    assert (a**shift).tolist() == exact(x**shift for x in left)
    assert (~a).tolist() == exact(~x for x in left)
    assert (-a).tolist() == exact(-x for x in left)
    assert a.bitwise_count().tolist() == [x.bit_count() for x in left]
    assert a.sum().item() == wrapped(sum(left), oc.int64 if dtype.is_signed else oc.uint64)
    assert (a @ b).item() == exact([sum(x * y for x, y in pairs)])[0]
    assert a.sort(descending=True).tolist() == sorted(left, reverse=True)
    order = sorted(range(len(left)), key=left.__getitem__, reverse=True)
    assert a.argsort(descending=True).tolist() == order
    digits = data.draw(st.integers(-21, 1))
    assert a.round(digits).tolist() == exact(round(x, digits) for x in left)
    assert [math.floor(a[0]), math.ceil(a[0]), math.trunc(a[0]), round(a[0])] == [left[0]] * 4
    assert oc.tensor(list(a)).tolist() == left
    assert oc.searchsorted(a.sort(), right[0]).item() == sum(x < right[0] for x in left)


@pytest.mark.parametrize("dtype", PLAIN, ids=name_of)
def test_elementwise_operations_mean_what_their_operators_do(dtype):
    rng = np.random.default_rng(1)
    a, b = (np.abs(random_values(rng, dtype, SHAPE)) for _ in range(2))
    a, b = (oc.tensor(x, dtype) for x in (a, b))
    b = b if dtype.is_floating_point or dtype is oc.bool else b % 5 + 1
    for ufunc, function in UFUNCS.items():
        name = OPERATIONS[function.__name__].operator
        if name and ufunc is not np.matmul and element_name(dtype.numpy) in lookup(name).accepts:
            expected = oc.call_operator(name, *(a, b)[: ufunc.nin])
            actual = function(*(a, b)[: ufunc.nin])
            assert actual.dtype is expected.dtype, name
            margin = 2.0 ** (1 - dtype.digits) * dtype.is_floating_point
            np.testing.assert_allclose(values(actual), values(expected), margin, err_msg=name)


def test_every_named_operator_is_in_the_table():
    assert all(lookup(row.operator) for row in OPERATIONS.values() if row.operator)


@pytest.mark.parametrize("first", PLAIN, ids=name_of)
def test_mixed_operands_meet_in_the_promoted_dtype(first):
    for second in PLAIN:
        a, b = oc.ones(3, first), oc.ones(3, second)
        if oc.uint64 in (first, second) and {first, second} & set(INTEGERS[1::2]):
            for function in (oc.add, oc.maximum, oc.matmul, lambda a, b: oc.concat([a, b])):
                with pytest.raises(TypeError, match="no integer type holds both"):
                    function(a, b)
        else:
            assert (a * b).dtype is oc.concat([a, b]).dtype is oc.promote_types(first, second)
            assert (a * b).tolist() == [1] * 3
        assert (a == b).all()


def test_uint64_compares_exactly_with_signed_integers():
    assert (oc.tensor([2**63, 2**63 - 1], oc.uint64) > oc.tensor(2**63 - 1)).tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
def test_division_by_zero_is_an_error_and_changes_nothing(dtype):
    a, b = oc.tensor([6, 0], dtype), oc.tensor([2, 0], dtype)
    for function in (oc.divide, oc.floor_divide, oc.remainder, oc.fmod, divmod, operator.ifloordiv):
        for divisor in (b, 0):
            with pytest.raises(ZeroDivisionError) as caught:
                function(a, divisor)
            assert isinstance(caught.value, oc.OctavoError)
    assert a.tolist() == [6, 0]
    assert (oc.tensor([1.0]) / 0).item() == np.inf


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", INTEGERS[1::2], ids=name_of)
def test_overflow_wraps_silently(dtype):
    lowest = oc.tensor(dtype.min, dtype)
    assert (lowest // -1).item() == abs(lowest).item() == (lowest - 1 + 1).item() == dtype.min


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
def test_python_integers_must_fit(dtype):
    a, beyond = oc.ones(2, dtype), dtype.max + 1
    for use in (
        lambda: a + beyond,
        lambda: a.fill(beyond),
        lambda: oc.tensor([beyond], dtype),
        lambda: oc.tensor(range(dtype.max, beyond + 1), dtype),
        lambda: oc.full(2, dtype.min - 1, dtype),
        lambda: oc.where([True, False], a, beyond),
        lambda: oc.arange(dtype.max - 1, beyond + 1, dtype=dtype),
    ):
        with pytest.raises(OverflowError) as caught:
            use()
        assert isinstance(caught.value, oc.OctavoError)
    assert (a < beyond).all()
    assert a.clamp(dtype.min - 1, beyond).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
def test_operators_in_place_write_through_views(dtype):
    whole = oc.arange(6, dtype=dtype)
    part = whole[1::2]
    part += 1
    part //= oc.tensor([1, 2, 3], dtype)
    assert whole.tolist() == [0, 2, 2, 2, 4, 2]
    with pytest.raises(TypeError):
        part += 0.5
    with pytest.raises(ValueError, match="shape"):
        part += oc.ones((2, 3), dtype)


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
def test_creation_is_exact(dtype):
    top = dtype.max
    assert oc.arange(top - 5, top + 1, 2, dtype).tolist() == [top - 5, top - 3, top - 1]
    assert oc.arange(top, dtype.min - 1, -top, dtype).tolist() == list(
        range(top, dtype.min - 1, -top)
    )
    assert oc.arange(3, 3, dtype=dtype).shape == (0,)
    assert oc.full((1, 3), top, dtype).tolist() == [[top] * 3]
    assert oc.eye(2, dtype=dtype).tolist() == [[1, 0], [0, 1]]
    template = oc.empty((3,), dtype)
    assert (oc.zeros_like(template).tolist(), oc.ones_like(template).tolist()) == ([0] * 3, [1] * 3)
    assert oc.empty_like(template).dtype is oc.zeros(2, dtype).dtype is dtype


def test_lists_of_large_integers_stay_exact():
    assert oc.tensor([1, 2**64 - 1]).tolist() == [1, 2**64 - 1]
    assert oc.tensor([[np.uint64(2**60 + 1)], [-1]]).tolist() == [[2**60 + 1], [-1]]
    assert oc.tensor([2**63, 0.5]).dtype is oc.float64
    for numbers in ([-1, 2**63], [2**64]):
        with pytest.raises(OverflowError):
            oc.tensor(numbers)


def test_a_plain_dtype_is_the_one_to_compute_in():
    a = oc.tensor([100, 100], oc.int8)
    assert oc.add(a, a, dtype=oc.int16).tolist() == [200, 200]
    assert a.sum(dtype=oc.int8).item() == -56


def test_the_dtype_of_positions_and_truth_values_leaves_the_operands_alone():
    x = oc.tensor([0.7, 0.1, 0.9])
    assert x.argmax(dtype=oc.int32).item() == 2
    assert x.argsort(dtype=oc.uint8).tolist() == [1, 0, 2]
    assert x.count_nonzero(dtype=oc.int32).item() == 3
    assert oc.less(x, x.flip(), dtype=oc.bool).tolist() == [True, False, False]
    mixed = [oc.tensor([-1], oc.int8), oc.tensor([2], oc.uint64)]
    assert oc.concat(mixed, dtype=oc.int16).tolist() == [-1, 2]


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
def test_one_bound_clamps_many_integers(dtype):
    array = random_values(np.random.default_rng(0), dtype, 5000)
    x = oc.tensor(array, dtype)
    for actual, bounds in ((x.relu(), (0,)), (x.clamp(2), (2,)), (x.clamp(max=2), (None, 2))):
        assert actual.dtype is dtype
        np.testing.assert_array_equal(values(actual), array.clip(*bounds))


def test_integers_round_half_to_even():
    numbers = [-35, -25, -15, -14, 5, 15, 25, 26, 2**62 + 11, 2**62 + 21]
    assert oc.tensor(numbers).round(-1).tolist() == [round(x, -1) for x in numbers]


@pytest.mark.parametrize("dtype", [d for d in PLAIN if d.is_floating_point], ids=name_of)
def test_a_python_number_equals_the_tensor_made_from_it(dtype):
    x = oc.tensor([0.1, 2], dtype)
    assert (x == 0.1).tolist() == (x <= 0.1).tolist() == oc.equal(0.1, x).tolist() == [True, False]
    assert (x < 1e6).all()
    assert oc.tensor(list(x)).tolist() == x.tolist()


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [oc.int8, oc.uint64, oc.float32], ids=name_of)
def test_long_rows_sort_and_select_as_a_stable_sort_does(dtype, largest):
    rng = np.random.default_rng(0)
    array = random_values(rng, dtype, (700, 9))
    if dtype.is_floating_point:
        array = np.where(rng.random(array.shape) < np.linspace(0, 1, 9) ** 4, np.nan, array.round())
    ranks = np.unique(array, return_inverse=True)[1].reshape(array.shape)
    order = (-ranks if largest else ranks).argsort(0, stable=True)
    x, ordered = oc.tensor(array), np.take_along_axis(array, order, 0)
    np.testing.assert_array_equal(x.sort(0, descending=largest), ordered)
    for k in (0, 1, 30, 700):
        chosen, positions = x.topk(k, 0, largest=largest)
        np.testing.assert_array_equal(positions, order[:k])
        np.testing.assert_array_equal(chosen, ordered[:k])


def test_an_unknown_argument_is_named_beside_those_that_exist():
    for x in (oc.ones(2), oc.quantize_per_tensor_dynamic([1.0])):
        with pytest.raises(TypeError, match="sum has no argument dim; it takes x, axis, keepdims"):
            x.sum(dim=0)


def test_large_byte_products_wrap_as_numpy_does():
    rng = np.random.default_rng(0)
    a, b = (random_values(rng, oc.int8, shape) for shape in ((2, 130, 255), (255, 257)))
    np.testing.assert_array_equal(oc.matmul(a, b).numpy(), a @ b, strict=True)


@pytest.mark.parametrize("reduce", ["add", "multiply", "min", "max"])
@pytest.mark.parametrize("dtype", [oc.int4, oc.uint64], ids=name_of)
def test_scatter_combines_repeated_positions(dtype, reduce):
    result = oc.tensor([2, 3], dtype).scatter(0, [0, 0], [1, 3], reduce)
    assert result.tolist() == [{"add": 6, "multiply": 6, "min": 1, "max": 3}[reduce], 3]


@pytest.mark.parametrize(
    ("use", "kind"),
    [
        (lambda a: a + oc.ones(5), ValueError),
        (lambda a: a + "text", TypeError),
        (lambda a: a.sum(2), IndexError),
        (lambda a: a.sum(axes=0), TypeError),
        (lambda a: a[4], IndexError),
        (lambda a: a[np.array([2**64 - 1], np.uint64)], IndexError),
        (lambda a: a.take([0.5]), TypeError),
        (lambda a: a.reshape(5), ValueError),
        (lambda a: a[None].transpose(0, 1), ValueError),
        (lambda a: a.item(), ValueError),
        (lambda a: a.view(2, 2), TypeError),
        (lambda a: a.astype(oc.qint8), TypeError),
        (lambda a: a.astype(np.complex64), TypeError),
        (lambda a: a.topk(7), ValueError),
        (lambda a: a.broadcast_to(2, 4, 6).fill(0), ValueError),
        (lambda a: a.split(5), ValueError),
        (lambda a: a.pad(-1), ValueError),
        (lambda a: a.pad(1, "mirror"), ValueError),
        (lambda a: a.depth_to_space(2), ValueError),
        (lambda a: a[None, None].depth_to_space(2), ValueError),
        (lambda a: a[None, None].space_to_depth(4), ValueError),
        (lambda a: oc.concat([]), ValueError),
        (lambda a: oc.tensor([[1], [2, 3]]), ValueError),
        (lambda a: oc.zeros(-1), ValueError),
        (lambda a: oc.zeros(2**50), MemoryError),
        (lambda a: oc.call_operator("Nothing", a), NotImplementedError),
    ],
)
@pytest.mark.parametrize("dtype", [oc.int4, oc.uint32], ids=name_of)
def test_mistakes_are_octavo_errors_of_the_usual_kind(dtype, use, kind):
    with pytest.raises(kind) as caught:
        use(oc.ones(SHAPE, dtype))
    assert isinstance(caught.value, oc.OctavoError)


@pytest.mark.parametrize("zero", [oc.tensor(0), np.array(0), oc.zeros(2, oc.int8)])
def test_a_tensor_given_to_max_or_min_is_an_operand(zero):
    x = oc.tensor([[-1, 2], [3, -4]])
    assert oc.max(x, zero).tolist() == x.max(zero).tolist() == [[0, 2], [3, 0]]
    assert oc.min(x, zero).tolist() == x.min(zero).tolist() == [[-1, 0], [0, -4]]
    q = oc.quantize_per_tensor(x.astype(oc.float32), 1.0, 0, oc.qint8)
    assert q.max(zero, scale=0.5).int_repr().tolist() == [[0, 4], [6, 0]]
    assert x.max(np.int64(0)).tolist() == x.max(axis=oc.tensor(0)).tolist() == [3, 2]
