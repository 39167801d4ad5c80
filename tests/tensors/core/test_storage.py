"""Prepacked weights follow every write, whoever makes it."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from support.tensors import SCHEMES, assert_identical, name_of, random_quantized

import octavo as oc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X = oc.from_int_repr(np.arange(8, dtype=np.uint8)[None], 1.0)


def ones(dtype=oc.qint8):
    return oc.quantize_per_tensor(np.ones((32, 8)), 1.0, 0, dtype)


def assert_current(w):
    assert oc.linear(X, w).tolist() == (X.numpy() @ w.numpy().T).tolist()


def forced(array):
    """What a library does that ignores the read-only flag."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(array=array, __array_interface__=interface))


def pickle_buffer(w):
    buffers = []
    pickle.dumps(w, 5, buffer_callback=buffers.append)
    return np.frombuffer(buffers[0], np.int8).reshape(w.shape)


ROUTES = {
    "numpy": lambda w: forced(w.view(oc.int8).numpy()),
    "part": lambda w: forced(np.asarray(w[1:4].T.view(oc.uint8))),
    "dlpack": lambda w: pytest.importorskip("torch").from_dlpack(w.view(oc.int8)),
    "pickle": pickle_buffer,
}


@pytest.mark.parametrize("packed_first", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_writes_from_outside_reach_the_weights(route, packed_first):
    w = ones()
    if packed_first:
        assert_current(w)
    memory = ROUTES[route](w)
    for value in (2, 3):
        memory[1, 1] = value
        assert_current(w)
    assert w.max().item() == 3
    memory[...] = 4
    del memory
    assert_current(w)
    assert not w._storage.loans


def test_writes_from_outside_reach_weights_of_four_bits_and_filters():
    w = ones(oc.qint4)
    assert_current(w)
    forced(w.view(oc.uint8).numpy())[3] = 0x75
    assert_current(w)
    filters, images = ones().reshape(32, 8, 1, 1), X.reshape(1, 8, 1, 1)
    assert oc.conv2d(images, filters).max().item() == 28
    forced(filters.view(oc.int8).numpy())[3, 1] = 2
    assert oc.conv2d(images, filters).max().item() == 29


def test_reading_the_integers_repacks_nothing():
    w = ones()
    assert_current(w)
    before = set(w._storage.prepacked.values())
    w.view(oc.int8).sum(), pickle.dumps(w, 5)
    assert_current(w)
    assert set(w._storage.prepacked.values()) == before
    with pytest.raises(ValueError, match="read-only"):
        np.add.at(w.view(oc.int8), (0, 0), 1)


def test_an_unpickled_tensor_copies_a_buffer_that_could_be_written_or_watches_it():
    buffers = []
    data = pickle.dumps(ones(), 5, buffer_callback=buffers.append)
    memory = bytearray(buffers[0])
    own, shared = (
        pickle.loads(data, buffers=[given, *buffers[1:]])
        for given in (memory, memoryview(memory).toreadonly())
    )
    assert_current(own), assert_current(shared)
    memory[9] = 5
    assert_current(own), assert_current(shared)
    assert (own.max().item(), shared.max().item()) == (1, 5)


@pytest.mark.parametrize("dtype", [oc.qint8, oc.qint4], ids=name_of)
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T.copy().T, lambda w: w[::-1]])
def test_own_writes_reach_weights_in_any_layout(dtype, view):
    w = view(oc.quantize_per_tensor(np.ones((64, 8)), 1.0, 0, dtype))
    mask = np.arange(512).reshape(64, 8) == 77
    for value, key in enumerate((3, (-1, 2), [3], mask, (..., 1))):
        assert_current(w)
        w[key] = -value
    assert_current(w)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [oc.quint8, oc.qint4], ids=name_of)
def test_copy_takes_the_source_s_parameters_and_views_follow(dtype, scheme):
    source, real = random_quantized(np.random.default_rng(0), dtype, scheme, (32, 8))
    w = ones(dtype)
    assert_current(w)
    moves = [lambda x: x.T[1:], lambda x: x.reshape(-1)[3::7], lambda x: x[2, 3, ...]]
    views = [move(w) for move in moves]
    assert w.copy_(source) is w
    assert_identical(w, source)
    assert [view.tolist() for view in views] == [move(real).tolist() for move in moves]
    np.testing.assert_allclose(oc.linear(X, w).numpy(), X.numpy() @ real.T, atol=1e-4)
    other = ones(dtype)
    other.T.copy_(source.T)
    assert other.tolist() == real.tolist()


def test_copy_into_part_of_a_tensor_keeps_the_parameters():
    w, source = ones(), oc.quantize_per_tensor(np.full(8, 3.25), 0.25, 1, oc.qint8)
    assert w[0].copy_(source).tolist() == [3] * 8
    assert (w.q_scale(), w[1].tolist()) == (1, [1] * 8)
    assert (w.copy_(source).q_scale(), w.min().item()) == (0.25, 3.25)
    assert (w.copy_([2.1]).q_scale(), w.max().item()) == (0.25, 2)
