"""The standard operators against NumPy and their specifications."""

import itertools
import math

import numpy as np
import onnx.defs
import pytest

from octavo.dtypes.elements import ANY, element, to_onnx
from octavo.errors import InvalidIndexError, InvalidTypeError, InvalidValueError
from octavo.ops.core.build import evaluate
from octavo.ops.core.table import operators
from octavo.ops.onnx.math.casting import CASTABLE


def run(name, *inputs, **attributes):
    arrays = [x if x is None or isinstance(x, np.ndarray) else np.array(x) for x in inputs]
    return evaluate(name, arrays, attributes)[0]


def assert_same(result, expected):
    np.testing.assert_array_equal(result, expected, strict=True)


def test_operators_accept_every_integer_type_of_every_schema():
    missing = []
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain or schema.name not in operators() or not schema.inputs:
            continue
        allowed = {text.removeprefix("tensor(")[:-1] for text in schema.inputs[0].types}
        integers = {name for name in allowed & ANY if "int" in name}
        missing += [(schema.name, name) for name in integers - operators()[schema.name].accepts]
    assert not missing


@pytest.mark.parametrize("name", sorted(ANY))
def test_data_of_any_type_can_be_moved(name):
    positions = np.arange(16).reshape(1, 4, 2, 2)
    symbols = np.array(["a", "b"], object) if name == "object" else np.array([1.0, 0.0])
    table = symbols.astype(element(name))[np.random.default_rng(0).integers(2, size=16)]
    for operator, inputs, attributes in [
        ("DepthToSpace", [], {"blocksize": 2, "mode": "CRD"}),
        ("SpaceToDepth", [], {"blocksize": 2}),
        ("Tile", [[2, 1, 3, 1]], {}),
        ("Pad", [[0, 1, 3, 0, 0, 2, 0, 1]], {"mode": "reflect"}),
        ("Slice", [[3], [0], [1], [-2]], {}),
        ("Gather", [-1], {"axis": 1}),
        ("GatherND", [[0, 3, 1, 0]], {}),
        ("GatherElements", [[[[[1, -2]]]]], {"axis": 2}),
        ("ReverseSequence", [[3]], {"batch_axis": 0, "time_axis": 1}),
        ("Compress", [[True, False, True]], {"axis": 1}),
    ]:
        result = run(operator, table[positions], *inputs, **attributes)
        expected = np.asarray(table[run(operator, positions, *inputs, **attributes)], table.dtype)
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        assert repr(result.tolist()) == repr(expected.tolist())


def test_strings_are_padded_and_masked_with_empty_ones():
    text = np.array([["a", "b"], ["c", "d"]], object)
    assert run("Pad", text, [0, 1, 0, 0]).tolist() == [["", "a", "b"], ["", "c", "d"]]
    assert run("Trilu", text).tolist() == [["a", "b"], ["", "d"]]
    assert run("ScatterND", text, [0, 1], np.array("e", object)).tolist() == [
        ["a", "e"],
        ["c", "d"],
    ]


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_crops_and_then_pads_like_numpy(mode):
    for size, before, after in itertools.product((1, 2, 5), (-1, 0, 1, 4, 11), (-2, 0, 2, 5)):
        data = np.arange(1, size + 1)
        if (kept := data[max(-before, 0) : max(size + min(after, 0), 0)]).size:
            expected = np.pad(kept, (max(before, 0), max(after, 0)), mode)
            assert_same(run("Pad", data, [before, after], mode=mode), expected)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("bA,ab", [(2, 3), (4, 2)]),
        ("ii", [(3, 3)]),
        ("iji->ji", [(3, 2, 3)]),
        ("iii->i", [(3, 3, 3)]),
        ("...ij, ...jk -> ...ki", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...j,j", [(2, 3, 4, 5), (5,)]),
        ("i,j,ij->", [(2,), (3,), (2, 3)]),
        ("ij,ij->i", [(2, 1), (2, 3)]),
        ("ab,cd->dbc", [(2, 3), (4, 5)]),
        (",i->i", [(), (3,)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
        ("bhqd,bhkd,bhkv->bqhv", [(2, 3, 4, 5), (2, 3, 6, 5), (2, 3, 6, 2)]),
    ],
)
def test_einsum_agrees_with_numpy(equation, shapes):
    random = np.random.default_rng(0)
    arrays = [np.asarray(random.integers(-5, 6, shape), np.float32) for shape in shapes]
    assert_same(run("Einsum", *arrays, equation=equation), np.einsum(equation, *arrays))


def test_every_type_casts_to_every_other():
    for source, target in itertools.product(map(element, sorted(CASTABLE)), repeat=2):
        one = run("Cast", np.ones(2, np.float32), to=to_onnx(source))
        result = run("Cast", one, to=to_onnx(target))
        assert result.dtype == target
        assert run("Cast", result, to=1).tolist() == [1, 1], (source, target)


def test_floats_cast_to_integers_alike_on_every_processor():
    data = np.float32([-1.9, 1.9, np.nan, np.inf, -1e30])
    assert run("Cast", data, to=6).tolist() == [-1, 1, 0, 2**31 - 1, -(2**31)]
    assert run("Cast", data, to=13).tolist() == [0, 1, 0, 2**64 - 1, 0]


def test_float8_saturates_unless_told_not_to():
    data, to = np.float32([1e6, -np.inf, np.nan]), to_onnx(element("float8_e4m3fn"))
    assert_same(run("Cast", data, to=to).astype("f"), np.float32([448, -448, np.nan]))
    assert np.isnan(run("Cast", data, to=to, saturate=0).astype("f")).all()


@pytest.mark.parametrize(
    ("mode", "expected"), [("up", [1, 2, 2, 4]), ("down", [1, 1, 1, 2]), ("nearest", [1, 1, 2, 2])]
)
def test_powers_of_two_round_as_asked(mode, expected):
    data, to = np.float32([1, 1.25, 1.5, 2.5, 0, np.inf]), to_onnx(element("float8_e8m0fnu"))
    result = run("Cast", data, to=to, round_mode=mode)
    assert result.astype(float).tolist() == [*expected, 2.0**-127, 2.0**127]
    assert np.isnan(run("Cast", data, to=to, round_mode=mode, saturate=0)[4:]).all()


def test_floats_survive_as_strings():
    data = np.float32([314.15926, 1e-20, -0.0, np.inf, -np.inf, np.nan])
    text = run("Cast", data, to=8)
    assert text[3:].tolist() == ["INF", "-INF", "NaN"]
    assert run("Cast", text, to=1).tobytes() == data.tobytes()


def test_bit_cast_of_small_integers():
    data = np.array([-8, -1, 7], element("int4"))
    assert run("BitCast", data, to=to_onnx(element("uint4"))).tolist() == [8, 15, 7]


ACTIVATIONS = {
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Elu": lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x),
    "Swish": lambda x: x * np.exp(-np.logaddexp(0, -x)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_keep_their_digits_far_from_one(name):
    magnitudes = np.float32([0, 1e-20, 1e-6, 0.3, 1, 10, 18, 50, 80, 1e4, 1e30])
    data = np.concatenate([magnitudes, -magnitudes])
    expected = ACTIVATIONS[name](data.astype(np.float64))
    np.testing.assert_allclose(run(name, data), expected, rtol=1e-6, atol=1e-38)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_long_sums_do_not_stall(name):
    data = np.full((2**15, 2), 0.1, element(name))
    assert_same(run("ReduceMean", data, [0]), data[:1])


def test_log_sum_exp_takes_infinities():
    data = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]])
    result = run("ReduceLogSumExp", data, [1], keepdims=0)
    np.testing.assert_allclose(result, [1000 + math.log(2), -np.inf, np.inf])


def test_top_k_ranks_nan_highest_and_zeros_alike():
    data = np.float32([-0.0, np.nan, 0.0, -np.inf, -np.nan, np.inf, -1])
    assert evaluate("TopK", [data, np.int64([4])], {}, 2)[1].tolist() == [1, 4, 5, 0]
    assert evaluate("TopK", [data, np.int64([4])], {"largest": 0}, 2)[1].tolist() == [3, 6, 0, 2]


def test_unique_rows_of_strings():
    text = np.array([["b", "a"], ["a", "c"], ["b", "a"]], object)
    results = evaluate("Unique", [text], {"axis": 0, "sorted": 0}, 4)
    assert [r.tolist() for r in results] == [text[:2].tolist(), [0, 1], [0, 1, 0], [2, 1]]


def test_nonzero_of_a_scalar_has_no_coordinates():
    assert (run("NonZero", 3).shape, run("NonZero", 0).shape) == ((0, 1), (0, 0))


@pytest.mark.parametrize(("radix", "group"), [(2, 1), (3, 5), (7, 22), (256, 7)])
@pytest.mark.parametrize("word", [np.uint8, np.uint32])
def test_packing_is_a_little_endian_number(radix, group, word):
    codes = np.random.default_rng(0).integers(radix, size=(45, 2)).astype(np.uint8)
    coding = {"radix": radix, "group_size": group, "axis": 0}
    packed = run("Pack", codes, output_type=to_onnx(np.dtype(word)), **coding)
    width = (radix**group - 1).bit_length()
    number = sum(
        int(c) * radix ** (i % group) << i // group * width for i, c in enumerate(codes[:, 1])
    )
    assert int.from_bytes(packed[:, 1].tobytes(), "little") == number
    assert_same(run("Unpack", packed, 45, **coding), codes)


MATRIX = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("error", "message", "name", "inputs", "attributes"),
    [
        (InvalidIndexError, "index 2 .* size 2", "Gather", [[2]], {}),
        (InvalidIndexError, "index -4", "Gather", [[-4]], {"axis": 1}),
        (InvalidIndexError, "index 18446", "Gather", [np.uint64([2**64 - 1])], {}),
        (InvalidTypeError, "integers", "Gather", [[0.0]], {}),
        (InvalidIndexError, "axis 2", "Gather", [[0]], {"axis": 2}),
        (InvalidIndexError, "index 3", "GatherND", [[[1, 3]]], {}),
        (InvalidValueError, "do not fit", "GatherElements", [[[0] * 4]], {}),
        (InvalidIndexError, "index 5", "ScatterND", [[[5]], MATRIX[:1]], {}),
        (InvalidValueError, "updates", "ScatterND", [[[0], [1]], MATRIX[:1]], {}),
        (InvalidValueError, "reduction", "ScatterND", [[[0]], MATRIX[:1]], {"reduction": "xor"}),
        (InvalidIndexError, "index 3 .* size 3", "TensorScatter", [MATRIX, [0, 1]], {"axis": 1}),
        (InvalidIndexError, "index 2 .* size 2", "ReverseSequence", [[1, 3, 1]], {}),
        (InvalidIndexError, "index -3", "ReverseSequence", [[1, -1, 1]], {}),
        (InvalidIndexError, "index -4", "TensorScatter", [MATRIX[:, :1], [0, -1]], {"axis": 1}),
        (InvalidIndexError, "index 2", "Compress", [[False, False, True]], {"axis": 0}),
        (InvalidValueError, "cannot be reshaped", "Reshape", [[4, -1]], {}),
        (InvalidValueError, "cannot be reshaped", "Reshape", [[-2, -3]], {}),
        (InvalidValueError, "cannot be reshaped", "Reshape", [[6, 1, 0]], {}),
        (InvalidValueError, "only one", "Reshape", [[-1, -1]], {}),
        (InvalidValueError, "negative", "Expand", [[-1, 1, 1]], {}),
        (InvalidValueError, "cannot be joined", "Concat", [MATRIX.T], {"axis": 0}),
        (InvalidTypeError, "one dtype", "Concat", [MATRIX.astype(int)], {"axis": 0}),
        (InvalidValueError, "perm", "Transpose", [], {"perm": (0, 0)}),
        (InvalidValueError, "step", "Slice", [[0], [1], [0], [0]], {}),
        (InvalidValueError, "twice", "Slice", [[0, 0], [1, 1], [1, -1]], {}),
        (InvalidValueError, "not 1", "Squeeze", [[0]], {}),
        (InvalidValueError, "add up", "Split", [[1]], {}),
        (InvalidValueError, "remove more", "Pad", [[-2, 0, -1, 0]], {}),
        (InvalidValueError, "N, C, H, W", "SpaceToDepth", [], {"blocksize": 2}),
        (InvalidValueError, "K is 4", "TopK", [[4]], {}),
        (InvalidValueError, "does not fit", "Einsum", [], {"equation": "ijk"}),
        (InvalidValueError, "new one", "Einsum", [], {"equation": "ij->k"}),
        (InvalidTypeError, "same width", "BitCast", [], {"to": 7}),
    ],
)
def test_bad_input_is_explained(error, message, name, inputs, attributes):
    with pytest.raises(error, match=message):
        run(name, MATRIX, *inputs, **attributes)


def test_text_that_is_no_number_is_refused():
    for text in ("Hello", "1e999999999"):
        with pytest.raises(InvalidValueError, match=text):
            run("Cast", np.array([text], object), to=7)


def test_celu_with_a_negative_alpha():
    x = np.float32([-30, -10, -1e-6, 1])
    (y,) = evaluate("Celu", [x], {"alpha": -1.0})
    np.testing.assert_allclose(y, np.where(x < 0, -np.expm1(-x), x), 1e-6)
