import numpy as np
import pytest
from support.peer import Draw, Free, check, run_peer

from octavo.errors import OctavoError
from octavo.ops.core.build import evaluate

IMAGES = Free(Draw(1).floats(2, 3, 5, 6), "n")
TEXTS = np.array([["Héllo, wörld 42\n", ""], ["a ab abc;;x_y", "ΑΒΓ\vδ [q]$"]], object)


def check_microsoft(name, *inputs, **options):
    check(f"com.microsoft.{name}", *inputs, **options)


def test_the_forerunners_of_standard_operators():
    draw = Draw()
    for mode in ("bilinear", "nearest", "bicubic"):
        grid = Free(draw.floats(2, 2, 3, 2), "n")
        check_microsoft(
            "GridSample", IMAGES, grid, mode=mode, padding_mode="border", align_corners=1
        )
    check_microsoft("Trilu", IMAGES, np.int64(1), upper=0)
    check_microsoft("GatherND", IMAGES, draw.integers(0, 2, 3, 2))
    pads = np.array([[0, 0, 1, 2, 0, 1, 0, -1]])
    check_microsoft("Pad", IMAGES, pads, np.float32([3]))
    check_microsoft("Pad", IMAGES, pads[0], mode="reflect")
    check_microsoft("Range", np.int32([2]), np.int32(7))
    check_microsoft("Range", np.float32(2), np.float32(-1), np.float32([-0.5]))
    check_microsoft("ExpandDims", IMAGES, np.int32(-2))
    check_microsoft("Unique", Free(np.float32([2, 1, 1, 3, 4, 3])), outputs=3, typed=False)
    check_microsoft("UnfoldTensor", IMAGES, size=2, dim=2, step=2)
    inputs = IMAGES, draw.floats(3, 2, 3, 3), np.array([1, 0, 2, 1]), draw.floats(2)
    check_microsoft("ConvTransposeWithDynamicPads", *inputs, strides=[2, 2], output_padding=[1, 0])


def test_matrices():
    draw = Draw()
    check_microsoft("Inverse", Free(draw.floats(2, 3, 3), "n"), tolerance=1e-4)
    for metric in ("sqeuclidean", "euclidean"):
        check_microsoft("CDist", Free(draw.floats(3, 5), "n"), draw.floats(4, 5), metric=metric)
    a, b = (draw.integers(-30000, 30000, *shape, dtype=np.int16) for shape in ((3, 9), (9, 2)))
    check_microsoft("MatMulInteger16", Free(a, "n"), b)


def test_a_singular_matrix_spoils_only_itself():
    (got,) = evaluate("com.microsoft.Inverse", [np.float32([np.ones((2, 2)), 2 * np.eye(2)])], {})
    np.testing.assert_array_equal(got, [np.full((2, 2), np.nan), np.eye(2) / 2])


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [(3, 4), (1, 1)])
def test_crop_and_resize(mode, size):
    boxes = np.float32([[0, 0, 1, 1], [0.9, 0.1, 0.2, 0.7], [-0.2, 0.3, 0.6, 1.4], [np.nan] * 4])
    inputs = IMAGES, Free(boxes, "r"), Free(np.int32([1, 0, 1, 0]), "r"), np.int32(size)
    check_microsoft("CropAndResize", *inputs, mode=mode, extrapolation_value=7.0)


@pytest.mark.parametrize("size", [1, 2, 3, 12, 20])
def test_repeated_ngrams_are_blocked(size):
    draw = Draw()
    inputs = Free(draw.integers(0, 3, 4, 12, dtype=np.int64), "b s"), Free(draw.floats(4, 5), "b")
    check_microsoft("NGramRepeatBlock", *inputs, ngram_size=size)


@pytest.mark.parametrize("shape", [(7, 12), (1, 9, 4), (1, 5)])
def test_dynamic_time_warping(shape):
    for costs in (Draw().floats(*shape), np.round(Draw().floats(*shape))):
        check_microsoft("DynamicTimeWarping", Free(costs), typed=False)


@pytest.mark.parametrize(
    "options",
    [
        {"separators": [" ", "[;,]+"]},
        {"separators": [" "], "mincharnum": 3, "mark": 1},
        {"separators": [""], "mark": 1},
        {"separators": ["(?s).+"], "mark": 1},
        {"tokenexp": "."},
        {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 2},
        {"tokenexp": "a|ab|abc"},
        {"tokenexp": r"\b\w\w+\b"},
        {"tokenexp": r"[\p{L}\d]+"},
        {"tokenexp": r"\S+"},
        {"tokenexp": "[a-z ]+"},
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\w\w+"},
        {"tokenexp": r"\w+", "mincharnum": 3},
        {"separators": [" ", "ab"], "mincharnum": 2},
        {"tokenexp": r"[^\W\d]+|[[:^ascii:]]"},
        {"tokenexp": r"[[:alpha:]]+|\x{3b4}"},
        {"tokenexp": r"(?i)αβ|\d$|\Q[q]$\E\z"},
    ],
)
def test_the_tokenizer(options):
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | options
    for texts in (TEXTS, TEXTS[0], TEXTS[0, :0], TEXTS[:, :0]):
        (want,) = run_peer("com.microsoft.Tokenizer", [Free(texts)], attributes)
        (got,) = evaluate("com.microsoft.Tokenizer", [texts], attributes)
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_bad_pattern_is_named():
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#", "tokenexp": "(a"}
    with pytest.raises(OctavoError, match=r"'\(a' cannot be read"):
        evaluate("com.microsoft.Tokenizer", [TEXTS], attributes)


@pytest.mark.parametrize("positive", [0, 1])
def test_murmur_hash(positive):
    numbers = Draw().integers(-999, 999, 2, 3)
    for keys in (TEXTS, numbers, numbers.astype(np.int64), numbers.astype(np.float32)):
        check_microsoft("MurmurHash3", Free(keys), positive=positive, seed=42, tolerance=0)
