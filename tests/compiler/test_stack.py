"""A pass takes no page faults for its calls, wherever in the stack it starts."""

import resource

from torch.fx import Graph

from fx_fusion._compiler.stack import with_room


def below(depth, function):
    return below(depth - 1, function) if depth else function()


def test_deep_calls_map_no_memory():
    def faults():
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt

    def run(graph):
        for _ in range(1000):
            below(400, int)  # more frames than a chunk holds

    before = faults()
    with_room(run, Graph())
    assert faults() - before < 100
