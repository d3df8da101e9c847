"""The rule that spreads rows over threads. It never looks at the number of tokens."""

import math
from dataclasses import dataclass

WARP = 32
MOST_THREADS = 1024
ANY_BEFORE_BLACKWELL = -1  # resident threads; see `blocks_for` in `csrc/core/grid.cuh`


@dataclass(frozen=True)
class Work:
    """What a task asks of its tile. Items are the last of the three leading dimensions."""

    sizes: tuple[int, ...]
    width: int
    vector: int  # columns in one access
    chunks: int  # the vectors that a thread should hold of one row
    items: int  # the rows that a thread should hold
    half: int = 0  # the distance between the channels of a rotate-half pair
    across: bool = False  # whether one norm spans all the items
    items_are_heads: bool = False
    streams: bool = False  # whether the caches should let go of the activations
    resident: int | None = None  # the threads that an SM must hold; None lets the compiler choose
    group: int = 0  # the neighbouring columns that share a maximum, if not the whole row

    @property
    def span(self) -> int:
        return 2 if self.half else 1

    @property
    def slots(self) -> int:
        """The vectors in a row, counting the two of a rotate-half pair as one."""
        return self.width // (self.vector * self.span)

    @property
    def wanted_lanes(self) -> int:
        lanes = _ceil_div(self.slots * self.span, self.chunks)
        if lanes > WARP:
            return lanes
        if self.group:  # its threads must be an aligned run within a warp
            return max(_power_of_two(lanes), self.group // self.vector)
        # The rows of one norm must lie side by side, with no spare thread between them.
        return _power_of_two(lanes) if self.across else WARP // (WARP // lanes)

    def chunks_for(self, lanes: int) -> int:
        """The vectors of one row that each of so many threads holds."""
        return _ceil_div(self.slots, lanes) * self.span

    @property
    def loads(self) -> int:
        """The vectors that each of `wanted_lanes` threads would hold."""
        return self.chunks_for(self.wanted_lanes) * self.items

    @property
    def wanted_team(self) -> int:
        """The threads that should share one norm."""
        groups = _ceil_div(self.sizes[-1], self.items) if self.across else 1
        return self.wanted_lanes * groups


@dataclass(frozen=True)
class Tiling:
    """The parameters of `Tile` in `csrc/core/tile.cuh`."""

    work: Work
    threads: int
    lanes: int
    chunks: int
    items: int
    groups: int

    @property
    def team(self) -> int:
        return self.lanes * self.groups if self.work.across else self.lanes

    @property
    def idle_slots(self) -> float:
        """The loads that each row leaves unused, counting those of a warp's spare threads."""
        lanes = self.lanes if self.lanes > WARP else WARP / (WARP // self.lanes)
        return lanes * self.chunks - self.work.slots * self.work.span

    @property
    def is_even(self) -> bool:
        """Whether no thread has an idle item. Where the items are tokens, that is never assumed."""
        is_fixed = self.work.items_are_heads or (self.items == 1 and not self.work.across)
        return is_fixed and self.groups * self.items == self.work.sizes[-1]

    @property
    def units(self) -> int:
        """The sets of `lanes` threads that the task needs."""
        return math.prod(self.work.sizes[:2]) * self.groups if all(self.work.sizes) else 0

    @property
    def blocks(self) -> int:
        warps = self.threads // WARP
        return _ceil_div(self.units, warps * (WARP // self.lanes) if self.lanes <= WARP else 1)


def widest_vector(dtype_bytes: int, *lengths: int) -> int:
    """The most columns, up to 16 bytes of them, that divide all of `lengths`."""
    return math.gcd(16 // dtype_bytes, *lengths)


def vector_for_group(vector: int, group: int) -> int:
    """`vector`, widened until one warp holds `group` columns."""
    return max(vector, group // WARP)


def tile(works: list[Work]) -> list[Tiling]:
    """Tilings with one block size, which the widest norm decides."""
    team = max(work.wanted_team for work in works)
    if team > WARP:
        threads = min(MOST_THREADS, _ceil_div(team, WARP) * WARP)
    else:  # a GPU starts only so many blocks a second, so each must move a few kilobytes
        threads = {1: 256, 2: 128}.get(max(work.loads for work in works), 64)
    return [_tile(work, threads) for work in works]


def _tile(work: Work, threads: int) -> Tiling:
    lanes = work.wanted_lanes if work.wanted_lanes <= WARP else threads
    count, items = work.sizes[-1], work.items
    if work.across:
        team = _power_of_two(work.wanted_team) if work.wanted_team <= WARP else threads
        groups = team // lanes
        items = _ceil_div(count, groups)
    else:
        groups = _ceil_div(count, items)
    return Tiling(work, threads, lanes, work.chunks_for(lanes), items, groups)


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
