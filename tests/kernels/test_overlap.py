"""The overlap checks agree with counting bytes."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fx_fusion._runtime.overlap import overlap, overlaps_itself
from fx_fusion._runtime.strided import Strided

thorough = settings(max_examples=600, derandomize=True, deadline=None, database=None)


def layout(dims, dtype=torch.bfloat16):
    """`dims` holds a (size, stride) for each dimension."""
    return Strided(0, "x", dtype, tuple(n for n, _ in dims), tuple(step for _, step in dims))


layouts = st.builds(
    layout,
    st.lists(st.tuples(st.sampled_from([2, 3, 1, 4, 0]), st.integers(0, 14)), max_size=4),
    st.sampled_from([torch.bool, torch.bfloat16, torch.float32, torch.float64]),
)


def bytes_of(tensor):
    size = tensor.dtype.itemsize
    return [
        size * sum(i * step for i, step in zip(index, tensor.strides, strict=True)) + byte
        for index in itertools.product(*map(range, tensor.shape))
        for byte in range(size)
    ]


@thorough
@given(layouts)
def test_overlaps_itself(tensor):
    covered = bytes_of(tensor)
    assert overlaps_itself(tensor) == (len(set(covered)) < len(covered))


@thorough
@given(layouts, layouts)
def test_overlap_at_every_distance(first, second):
    meeting = {a - b for a in set(bytes_of(first)) for b in set(bytes_of(second))}
    distances = range(-second.byte_span() - 2, first.byte_span() + 3)
    assert {each for each in distances if overlap(first, second, each)} == meeting


def test_parts_of_a_huge_buffer_are_told_apart():
    row = 3 * 40 * 128
    q = layout([(8, 10**6 * row), (10**6, row), (40, 128), (128, 1)])
    assert not overlaps_itself(q)
    assert not overlap(q, q, 2 * 40 * 128)
    assert overlap(q, q, 2 * 40 * 128 - 2)
