"""Sample and batch memory: arrays never overlap, and pages are reused and given back."""

import os
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from python_ops.workers import libc
from python_ops.workers.arena import Arena, SharedArena

MB = 2**20


@pytest.fixture
def file():
    with open(libc.memory_file(), "rb") as opened:
        yield opened.fileno()


def taken(file):
    return os.fstat(file).st_blocks * 512


def filled(arena, size, value=1):
    array = arena.empty((size,), np.uint8)
    array[:] = value
    return array


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 400_000)), max_size=200))
def test_live_arrays_keep_their_content(requests):
    live = {}
    with closing(Arena()) as arena:
        for number, (slot, size) in enumerate(requests, 1):
            live[slot] = number, filled(arena, size, number)
    assert all((array == number).all() for number, array in live.values())


def test_batches_of_varying_size_take_the_pages_of_as_many_as_are_alive(file):
    with closing(SharedArena(file)) as arena:
        live = {}
        for number, size in enumerate(np.linspace(0.6 * MB, MB, 50, dtype=int).tolist()):
            live.pop(number % 2, None)
            live[number % 2] = filled(arena, size)
        assert MB < taken(file) <= 2 * MB


def test_pages_from_a_burst_are_given_back(file):
    with closing(SharedArena(file)) as arena:
        burst = [filled(arena, MB) for _ in range(10)]
        assert taken(file) == 10 * MB
        del burst
        for _ in range(200):
            filled(arena, MB)
        assert taken(file) == MB and len(arena.given_back) == 9
