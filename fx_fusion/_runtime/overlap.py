"""Whether strided tensors share memory. Exact, so that Q and K of one buffer are told apart."""

from collections import defaultdict

from fx_fusion._runtime.strided import Strided


def overlaps_itself(tensor: Strided) -> bool:
    if 0 in tensor.shape:
        return False
    dims = zip(tensor.strides, tensor.shape, strict=True)
    steps = [(stride, 1 - size, size - 1) for stride, size in sorted(dims, reverse=True)]
    # Two indices meet if they first differ in some dimension and the later ones make up for it.
    return any(
        _reachable(0, [(stride, 1, most), *steps[dim + 1 :]])
        for dim, (stride, _, most) in enumerate(steps)
        if most > 0
    )


def overlap(first: Strided, second: Strided, distance: int) -> bool:
    """`distance` is the address of `second` less that of `first`."""
    if 0 in first.shape or 0 in second.shape:
        return False
    bounds: dict[int, list[int]] = defaultdict(lambda: [0, 0])
    for tensor, end, sign in ((first, 1, 1), (second, 0, -1)):
        itemsize = tensor.dtype.itemsize
        bounds[1][end] += sign * (itemsize - 1)
        for stride, size in zip(tensor.strides, tensor.shape, strict=True):
            bounds[stride * itemsize][end] += sign * (size - 1)
    steps = [(stride, low, high) for stride, (low, high) in sorted(bounds.items(), reverse=True)]
    return _reachable(distance, steps)


def _reachable(target: int, steps: list[tuple[int, int, int]]) -> bool:
    """Whether `target` is a sum of `stride · count`, each count within its `(low, high)`."""
    if not steps:
        return target == 0
    (stride, low, high), *rest = steps
    if stride == 0:
        return _reachable(target, rest)
    least = sum(each * count for each, count, _ in rest)
    most = sum(each * count for each, _, count in rest)
    counts = range(
        max(low, -((most - target) // stride)), min(high, (target - least) // stride) + 1
    )
    return any(_reachable(target - stride * count, rest) for count in counts)
