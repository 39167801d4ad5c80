"""Views, indexing and assignment, for packed storage and for quantization parameters."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.tensors import (
    PLAIN,
    QUANTIZED,
    SCHEMES,
    examples,
    name_of,
    random_quantized,
    random_values,
    values,
)

import octavo as oc

SHAPES = arrays.array_shapes(min_dims=1, max_dims=4, min_side=1, max_side=9)


def keys(shape):
    basic = arrays.basic_indices(shape, allow_newaxis=True)
    if not shape or 0 in shape:
        return basic
    picks = st.lists(st.integers(-shape[-1], shape[-1] - 1), max_size=4).map(lambda k: (..., k))
    masks = arrays.arrays(bool, shape[:1])
    return basic | picks | masks | arrays.integer_array_indices(shape)


def moves(shape):
    """Draw a function that means the same for an array and for a tensor."""
    size = int(np.prod(shape))
    factors = [n for n in range(1, size + 1) if size % n == 0] or [1]
    return st.one_of(
        keys(shape).map(lambda key: lambda x: x[key]),
        st.permutations(range(len(shape))).map(lambda order: lambda x: x.transpose(order)),
        st.sampled_from(factors).map(lambda n: lambda x: x.reshape(n, size // n)),
        st.just(lambda x: x.reshape(size)),
    )


@examples(150)
@given(st.data(), st.sampled_from(QUANTIZED), st.sampled_from(SCHEMES), SHAPES)
def test_any_chain_of_movements_keeps_the_values(data, dtype, scheme, shape):
    x, expected = random_quantized(np.random.default_rng(0), dtype, scheme, shape)
    for _ in range(3):
        move = data.draw(moves(x.shape))
        x, expected = move(x), np.asarray(move(expected))
        np.testing.assert_array_equal(x.numpy(), expected, strict=True)
        assert x.dtype is dtype or (x.dtype is oc.float32 and scheme != "tensor")


@examples(150)
@given(st.data(), st.sampled_from([oc.int4, oc.uint4, oc.uint4, oc.bfloat16, oc.uint64]), SHAPES)
def test_views_and_assignment_behave_as_in_numpy(data, dtype, shape):
    rng = np.random.default_rng(0)
    array = root = random_values(rng, dtype, shape)
    x = whole = oc.tensor(array, dtype)
    for _ in range(2):
        key = data.draw(arrays.basic_indices(x.shape, allow_ellipsis=False, min_dims=1))
        order = data.draw(st.permutations(range(array[key].ndim)))
        x, array = x[key].transpose(order), array[key].transpose(order)
    key = data.draw(keys(x.shape))
    np.testing.assert_array_equal(values(x[key]), array[key])
    x[key] = array[key] = random_values(rng, dtype, np.shape(array[key]))
    np.testing.assert_array_equal(values(whole), root)


@examples(100)
@given(st.data(), st.sampled_from(QUANTIZED[:6]), st.sampled_from(SCHEMES), SHAPES)
def test_assignment_quantizes_with_each_element_s_own_parameters(data, dtype, scheme, shape):
    x, real = random_quantized(np.random.default_rng(0), dtype, scheme, shape)
    key, target = data.draw(keys(shape)), oc.zeros_like(x)
    expected = np.zeros_like(real)
    target[key] = expected[key] = real[key]
    np.testing.assert_array_equal(target.numpy(), expected)


def test_a_few_elements_of_a_large_packed_tensor_are_read_alone():
    array = random_values(np.random.default_rng(0), oc.int4, (301, 99))
    x = oc.tensor(array, oc.int4)
    for key in (np.s_[:, 7], np.s_[[3, 300, 3]], np.s_[::-50, ::-40], np.s_[5, 5]):
        assert x[key].tolist() == array[key].tolist()
    assert x.nbytes == 14900


@pytest.mark.parametrize("shape", [(301, 99), (300, 98), (9001,)])
def test_a_few_elements_of_a_large_packed_tensor_are_written_alone(shape):
    rng = np.random.default_rng(0)
    array = random_values(rng, oc.int4, shape)
    x = oc.tensor(array, oc.int4)
    for key in (np.s_[..., 7], [3, -1, 4], np.s_[::-50], (5,) * len(shape), np.s_[1:-1]):
        x[key] = array[key] = random_values(rng, oc.int4, np.shape(array[key]))
        assert (x[key].tolist(), x.tolist()) == (array[key].tolist(), array.tolist())
    assert x.take([5, -2]).tolist() == array.take([5, -2]).tolist()
    with pytest.raises(IndexError):
        x[[shape[0]]]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("shape", [(1024, 1024), (2**20,)])
def test_touching_a_few_elements_takes_little_memory(shape, scheme):
    x, real = random_quantized(np.random.default_rng(0), oc.qint4, scheme, shape, 32)

    def use():
        x[64:96] = x[64:96]
        x[5] = real[5]
        return x[5].tolist(), x[64:96].numpy().sum()

    assert use() == (real[5].tolist(), real[64:96].sum())
    tracemalloc.start()
    try:
        use()
        assert tracemalloc.get_traced_memory()[1] < x.nbytes
    finally:
        tracemalloc.stop()


def test_one_packed_element_is_a_copy():
    x = oc.tensor([1, 2], oc.int4)
    x[0], x[1] = x[1], x[0]
    assert x.tolist() == [2, 1]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_large_transposed_copy_is_contiguous(scheme):
    x, real = random_quantized(np.random.default_rng(0), oc.qint8, scheme, (3, 201, 120))
    turned = x.transpose(2, 0, 1).contiguous()
    assert turned.is_contiguous()
    np.testing.assert_array_equal(turned.numpy(), real.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("scheme", "move", "expected"),
    [
        ("first axis", lambda x: x.T, "channel 2"),
        ("first axis", lambda x: x.reshape(4, -1), "channel 0"),
        ("first axis", lambda x: x[None, 1:3], "channel 1"),
        ("first axis", lambda x: x[1:2, :1], "channel 0"),
        ("first axis", lambda x: x[[3, 0, 3]], "channel 0"),
        ("first axis", lambda x: x.reshape(8, 8), "channel 0"),
        ("first axis", lambda x: x[1], "tensor"),
        ("first axis", lambda x: x.reshape(2, 2, 16), "block 2 16"),
        ("first axis", lambda x: x.flatten(), "block 0 16"),
        ("first axis", lambda x: x.pad(1), "channel 0"),
        ("first axis", lambda x: x[:, None].space_to_depth(2, "CRD"), "channel 0"),
        ("first axis", lambda x: x[None].depth_to_space(2), "float"),
        ("first axis", lambda x: x[None].space_to_depth(2), "channel 1"),
        ("last axis", lambda x: x.reshape(8, 8), "channel 1"),
        ("last axis", lambda x: x.reshape(16, 4), "float"),
        ("last axis", lambda x: oc.concat([x, x]), "channel 2"),
        ("last axis", lambda x: oc.concat([x, x[..., 2:]], 2), "channel 2"),
        ("blocks", lambda x: x.T, "block 0 4"),
        ("blocks", lambda x: x[1], "block 1 4"),
        ("blocks", lambda x: x[..., 2:], "block 2 2"),
        ("blocks", lambda x: x.reshape(4, 16), "block 1 4"),
        ("blocks", lambda x: x[..., 3:], "float"),
        ("blocks", lambda x: oc.concat([x, x], 2), "block 2 4"),
        ("blocks", lambda x: oc.concat([x[..., :6], x], 2), "float"),
        ("tensor", lambda x: oc.stack([x, x]), "tensor"),
        ("tensor", lambda x: oc.concat([x[:0], x]), "tensor"),
        ("tensor", lambda x: x[None].depth_to_space(2, "CRD"), "tensor"),
    ],
)
@pytest.mark.parametrize("dtype", [oc.qint8, oc.quint4], ids=name_of)
def test_parameters_follow_where_they_can(dtype, scheme, move, expected):
    x, real = random_quantized(np.random.default_rng(0), dtype, scheme, (4, 2, 8))
    moved = move(x)
    np.testing.assert_array_equal(moved.numpy(), move(oc.tensor(real)).numpy())
    if not moved.is_quantized:
        described = "float"
    elif moved.qscheme() == oc.per_channel_affine:
        described = f"channel {moved.q_per_channel_axis()}"
    elif moved.qscheme() == oc.per_block_affine:
        described = f"block {moved.q_per_block_axis()} {moved.q_per_block_size()}"
    else:
        described = "tensor"
    assert described == expected
    if moved.is_quantized and moved.size <= x.size:
        np.testing.assert_array_equal(values(moved.int_repr()), values(move(x.int_repr())))


def test_tensors_with_different_scales_join_as_channels():
    a, b = (oc.quantize_per_tensor([[1.0, 2.0]], s, z, oc.qint8) for s, z in ((0.5, 1), (0.25, 0)))
    joined = oc.concat([a, b])
    assert joined.int_repr().tolist() == [[3, 5], [4, 8]]
    assert joined.q_per_channel_scales().tolist() == [0.5, 0.25]
    assert oc.concat([a, b], scale=1.0).int_repr().tolist() == [[1, 2], [1, 2]]
    assert oc.concat([a, [[0.1, 0.2]]]).dtype is oc.float32


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_padding_is_real_zero_or_repeats_values(scheme, mode):
    x, real = random_quantized(np.random.default_rng(0), oc.quint8, scheme, (3, 8))
    widths = ((1, 0), (2, 3))
    np.testing.assert_array_equal(x.pad(widths, mode).numpy(), np.pad(real, widths, mode))


@pytest.mark.parametrize("dtype", PLAIN, ids=name_of)
def test_padding_takes_any_value(dtype):
    padded = oc.full(1, 2, dtype).pad((2, 0), value=1)
    assert (padded.dtype, padded.tolist()) == (dtype, oc.tensor([1, 1, 2], dtype).tolist())


def test_padding_is_exact_to_64_bits():
    assert oc.tensor([1], oc.uint64).pad((1, 0), value=2**64 - 1).tolist() == [2**64 - 1, 1]


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
@pytest.mark.parametrize("blocksize", [1, 2, 3, 4, 6, 8])
@pytest.mark.parametrize("dtype", [oc.uint8, oc.int16, oc.float32], ids=name_of)
def test_pixel_shuffles_follow_their_operators(dtype, blocksize, mode):
    rng = np.random.default_rng(0)
    for height, width in ((3, 83), (2, 5), (0, 4)):
        x = random_values(rng, dtype, (2, 3 * blocksize**2, height, width))
        expected = oc.call_operator("DepthToSpace", x, blocksize=blocksize, mode=mode).numpy()
        np.testing.assert_array_equal(oc.depth_to_space(x, blocksize, mode).numpy(), expected)
        np.testing.assert_array_equal(oc.space_to_depth(expected, blocksize, mode).numpy(), x)


def test_a_pixel_shuffle_takes_channels_last():
    x = random_values(np.random.default_rng(0), oc.int8, (2, 5, 21, 20)).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(oc.depth_to_space(x, 2), oc.depth_to_space(x.copy(), 2))


@pytest.mark.parametrize("source", PLAIN, ids=name_of)
def test_view_shares_the_bits_across_widths(source):
    for target in (dtype for dtype in PLAIN if dtype is not oc.bool):
        x = oc.ones((2, 16), source)
        viewed = x.view(target)
        assert (viewed.shape, viewed.nbytes) == ((2, 16 * source.bits // target.bits), x.nbytes)
        assert viewed.view(source).tolist() == x.tolist()
        viewed.view(oc.uint8)[1] = 0
        assert x.view(oc.uint8)[1].max().item() == 0 < x.view(oc.uint8)[0].max().item()


def test_the_first_nibble_is_the_low_one():
    assert oc.tensor([1, -2], oc.int4).view(oc.uint8).tolist() == [0xE1]
    assert oc.tensor([1, -2, 3], oc.int4)[1:].view(oc.uint4).tolist() == [14, 3]
    for x, dtype in ((oc.ones(4, oc.int4)[1:3], oc.int8), (oc.full(2, 2, oc.int8), oc.bool)):
        with pytest.raises(ValueError, match=r"4-bit|bool"):
            x.view(dtype)
