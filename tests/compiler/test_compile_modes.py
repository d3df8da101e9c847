"""The backend under each way of using torch.compile."""

import copy

import pytest
import torch
from blocks import (
    BATCH,
    BLOCK_OPS,
    HEAD,
    HEADS,
    TOKENS,
    WIDTH,
    Block,
    BrokenBlock,
    Stack,
    assert_close,
    block_inputs,
    check,
    heads,
    modulate,
    norm_rope,
    projection,
    rms_norm,
    rope,
    tables,
)
from harness import DEVICES, Compiled, everywhere, ops_called, relative_error, run_compiled
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

import fx_fusion
from fx_fusion._library.family import Op

on_each_device = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def _fused_inference():
    counters.clear()
    with everywhere(), torch.no_grad():
        yield


def run(function, *args, **kwargs):
    output, sources = run_and_get_code(lambda: function(*args, **kwargs))
    return Compiled(output, "\n".join(sources))


def marked(args):
    x, _, cos, sin = args
    for tensor, dim in ((x, 1), (cos, 0), (sin, 0)):
        torch._dynamo.mark_dynamic(tensor, dim)
    return args


@on_each_device
@pytest.mark.parametrize("how", ["dynamic=True", "mark_dynamic"])
def test_a_new_token_count_compiles_nothing(device, how, monkeypatch):
    make_plan, sources = Op.plan, set()

    def plan(*args):
        """The CPU compiles no kernel, but it can spell the one that a GPU would."""
        made = make_plan(*args)
        sources.add(made[0].launch().source)
        return made

    monkeypatch.setattr(Op, "plan", plan)
    model, args = Block().to(device), block_inputs(device, tokens=7)
    compiled = torch.compile(model, backend="fx_fusion", dynamic=how == "dynamic=True" or None)
    first = run(compiled, *(args if how == "dynamic=True" else marked(args)))
    assert [op.rstrip("_") for op in first.ops] == ["adaln", "norm_rope", "adaln"]
    assert "norm_rope_" in first.ops
    assert len(sources) == 3

    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (7, 3, 16, 33):
            args = block_inputs(device, tokens)
            assert_close(compiled(*args), model(*args))
    assert len(sources) == 3


@on_each_device
def test_a_token_count_that_depends_on_data(device):
    def model(x, weight, cos, sin, keep):
        kept = keep.nonzero()[:, 0]
        return norm_rope(heads(x[0, kept] @ weight), cos[kept], sin[kept]).sum(0)

    x, keep = block_inputs(device)[0], torch.arange(TOKENS, device=device) % 2
    assert check(model, x, projection(device), *tables(device), keep, fullgraph=True).ops


@on_each_device
def test_inside_a_branch(device):
    def model(x, weight, cos, sin, flag):
        def branch(first, second):
            return lambda x: norm_rope(heads(x @ weight), first, second) + heads(x)

        return torch.cond(flag, branch(cos, sin), branch(sin, cos), (x,))

    x, flag = block_inputs(device)[0], torch.tensor(False, device=device)
    assert check(model, x, projection(device), *tables(device), flag).ops == ["norm_rope_"] * 2


@on_each_device
def test_operands_of_batch_1_and_then_of_batch_2(device):
    def model(x, cos, sin, gate, scale, shift):
        return norm_rope(heads(x), cos, sin), modulate(x + gate * x.flip(1), scale, shift)

    for batch in (1, BATCH):
        rotation = [torch.randn(batch, TOKENS, 1, HEAD, device=device) for _ in range(2)]
        modulation = [torch.randn(batch, 1, WIDTH, device=device) for _ in range(3)]
        compiled = check(model, block_inputs(device)[0], *rotation, *modulation)
        assert sorted(op.rstrip("_") for op in compiled.ops) == ["adaln", "norm_rope"]


def test_a_graph_on_several_streams_is_left_to_inductor():
    """One launch for Q and K would read K while its own stream still writes it."""

    def model(q, k, cos, sin):
        with torch.fx.traceback.annotate({"stream": 1}):  # as Dynamo does in `with stream:`
            k = norm_rope(k, cos, sin)
        return norm_rope(q, cos, sin), k

    report = fx_fusion.explain(model, *torch.randn(2, BATCH, TOKENS, HEADS, HEAD), *tables())
    assert ["several streams" in row.reason for row in report.sites] == [True, True]


@pytest.mark.gpu
def test_called_on_a_side_stream():
    model, args = Block().cuda(), block_inputs("cuda")
    compiled, side = torch.compile(model, backend="fx_fusion"), torch.cuda.Stream()
    assert run(compiled, *args).ops == BLOCK_OPS
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        compiled(*args)
        torch.cuda._sleep(10**8)  # a launch on any other stream would overtake the next line
        args[0].normal_()
        got = compiled(*args)
    side.synchronize()
    assert_close(got, model(*args))


@on_each_device
def test_inference_mode(device):
    model = Block().to(device)
    with torch.inference_mode():
        assert check(model, *block_inputs(device)).ops == BLOCK_OPS


@on_each_device
def test_autocast(device):
    model, args = Block().to(device), block_inputs(device, tokens=64)
    with torch.autocast(device, torch.bfloat16):
        eager, compiled = model(*args), run_compiled(model, *args)
    assert [op.rstrip("_") for op in compiled.ops] == ["adaln", "norm_rope", "adaln"]
    assert compiled.output.dtype == eager.dtype
    exact = model(*args)
    assert relative_error(compiled.output, exact) <= 1.1 * relative_error(eager, exact)


@on_each_device
def test_graph_breaks(device):
    compiled = check(Stack(2, BrokenBlock).to(device), *block_inputs(device))
    assert sorted(op.rstrip("_") for op in compiled.ops) == ["adaln", "adaln", "norm_rope"]


@on_each_device
def test_emulated_roundings_are_left_to_inductor(device):
    x = torch.randn(BATCH, TOKENS, HEADS, HEAD, device=device).bfloat16()
    args, options = (x, *tables(device)), {"emulate_precision_casts": True}
    compiled = run_compiled(norm_rope, *args, compile_options={"options": options})
    assert compiled.ops == []
    assert torch.equal(compiled.output, torch.compile(norm_rope, options=options)(*args))
    with torch._inductor.config.patch(options):
        assert "emulate_precision_casts" in fx_fusion.explain(norm_rope, *args).sites[0].reason


@pytest.mark.parametrize("numerics", ["strict", "strict_reduction"])
def test_a_wish_for_eagers_numerics_is_left_to_inductor(numerics):
    if not hasattr(torch._inductor.config, "numerics"):
        pytest.skip("this torch has no such setting")
    with torch._inductor.config.patch(numerics=numerics):
        report = fx_fusion.explain(norm_rope, torch.randn(BATCH, TOKENS, HEADS, HEAD), *tables())
    assert [row.fused for row in report.sites] == [False]


def test_a_graph_that_writes_in_place_can_be_pickled():
    if not hasattr(torch._inductor.config, "wrap_inductor_compiled_regions"):
        pytest.skip("this torch has no such setting")
    options = {"options": {"wrap_inductor_compiled_regions": True}}
    model, args = Block(), block_inputs()
    compiled = run_compiled(model, *args, compile_options=options)
    assert_close(compiled.output, model(*args))
    assert "norm_rope_" in compiled.ops


@on_each_device
def test_training_has_eager_gradients(device):
    """The frozen block needs no backward, so its sites go in place beside those that cannot."""
    model, args = Stack(2).to(device), block_inputs(device)
    model.blocks[0].requires_grad_(False)
    eager = copy.deepcopy(model)
    with torch.enable_grad():
        eager(*args).square().mean().backward()
        compiled = torch.compile(model, backend="fx_fusion")
        ops = run(lambda: compiled(*args).square().mean().backward()).ops
    assert "norm_rope_" in ops
    assert_close(*([each.grad for each in m.blocks[1].parameters()] for m in (model, eager)))


@on_each_device
@pytest.mark.slow
def test_checkpointing_and_a_second_backward_have_eager_gradients(device):
    def sites(x, weight, cos, sin):
        y = modulate(x + x[:, :1] * (x @ weight), x[:, 1:2], x[:, 2:3])
        return rope(heads(y @ weight), cos, sin).square()

    def loss(*args):
        again = torch.utils.checkpoint.checkpoint(sites, *args, use_reentrant=False)
        return again.mean() + rope(heads(args[0] @ args[1].T), *args[2:]).square().mean()

    x, weight = block_inputs(device)[0].requires_grad_(), projection(device).requires_grad_()
    args = x, weight, *tables(device)
    with torch.enable_grad(), torch._functorch.config.patch(donated_buffer=False):
        compiled = run(torch.compile(loss, backend="fx_fusion"), *args)
        want = torch.autograd.grad(loss(*args), (x, weight))
        for _ in range(2):
            assert_close(torch.autograd.grad(compiled.output, (x, weight), retain_graph=True), want)
    assert compiled.ops


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]])
def test_max_autotune(device):
    model, args = Block().to(device), block_inputs(device, tokens=16)
    compiled = torch.compile(model, backend="fx_fusion", mode="max-autotune")
    assert [op.rstrip("_") for op in run(compiled, *args).ops] == ["adaln", "norm_rope", "adaln"]
    for _ in range(3):
        args = block_inputs(device, tokens=16)
        assert_close(compiled(*args).clone(), model(*args))


def with_eps_as_input(x, weight, cos, sin, eps):
    return rope(rms_norm(heads(x @ weight), eps=eps), cos, sin)


@on_each_device
def test_reduce_overhead(device):
    model = Block().to(device)
    compiled = torch.compile(model, backend="fx_fusion", mode="reduce-overhead")
    assert run(compiled, *block_inputs(device)).ops == BLOCK_OPS
    for _ in range(4):  # a warm-up, a recording, and replays
        args = block_inputs(device)
        assert_close(compiled(*args).clone(), model(*args))
    # A skip on the CPU shows that the mode reached Inductor.
    assert bool(counters["inductor"]["cudagraph_skips"]) == (device == "cpu")


@on_each_device
@pytest.mark.parametrize("kind", ["float", "host tensor"])
def test_reduce_overhead_follows_an_eps_that_changes(device, kind):
    """With `dynamic=True`, a float reaches the graph as a 0-d tensor on the host."""
    is_float = kind == "float"
    options = {"mode": "reduce-overhead", "dynamic": is_float}
    compiled = torch.compile(with_eps_as_input, backend="fx_fusion", **options)
    weight = torch.nn.Parameter(projection(device))
    args, ops = (block_inputs(device)[0], weight, *tables(device)), []
    for eps in (1e-6, 1e-6, 1e-6, 0.5, 2.0):
        given = eps if is_float else torch.tensor(eps, dtype=torch.float64)
        result = Compiled(compiled(*args, given), "") if ops else run(compiled, *args, given)
        ops += result.ops
        assert_close(result.output.clone(), with_eps_as_input(*args, eps))
    assert [op.rstrip("_") for op in ops] == ["norm_rope"]


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True], ids=["constant eps", "eps as an input"])
def test_manual_cuda_graph_capture(dynamic):
    model, args = Block().cuda(), block_inputs("cuda", tokens=7)
    compiled = torch.compile(model, backend="fx_fusion", dynamic=dynamic)
    assert "norm_rope_" in run(compiled, *args).ops
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = compiled(*args)
    for _ in range(2):
        for tensor in args:
            tensor.normal_()
        graph.replay()
        assert_close(output, model(*args))


def exported_and_loaded(model, args, folder, dynamic_shapes=None, **options):
    program = torch.export.export(model, args, dynamic_shapes=dynamic_shapes)
    path = str(folder / "model.pt2")
    configs = fx_fusion.options() | options
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=configs)
    return torch._inductor.aoti_load_package(path)


def needs_a_toolkit(device):
    from torch.utils.cpp_extension import CUDA_HOME

    if device == "cuda" and CUDA_HOME is None:
        pytest.skip("AOTInductor needs a CUDA toolkit")


@on_each_device
def test_export_and_aot_inductor(device, tmp_path):
    needs_a_toolkit(device)
    model, tokens = Block().to(device), torch.export.Dim("tokens", min=2, max=512)
    shapes = ({1: tokens}, None, {0: tokens}, {0: tokens})
    loaded = exported_and_loaded(model, block_inputs(device), tmp_path, shapes)
    for count in (TOKENS, 9):
        args = block_inputs(device, count)
        assert_close(loaded(*args), model(*args))
    assert ops_called(loaded, *args) == BLOCK_OPS


@pytest.mark.slow
def test_a_constant_that_aot_inductor_folds_is_not_written(tmp_path):
    class LearnedQueries(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.queries = torch.nn.Parameter(torch.randn(BATCH, TOKENS, WIDTH))
            self.weight = torch.nn.Parameter(projection())

        def forward(self, cos, sin):
            return norm_rope(heads(self.queries @ self.weight), cos, sin)

    model, args = LearnedQueries(), tables()
    options = {"aot_inductor.use_runtime_constant_folding": True}
    loaded = exported_and_loaded(model, args, tmp_path, **options)
    assert_close([loaded(*args), loaded(*args)], [model(*args)] * 2)
    assert ops_called(loaded, *args) == ["norm_rope"]
