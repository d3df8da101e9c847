"""A result that is only cast is written in that dtype, which spares a pass.

Before                                  After
    wide = adaln(...)                       narrow = adaln(...)
    narrow = wide.to(bfloat16)

In training, the casts that autocast makes for Q, K and V are left out of the site, so that autograd
sums their gradients in float32. Once it has run, they can go.
"""

from dataclasses import replace

import torch
from torch.fx import Graph, Node

from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.calls import form_of, result_of, set_form
from fx_fusion._library.adaln import functional as adaln
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import op, prims
from fx_fusion.patterns.graph.readers import is_only_read


def absorb_casts(graph: Graph) -> None:
    build = Builder(graph)
    for call in graph.find_nodes(op="call_function", target=adaln):
        for number, stored in enumerate(form_of(call).outputs):
            result, form = result_of(call, number), form_of(call)
            if stored.kind == "value" and not form.sinks and result and (casts := _casts(result)):
                dtypes = list(form.dtypes)
                dtypes[stored.value] = nodes.dtype(casts[0])
                set_form(call, replace(form, dtypes=tuple(dtypes)))
                for cast in casts:
                    build.anchor = build.origin = cast
                    build.replace(cast, cast.all_input_nodes[0])
                    graph.erase_node(cast)


def _casts(result: Node) -> list[Node]:
    """Its readers, if they all narrow it to one dtype and may become one tensor."""
    casts = nodes.consumers(result, lambda node: op(node) in nodes.RESHAPES)
    if not all(op(each) is prims.convert_element_type for each in casts):
        return []
    dtypes = {nodes.value(each).dtype for each in casts}
    narrows = nodes.dtype(result) == torch.float32 and dtypes in ({torch.bfloat16}, {torch.float16})
    return casts if narrows and sum(not is_only_read(each) for each in casts) <= 1 else []
