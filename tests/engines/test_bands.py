"""The order of a phase's bands, and what they prefetch. Neither changes a result, so no other test would notice."""

import numpy as np
import pytest

from tests.engines.test_fused_convolutions import HEAD, session_on
from tests.models import thinned
from workbench import nn
from workbench._engines.native import band_layout
from workbench._kernels.matmul.sparse import sparse_matmul
from workbench._kernels.runtime import threads
from workbench._kernels.runtime.bands import BandedCall
from workbench._kernels.runtime.threads import thread_limit

pytestmark = pytest.mark.slow
PIXEL_BYTES = 16 * 256


def banded_calls(side, stride=1):
    layers = [nn.Conv(16, 1), nn.Conv(16, 3, stride=stride, padding=1), nn.Conv(16, 3, padding=1), *HEAD]
    network = thinned(nn.Sequential(layers).build((side, side, 1)), 0.1)
    with thread_limit(1):
        phases = session_on(network, np.zeros((128, side, side, 1), np.float32))._programs.step._phases
    return [call for phase in phases for call in phase.calls if isinstance(call, BandedCall)]


def sites_by_band(call):
    """Each band's range of sites, in running order, read from the table as the kernel reads it."""
    changes = {word: number + call["table"][:, column] for word, number, column in call["changes"]}
    first, count = (changes[call["stages"][0, 1] + call.stages[0].fields[name]] for name in ("first_site", "sites"))
    return [range(start, start + length) for start, length in zip(first, count, strict=True)]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_band_finds_its_windows_prefetched_and_none_prefetches_a_burst(stride):
    call = banded_calls(32, stride)[1]
    (stage,) = call.stages
    assert stage.kernel is sparse_matmul
    (stream,) = (stream for stream in call.streams if stream.scratch is stage["indirection"].scratch)
    side = 32 // stride
    prefetched = np.zeros(2 * 32 * 32 + 100, bool)
    was_prefetched = {}
    for sites, start, end in zip(sites_by_band(call), stream.starts, stream.ends, strict=True):
        for tile, row, column in zip(*np.unravel_index(sites, (2, side, side)), strict=True):
            for y in range(max(0, stride * row - 1), min(32, stride * row + 2)):
                for x in range(max(0, stride * column - 1), min(32, stride * column + 2)):
                    pixel = (tile * 32 + y) * 32 + x
                    was_prefetched.setdefault(pixel, prefetched[pixel])
        prefetched[start // PIXEL_BYTES : end // PIXEL_BYTES] = True
    assert sum(not flag for flag in was_prefetched.values()) <= 3 * 32  # The first band must fetch its own three lines.
    sizes = stream.ends - stream.starts
    assert sizes.max() < 2.6 * sizes.mean()


def test_a_phase_begins_where_the_one_before_it_ended():
    first, second, third = ([site for band in sites_by_band(call) for site in band] for call in banded_calls(32)[:3])
    assert sorted(first) == sorted(second) == sorted(third) == list(range(2 * 32 * 32))
    assert abs(second[0] - first[-1]) < 256
    assert abs(third[0] - second[-1]) < 256


def test_small_arrays_are_taken_in_order_and_not_prefetched():
    for call in banded_calls(8):
        assert not call.streams
        sites = [site for band in sites_by_band(call) for site in band]
        assert sites == sorted(sites)


@pytest.mark.parametrize(
    ("cores", "shards", "cycles", "expected"),
    [
        (1, 16, 1e9, [16]),
        (2, 16, 1e9, [4, 2, 1, 1] * 2),
        (2, 16, 1e5, [8, 8]),
        (2, 16, 1e3, [16]),
        (2, 64, 1e9, [16, 8, 4, 4] * 2),
        (4, 16, 1e9, [2, 1, 1] * 4),
        (6, 16, 1e9, [2, 1, 2, 1, 1, 1] * 2),
        (32, 16, 1e9, [1] * 16),
    ],
)
def test_a_threads_tasks_halve_in_size(monkeypatch, cores, shards, cycles, expected):
    monkeypatch.setattr(threads, "_process_threads", lambda: cores)
    tasks, task_of = band_layout._tapered_tasks(shards, cycles)
    assert task_of.tolist() == np.repeat(range(tasks), expected).tolist()
