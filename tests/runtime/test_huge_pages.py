import sys

import numpy as np
import pytest
from support import processes

from octavo.runtime.huge_pages import discard, weight_memory


def test_arrays_start_as_zeros_and_outlive_their_neighbours():
    views = []
    for number, size in enumerate([0, 100, 2**16, 70_001, 2**23, 2**23 + 1, *[3_000_001] * 30]):
        array = weight_memory(size)
        assert len(array) == size and not array.any() and (not size or array.ctypes.data % 64 == 0)
        array[:] = number
        views.append(array[::999] if number % 2 else np.full(1, number))
    assert all((view == number).all() for number, view in enumerate(views))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_small_array_does_not_keep_the_memory_of_large_ones():
    script = """
        from octavo.runtime.huge_pages import weight_memory
        before, kept = status("VmRSS"), []
        for _ in range(50):
            weight_memory(2**22)[:] = 1
            kept.append(weight_memory(2**16))
        print(status("VmRSS") - before)
    """
    assert int(processes.run(script)) < 2e7


def test_discarding_an_array_spares_its_neighbours():
    memory = np.ones(2**20, np.uint8)
    for start, stop in ((5, 5), (100, 300), (70_001, 900_001)):
        discard(memory[start:stop])
    assert memory[:70_001].all() and memory[900_001:].all()
    assert sys.platform != "linux" or not memory[200_000:800_000].any()
