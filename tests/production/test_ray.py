import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
from support.small_models import model_of

import octavo
from octavo.runtime.limits import default_threads

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not importlib.util.find_spec("ray"), reason="needs Linux and Ray"
)

MODEL = """g (int64[B, T] ids, float[B] weight) => (float[B, 4] embedding, float[B, T] weighted) {
    rows = Gather(table, ids)
    sums = ReduceSum<keepdims = 0>(rows, one)
    embedding = MatMul(sums, w)
    column = Unsqueeze(weight, one)
    numbers = Cast<to = 1>(ids)
    weighted = Mul(numbers, column)
}"""

JOB = """
import json, socket, sys
assert [name for _, name in socket.if_nameindex()] == ["lo"]
import numpy as np, ray
from octavo.ray import Predictor

class Watched(Predictor):
    def __call__(self, batch):
        seen = {"threads": self.threads, "mapped": model in open("/proc/self/maps").read()}
        return super().__call__(batch) | {k: np.full(len(batch["id"]), v) for k, v in seen.items()}

model, source, target, scratch = sys.argv[1:]
ray.init("local", num_cpus=5, include_dashboard=False, object_store_memory=10**8, _temp_dir=scratch)
try:
    ray.data.read_parquet(source).map_batches(
        Watched,
        fn_constructor_args=[model],
        batch_size=16,
        num_cpus=2,
        compute=ray.data.ActorPoolStrategy(size=2),
    ).write_parquet(target)
    rows = ray.data.read_parquet(target).take_all()
finally:
    ray.shutdown()
with open(target + ".json", "w") as file:
    json.dump(rows, file, default=lambda array: array.tolist())
"""


def test_a_parquet_folder_goes_through_a_local_ray(tmp_path):

    import pyarrow
    import pyarrow.parquet

    rng = np.random.default_rng(0)
    table, w = rng.standard_normal((50_000, 8), np.float32), rng.standard_normal((8, 4), np.float32)
    octavo.pack(model_of(MODEL, table=table, w=w, one=[1]), tmp_path / "model.octavo")
    ids = [rng.integers(0, 50, 5 if row < 40 else rng.integers(1, 6)) for row in range(80)]
    weights = rng.standard_normal(80, np.float32)
    (tmp_path / "in").mkdir()
    whole = pyarrow.table({"id": range(80), "ids": ids, "weight": weights})
    for part in range(4):
        pyarrow.parquet.write_table(whole.slice(20 * part, 20), tmp_path / f"in/{part}.parquet")

    # Ray listens on the machine's outside address, so it gets a network that has none.
    isolated = ["unshare", "-n", *["-r"] * (os.geteuid() != 0), "sh", "-c"]
    isolated += ['ip link set lo up && exec "$@"', "sh"]
    paths = [tmp_path / name for name in ("model.octavo", "in", "out")]
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:  # Its sockets need short paths.
        environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
        command = [*isolated, sys.executable, "-c", JOB, *paths, scratch]
        subprocess.run(command, env=environment, check=True, timeout=600)

    rows = json.loads((tmp_path / "out.json").read_text())
    assert sorted(row["id"] for row in rows) == list(range(80))
    for row in rows:
        own = ids[row["id"]]
        np.testing.assert_allclose(row["embedding"], table[own].sum(0) @ w, 1e-4, 1e-4)
        np.testing.assert_allclose(row["weighted"], own * weights[row["id"]], 1e-6)
        assert row["mapped"] and row["threads"] == min(2, default_threads())


def predicted(text, rows, kind, monkeypatch):
    """Run a predictor on the batch that Ray makes of a column, without a cluster."""
    import pyarrow
    import ray
    from ray.data.block import BlockAccessor

    from octavo.ray import Predictor

    context = SimpleNamespace(get_assigned_resources=lambda: {"CPU": 1})
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    table = pyarrow.table({"x": pyarrow.array(rows, kind(pyarrow, pyarrow.list_))})
    batch = BlockAccessor.for_block(table).to_batch_format("numpy")
    return [row.tolist() for row in Predictor(model_of(text))(batch)["y"]]


@pytest.mark.parametrize(
    ("shape", "rows", "kind"),
    [
        ("float[N, 1, 2]", [[[1, 2]], [[3, 4]]], lambda pa, of: of(of(pa.float32(), 2), 1)),
        ("int8[N, T, 2]", [[[1, 2]], [], [[3, 4], [5, 6]]], lambda pa, of: of(of(pa.int8()))),
        ("int64[N, A, B, C]", [[[[1], [2]]], [[[3, 4]]]], lambda pa, of: of(of(of(pa.int64())))),
        ("string[N, A, B]", [[["a", "b"]], [["c"], ["d"]]], lambda pa, of: of(of(pa.string()))),
    ],
)
def test_columns_of_nested_lists(shape, rows, kind, monkeypatch):
    text = f"g ({shape} x) => ({shape} y) {{ y = Identity(x) }}"
    assert predicted(text, rows, kind, monkeypatch) == rows


@pytest.mark.parametrize("rows", [[[[1], [2, 3]]], [[[1]], None], [None, [[1]]], [[[1], None]]])
def test_a_row_that_is_no_array_is_refused(rows, monkeypatch):
    text = "g (int8[N, A, B] x) => (int8[N, A, B] y) { y = Identity(x) }"
    with pytest.raises(octavo.OctavoError, match='"x"'):
        predicted(text, rows, lambda pa, of: of(of(pa.int8())), monkeypatch)
