"""Indices, trails and views against brute force. Each tensor holds its own positions."""

import itertools
import operator
import random

import pytest
import sympy
import torch
from torch.fx import Graph

from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Cut, Fold, Index, frame
from fx_fusion.patterns.algebra.trails import follow
from fx_fusion.patterns.algebra.unproved import Unproved
from fx_fusion.patterns.algebra.views import memory_step, view
from fx_fusion.patterns.graph.nodes import aten, prims


def values(index, axes):
    """The index at every point of `axes`."""
    total = torch.full([axis.size for axis in axes], index.offset)
    for dim, axis in enumerate(axes):
        along = torch.arange(axis.size).view(-1, *[1] * (len(axes) - dim - 1))
        total += along * index.step(axis)
    return total


def random_index(draw, steps):
    axes = [Axis(name, draw.choice((1, 2, 3, 4, 6))) for name in "abc"]
    index = Index(draw.choice((0, 0, 1, 2, 6, 13)))
    for axis in axes:
        index += Index.of(axis) * draw.choice(steps)
    return index, axes


def test_divide_is_exact_or_declines():
    draw, proved = random.Random(0), 0
    for _ in range(2000):
        index, axes = random_index(draw, (0, 1, 2, 3, 4, 6, 12, 24))
        size, every = draw.choice((1, 2, 3, 4, 6, 12)), values(index, axes)
        assert (index.offset, index.last) == (every.min(), every.max())
        try:
            outer, inner = index.divide(size)
        except Unproved:
            continue
        proved += 1
        assert torch.equal(values(outer, axes), every // size)
        assert torch.equal(values(inner, axes), every % size)
    assert proved > 500


def test_divide_asks_for_the_fold_that_would_help():
    with pytest.raises(Fold) as asked:
        Index.of(axis := Axis("a", 12)).divide(4)
    assert (asked.value.axis, asked.value.inner) == (axis, 4)


def test_symbolic_sizes_unflatten_to_their_own_axes():
    batch, text, image = sympy.symbols("batch text image", integer=True, positive=True)
    shape = [batch, text + image, 4, 8]
    axes = frame(shape)
    assert Index.over(axes).unflatten(shape) == [Index.of(axis) for axis in axes]
    with pytest.raises(Unproved):
        Index.of(axes[1]).divide(text)


def test_a_view_holds_the_elements_of_its_index():
    draw, proved = random.Random(0), 0
    for _ in range(2000):
        index, axes = random_index(draw, (0, 1, 2, 4, 8, 24, 48, 96))
        shape = draw.choice(((576,), (24, 24), (6, 4, 24), (3, 8, 3, 8), (1, 72, 4, 2)))
        if index.last >= 576:
            continue
        tensor = torch.arange(576.0).view(shape)
        element = Element(Chain().input(tensor), index)
        try:
            found = view(element, axes, rank=3)
        except Unproved:
            continue
        proved += 1
        for target, args in found.ops:
            tensor = target(tensor, *args)
        want = values(index, axes)
        assert tensor.shape == found.shape
        assert torch.equal(tensor.expand(want.shape).long(), want)
        assert all(memory_step(element, axis) in (None, index.step(axis)) for axis in axes)
    assert proved > 500


class Chain:
    """Builds a graph whose nodes hold real tensors, with no two input values alike."""

    def __init__(self):
        self.graph, self.used = Graph(), 1

    def input(self, tensor):
        node = self.graph.placeholder("x")
        node.meta["val"] = tensor
        return node

    def fresh(self, shape):
        tensor = torch.arange(torch.Size(shape).numel()).view(shape).double() + self.used
        self.used += tensor.numel()
        return self.input(tensor)

    def call(self, target, *args):
        node = self.graph.call_function(target, args)
        node.meta["val"] = target(*torch.fx.map_arg(args, lambda each: each.meta["val"]))
        return node

    def move(self, draw, x):
        shape, call = list(x.meta["val"].shape), self.call
        rank = len(shape)
        dim = draw.randrange(-rank, rank)
        size = shape[dim]
        start, step = draw.randrange(-size, size), draw.choice((1, 1, 2, 3))
        window = dim, start, draw.choice((2**63 - 1, start % size + 2)), step
        counts = [draw.choice((1, 1, 2)) for _ in shape]
        sliced, selected = (aten.slice(x.meta["val"], *window), x.meta["val"].select(dim, 0))
        moves = [
            lambda: call(aten.permute.default, x, draw.sample(range(-rank, 0), rank)),
            lambda: call(aten.reshape.default, x, draw.sample(shape, rank)),
            lambda: call(aten.slice.Tensor, x, *window),
            lambda: call(aten.unsqueeze.default, call(aten.select.int, x, dim, start), 0),
            lambda: call(aten.expand.default, x, [2 if each == 1 else each for each in shape]),
            lambda: call(aten.repeat.default, x, counts),
            lambda: call(aten.neg.default, x),
            lambda: call(prims.rev.default, x, [dim % rank]),
            lambda: call(aten.cat.default, draw.sample([x, self.fresh(shape)], 2), dim),
            lambda: call(operator.getitem, call(aten.split.Tensor, x, 2, dim), (size - 1) // 2),
            lambda: call(aten.slice_scatter.default, x, self.fresh(sliced.shape), *window),
            lambda: call(aten.select_scatter.default, x, self.fresh(selected.shape), dim, start),
        ]
        return draw.choice(moves)()


def test_each_step_of_a_trail_holds_the_same_values():
    draw, finished, cuts = random.Random(0), 0, 0
    for _ in range(1500):
        chain = Chain()
        node = chain.fresh([draw.choice((1, 2, 4, 6)) for _ in range(3)])
        for _ in range(draw.randint(1, 4)):
            node = chain.move(draw, node)
        # A box inside the result, so that some trails pass the concatenations.
        shape, axes, index = node.meta["val"].shape, [], Index()
        for name, size in zip(itertools.count(), shape):
            start = draw.choice((0, draw.randrange(size)))
            axes.append(Axis(str(name), draw.choice((size - start, 1))))
            index = index * size + Index.of(axes[-1]) + start
        trail = follow(Element(node, index))
        want = node.meta["val"].flatten()[values(index, axes)]
        for step in trail.steps:
            got = step.element.node.meta["val"].flatten()[values(step.element.index, axes)]
            assert torch.equal(step.sign * got, want)
        finished += trail.end.element.node.op == "placeholder"
        cuts += isinstance(trail.obstacle, Cut)
    assert finished > 700 and cuts > 50
