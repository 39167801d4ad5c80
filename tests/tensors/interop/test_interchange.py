import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.tensors import (
    PLAIN,
    QUANTIZED,
    SCHEMES,
    assert_identical,
    name_of,
    random_quantized,
    random_values,
)

import octavo as oc

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def plain(dtype, shape=(3, 5)):
    return oc.tensor(random_values(np.random.default_rng(0), dtype, shape), dtype)


def quantized(dtype, scheme, shape=(3, 5)):
    return random_quantized(np.random.default_rng(0), dtype, scheme, shape)[0]


@pytest.mark.parametrize("dtype", PLAIN, ids=name_of)
def test_numpy_shares_memory_unless_elements_are_packed(dtype):
    x = plain(dtype)
    array = np.asarray(x)
    assert array.dtype.name == dtype.name
    assert np.shares_memory(array, x.numpy()) == (dtype.bits >= 8)
    assert np.shares_memory(oc.as_tensor(array).numpy(), array) == (dtype.bits >= 8)
    assert not np.shares_memory(oc.tensor(array).numpy(), array)
    assert not np.shares_memory(np.array(x), array)
    assert_identical(oc.tensor(array), x)


def test_changing_an_array_s_shape_leaves_the_tensor_alone():
    array = np.zeros((2, 3), np.int8)
    x = oc.as_tensor(array)
    array.resize((3, 2), refcheck=False)
    assert x.shape == (2, 3)


def test_foreign_byte_orders_and_unaligned_arrays_are_taken():
    assert (oc.tensor(np.array([1, 258], ">u2")) + 1).tolist() == [2, 259]
    unaligned = np.frombuffer(b"\0" + np.float32([1, 2]).tobytes(), np.float32, offset=1)
    assert oc.quantize_per_tensor(unaligned, 0.5, 0, oc.qint8).int_repr().tolist() == [2, 4]


def test_numpy_sees_the_real_values_of_a_quantized_tensor():
    q = oc.quantize_per_tensor([0.5, -1.5], 0.5, 9, oc.quint8)
    np.testing.assert_array_equal(np.asarray(q), np.float32([0.5, -1.5]), strict=True)
    assert np.mean(q) == -0.5
    assert np.concatenate([q, q]).tolist() == [0.5, -1.5] * 2
    assert np.hypot(q, 0).tolist() == np.abs(q).tolist() == [0.5, 1.5]
    for write in (lambda: np.copyto(q, 1), lambda: np.add(q, 1, out=q), lambda: np.add.at(q, 0, 1)):
        with pytest.raises((ValueError, TypeError)):
            write()
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(q, copy=False)


def test_ufuncs_follow_the_rules_of_tensors():
    x, array = oc.tensor([1, 2], oc.uint64), np.ones(2, np.uint64)
    for result in (np.add(x, x), array + x, np.uint64(1) + x, np.add.accumulate(x), [array] @ x):
        assert (type(result), result.dtype) == (oc.Tensor, oc.uint64)
    with pytest.raises(TypeError, match="holds both"):
        np.int8([1, 1]) + x
    with pytest.raises(ZeroDivisionError):
        np.floor_divide(x, 0)
    assert np.add(x, 1, out=x) is x
    array += x
    assert (type(array), array.tolist()) == (np.ndarray, [3, 4])
    assert [part.tolist() for part in np.divmod(x, 2)] == [[1, 1], [0, 1]]


def test_tensors_act_as_python_values():
    x = oc.tensor([[1, 2], [3, 4]], oc.uint4)
    assert (len(x), [row.tolist() for row in x], 3 in x, 5 in x) == (2, x.tolist(), True, False)
    assert ("abc"[x[0, 0]], int(x[1, 0]), f"{x[1, 1]:02d}") == ("b", 3, "04")
    assert oc.tensor([x[0], x[1]], oc.int8).tolist() == x.tolist()
    assert (f"{x[1, 1]}", np.arange(2, like=x).tolist()) == ("4", [0, 1])
    assert x not in (None, "text", object())


def test_dlpack_shares_memory():
    x = plain(oc.uint32)
    assert np.shares_memory(np.from_dlpack(x), x.numpy())
    assert np.shares_memory(oc.from_dlpack(x.numpy()).numpy(), x.numpy())
    with pytest.raises(BufferError, match="dequantize"):
        np.from_dlpack(quantized(oc.qint8, "tensor"))


def test_pickle_and_copy_keep_every_bit():
    tensors = [plain(dtype, shape).T for dtype in PLAIN for shape in ((3, 5), ())]
    tensors += [quantized(dtype, scheme)[1:].T for dtype in QUANTIZED for scheme in SCHEMES]
    for x in tensors:
        for other in (pickle.loads(pickle.dumps(x)), copy.copy(x), copy.deepcopy(x)):
            assert_identical(other, x)
            other[...] = 1


def test_pickle_can_send_the_elements_without_a_copy():
    x, buffers = plain(oc.bfloat16), []
    data = pickle.dumps(x, 5, buffer_callback=buffers.append)
    assert np.shares_memory(pickle.loads(data, buffers=buffers).numpy(), x.numpy())


@pytest.mark.parametrize("dtype", [dtype for dtype in PLAIN if dtype.bits >= 8], ids=name_of)
def test_pytorch_shares_plain_tensors(torch, dtype):
    x = plain(dtype)
    theirs = x.to_torch()
    assert theirs.dtype is getattr(torch, dtype.name)
    assert theirs.data_ptr() == x.numpy().ctypes.data == oc.from_torch(theirs).numpy().ctypes.data
    assert theirs.tolist() == x.tolist()
    assert_identical(oc.from_torch(x[::-1].to_torch()), x[::-1])
    if dtype.is_native:
        assert torch.from_dlpack(x).data_ptr() == theirs.data_ptr()


@pytest.mark.parametrize("name", ["qint8", "quint8", "qint32", "quint4x2"])
def test_pytorch_s_quantized_tensors_round_trip(torch, name):
    real, dtype = torch.linspace(-1, 1, 15).reshape(3, 5), getattr(torch, name)
    made = [torch.quantize_per_tensor(real, 0.1, 3, dtype)]
    if name != "quint4x2":
        scales = torch.tensor([0.1, 0.2, 1 / 3], dtype=torch.float64)
        made += [made[0].t(), torch.quantize_per_channel(real, scales, torch.arange(3), 0, dtype)]
    for theirs in made:
        ours = oc.from_torch(theirs)
        np.testing.assert_allclose(ours.numpy(), theirs.dequantize().numpy(), 2e-7)
        back = ours.to_torch()
        assert (back.dtype, back.qscheme()) == (dtype, theirs.qscheme())
        assert torch.equal(back.int_repr(), theirs.int_repr())
        assert torch.equal(back.dequantize(), theirs.dequantize())
        assert_identical(oc.from_torch(back), ours)


def test_what_pytorch_lacks_is_refused(torch):
    for x in (plain(oc.int4), quantized(oc.qint16, "tensor"), quantized(oc.qint8, "blocks")):
        with pytest.raises(NotImplementedError, match="PyTorch has no"):
            x.to_torch()


def test_pytorch_tensors_are_taken_anywhere(torch):
    real = torch.ones(2, 2, requires_grad=True)
    scales = torch.tensor([0.5, 0.25], dtype=torch.float64)
    q = oc.quantize_per_channel(real, scales, torch.zeros(2, dtype=torch.int64), 0, torch.qint8)
    assert (q + real).tolist() == (real.detach() + q).tolist() == [[2, 2], [2, 2]]
    assert oc.linear(torch.quantize_per_tensor(real.detach(), 0.5, 0, torch.quint8), q).max() == 2
    assert q[torch.tensor([1])].q_per_channel_scales().tolist() == [0.25]
    assert oc.is_quantized(q.to_torch())
    assert oc.to_torch(np.int8([1])).dtype is torch.int8
    assert q.qscheme() == torch.per_channel_affine != oc.per_tensor_affine
    learned = torch.nn.Parameter(scales.bfloat16())
    assert oc.quantize_per_channel(real, learned, None, 0, oc.qint8).int_repr().max() == 4
    assert (
        oc.quantize_per_tensor(real, torch.tensor(0.5), torch.tensor(1), oc.qint8).q_scale() == 0.5
    )


@pytest.mark.parametrize(
    ("kind", "x", "expected"),
    [
        (TensorProto.UINT64, lambda: oc.tensor([1, 2], oc.uint64), [1, 2]),
        (TensorProto.INT4, lambda: oc.tensor([-8, 7], oc.int4), [-8, 7]),
        (TensorProto.FLOAT, lambda: oc.from_int_repr(np.uint8([1, 2]), 0.5), [0.5, 1]),
        (TensorProto.UINT8, lambda: oc.from_int_repr(np.uint8([1, 2]), 0.5), [1, 2]),
    ],
)
def test_sessions_take_tensors(kind, x, expected):
    ports = [helper.make_tensor_value_info(*port, [2]) for port in (("x", kind), ("y", 1))]
    graph = helper.make_graph(
        [helper.make_node("Cast", ["x"], ["y"], to=1)], "g", ports[:1], ports[1:]
    )
    session = oc.InferenceSession(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    )
    assert session.run(None, {"x": x()})[0].tolist() == expected


def test_common_types_import_nothing_heavy(tmp_path):
    script = f"""
import sys, octavo as oc
assert "numpy" not in sys.modules
(oc.tensor([1, 2], oc.int4) + oc.tensor([3], oc.uint4)).sum().item()
assert "llvmlite" not in sys.modules
q = oc.quantize_per_tensor([[1.0, 2.0]], 0.5, 0, oc.qint8)
oc.save({{"q": oc.linear(q, q, scale=1.0)}}, {str(tmp_path / "q")!r})
repr(oc.load({str(tmp_path / "q")!r})), repr(oc.quantize_per_block([1.0, 2.0], 2)), oc.bfloat16.max
assert not {{"onnx", "ml_dtypes", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_later_process_takes_its_plans_from_the_cache(tmp_path, monkeypatch):
    """Weights that differ only in their values must not share a plan."""
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path))
    script = """
import sys, numpy as np, octavo as oc
x = oc.quantize_per_tensor(np.ones((3, 8)), 0.5, 0, oc.quint8)
for value, zero_point in (2, 0), (3, 1), (-100, 0):
    w = oc.from_int_repr(np.full((20, 8), value, np.int8), 0.25, zero_point)
    assert (oc.linear(x, w) == 2 * (value - zero_point)).all()
print("octavo.compiler.pipeline" in sys.modules)
"""
    printed = [subprocess.check_output([sys.executable, "-c", script]).strip() for _ in range(2)]
    assert printed == [b"True", b"False"]


def test_pickles_of_the_first_release_load():
    loaded = pickle.loads(Path(__file__).with_name("version_1.pickle").read_bytes())
    x = np.linspace(-1, 1, 12).reshape(3, 4)
    assert (loaded["uint64"].tolist(), loaded["int4"].tolist()) == ([2**64 - 1, 5], [-8, 7, 1])
    assert_identical(loaded["per tensor"], oc.quantize_per_tensor(x, 0.01, 128, oc.quint8))
    channels = oc.quantize_per_channel(x, [0.01, 0.02, 0.03], [0, 1, 2], 0, oc.qint8)
    assert_identical(loaded["per channel"], channels)
    assert_identical(loaded["per block"], oc.quantize_per_block(x, 2))
    assert (loaded["dtype"], loaded["scheme"]) == (oc.qint8, oc.per_block_affine)


def test_flipped_tensors_reach_pytorch(torch):
    x = oc.arange(6).reshape(2, 3)
    for flipped in (x.flip(), x[:, ::-1], x[:1][::-1], x.sort(descending=True), x[:0, ::-1]):
        for convert in (torch.as_tensor, torch.from_dlpack, torch.asarray, oc.to_torch):
            assert convert(flipped).tolist() == flipped.tolist()
    with pytest.raises(BufferError, match="flipped"):
        np.from_dlpack(x.flip(), copy=False)


def test_dtypes_and_schemes_are_found_in_sets_of_pytorch_s(torch):
    script = """
import octavo as oc
q = oc.quantize_per_tensor([[1.0]], 0.5, 0, oc.qint8)
oc.linear(q, q, scale=1.0) + oc.quantize_per_block([1.0], 2) + oc.ones(1, oc.int8).sum()
oc.add(q, oc.quantize_per_tensor_dynamic([[1.0]]), scale=1.0).relu().sigmoid(scale=1.0).q_scale()
names = {oc.int16: "kept"}
import torch
assert names[oc.int16] == "kept"
for name in ("qint8", "quint8", "int8", "int64", "float32", "per_tensor_affine"):
    assert getattr(oc, name) in {getattr(torch, name)}, name
assert {oc.quint4: 1}[torch.quint4x2]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
