"""All that lies between two convolutions, if there is a norm among it.

Before                                              After
    h = conv(...) + bias + skip                         window, h = conv_window([cache, conv(...)])
    y = silu(normalize(h, dim=1) * gamma)               next_cache = window[:, -2:]
    window = pad(cat([cache, y], 2), ...)
    next_cache = y[:, :, -2:]

A norm over the channels is computed in the kernel. Of any other, the statistics are operands.
"""

from collections.abc import Iterator

from torch.fx import Node

from fx_fusion._forms.common import Norm
from fx_fusion._fusions.window.form import Border, Frames, PixelOp, Pixels, Window
from fx_fusion._torch.graphs import Stage, argument
from fx_fusion._torch.lowering import keeps_layout
from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Fold
from fx_fusion.patterns.algebra.polynomial import ARITHMETIC
from fx_fusion.patterns.algebra.trails import Step, follow
from fx_fusion.patterns.algebra.unproved import Limit, Unproved, give_up
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.convolutions.layers import between_norms, root_before
from fx_fusion.patterns.ends.functions import function_at
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.norm.norms import norm_at
from fx_fusion.patterns.norm.statistics import Statistic, statistic_at
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Site, Subject, between, lost_rounding
from fx_fusion.patterns.window.borders import Surroundings
from fx_fusion.patterns.window.chains import MOST_LINKS, Chains, Sum, other_readers
from fx_fusion.patterns.window.grid import Grid

_Found = Site[Window[View]] | Declined
_Normed = tuple[Sum, Norm[Element] | None, tuple[PixelOp[Element], ...]]
_OTHER_WORK = "its norm, its activation or an op between them is not one that the kernel has"
_BEHIND_A_NORM = ARITHMETIC | nodes.MOVES


def find_windows(scan: Scan) -> Iterator[_Found]:
    layers = scan.once(between_norms) if scan.stage in (Stage.INFERENCE, Stage.FORWARD) else []
    stored = set(filter(keeps_layout, scan.graph.nodes)) if layers else set()
    for window in dict.fromkeys(map(_window_of, layers)):
        if not (root := root_before(window)):
            continue
        subject = Subject.of("conv_window", window)
        try:
            if scan.stage is Stage.FORWARD:
                raise Limit("its graph needs gradients; run a VAE under torch.no_grad()")
            if not views.is_dense(window, (0, *range(2, len(nodes.shape(window))), 1)):
                raise Limit("its convolution does not take the channels last")
            yield _site(Surroundings.of(window), root, subject, stored)
        except Limit as limit:
            yield Declined((subject,), str(limit))
        except Unproved as obstacle:
            give_up("window", window, obstacle)
            yield Declined((subject,), _OTHER_WORK)


def _window_of(layer: Node) -> Node:
    """A convolution that goes frame by frame reads a view of the clip."""
    x = argument(layer, "input")
    *_, origin = nodes.origins(x, (aten.permute, aten.reshape))
    return origin if keeps_layout(origin) and nodes.shape(origin)[1] == nodes.shape(x)[1] else x


def _site(around: Surroundings, root: Node, subject: Subject, stored: set[Node]) -> _Found:
    frames, dtype = around.frames, nodes.dtype(around.window)
    chains = Chains(Grid.of(frames), dtype, stored - around.parts.keys())
    while True:
        try:
            start = Step(Element(frames, chains.grid.index))
            function = function_at(start)
            function = function if function and function.call > root else None
            if function and function.other:
                raise Limit("its activation has a gate")
            start = Step(function.x, 1, function.rounded) if function else start
            source, norm, chain = _normed(start, root, chains)
            break
        except Fold as fold:
            chains = chains.refolded(fold)
    if reason := lost_rounding(source.x.rounded, nodes.dtype(source.x.node), dtype):
        raise Limit(reason)

    inner = between([frames], [source.total.node])
    pixels = chains.pixels(source, other_readers(source.total.node, inner) if norm else [])
    new = chains.views(Frames(pixels, norm, chain, function.function if function else "identity"))
    pieces = (*map(_as_it_is, around.earlier), new, *map(_as_it_is, around.later))
    borders = tuple(around.borders.get(dim, Border()) for dim in range(-3, 0))
    form = Window(pieces, dtype, borders, around.fill or 0.0, around.zeros)
    kept = [chains.kept(source, 1)] if pixels.kept else []
    core = {*([root] if norm else []), *([function.call] if function else [])}
    if pixels.kept or not chains.has_rows(source.x.element):
        stored.add(source.total.node)
    return Site(form, (*kept, *around.outputs()), (subject,), frozenset(core))


def _normed(start: Step, root: Node, chains: Chains) -> _Normed:
    statistic = statistic_at(root)
    if statistic and statistic.rows.width != chains.grid.shape[1]:
        statistic = None
    return _behind(start, root, statistic, chains)


def _behind(
    start: Step, root: Node, statistic: Statistic | None, chains: Chains, depth: int = 0
) -> _Normed:
    """Takes off the links behind the norm, as long as what is left still has the norm in it."""
    end, obstacle = chains.follow(start).end, Unproved("it is no arithmetic")
    for main, kind, other in chains.ways(end) if depth < MOST_LINKS else ():
        try:
            if not chains.grid.is_whole(follow(main).end.element):
                continue
            if nodes.feeds({root}, main.node, _BEHIND_A_NORM, nodes.HORIZON):
                source, norm, chain = _behind(main, root, statistic, chains, depth + 1)
                return source, norm, chain + chains.link(end, kind, other)
            is_scaled = nodes.is_tensor(other) and statistic is None
            if is_scaled and (found := chains.in_memory(main)):
                return found, None, chains.link(end, kind, other)
        except Fold:
            raise
        except Unproved as error:
            obstacle = error.kept()
    if statistic is None:
        raise obstacle
    match = norm_at(end, statistic, chains.operands)
    if match.reduced != chains.grid.index.axes & set(chains.grid.axes[1:3]):
        raise Limit("its norm is over other values than a pixel's channels")
    return chains.source(Step(match.x, 1, match.rounded)), match.norm, ()


def _as_it_is(piece: Node) -> Frames[View]:
    grid = Grid.of(piece)
    exact = follow(Element(piece, grid.index)).exact
    x = [each for each in exact if grid.is_whole(each) and views.is_viewable(each)][-1]
    return Frames(Pixels(grid.view(x, whole=True)))
