"""Generated code that launches our kernels itself. The CPU runs that code, on the reference."""

import re

import pytest
import torch
from blocks import (
    BATCH,
    BLOCK_OPS,
    HEAD,
    TOKENS,
    WIDTH,
    Block,
    Stack,
    assert_close,
    attend,
    block_inputs,
    check,
    heads,
    modulate,
    norm_rope,
    projection,
    run_python,
    steps,
    tables,
)
from direct_on_cpu import directly
from harness import DEVICES, everywhere, first_call, ops_called, relative_error, run_compiled
from torch._dynamo.utils import counters
from torch._inductor.codegen.common import device_codegens, init_backend_registration
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.utils import run_and_get_code

from fx_fusion import ops
from fx_fusion._forms import codec
from fx_fusion._fusions.activation.form import Activation, Columns
from fx_fusion._library.direct import Kernel
from fx_fusion._library.family import Op

DISPATCH = "torch.ops.fx_fusion."


@pytest.fixture(params=DEVICES)
def device(request):
    with directly(request.param), everywhere(), torch.no_grad():
        yield request.param


def launches(compiled):
    """The arguments of each launch, where no op of ours goes through the dispatcher."""
    assert not re.search(rf"^[^#\n]*{re.escape(DISPATCH)}", compiled.code, re.MULTILINE)
    return [each.split(", ") for each in re.findall(r"\.launch\((.*)\)", compiled.code)]


def test_a_launch_takes_whole_buffers_and_makes_no_view(device):
    compiled = check(Block().to(device), *block_inputs(device))
    assert compiled.ops == BLOCK_OPS
    _, (q, k, *_), _ = found = launches(compiled)
    assert q == k
    assert all(name.isidentifier() for arguments in found for name in arguments)


def test_like_calls_share_a_kernel_and_inductor_reuses_their_results(device):
    compiled = check(Stack(3).to(device), *block_inputs(device))
    assert compiled.code.count("= FxFusionKernel(") < len(launches(compiled)) == 9
    results = [arguments[-1] for arguments in launches(compiled)]
    assert any(re.search(rf"{name} = .*# reuse", compiled.code) for name in results)


def test_a_backward_keeps_no_dead_buffer_for_a_launch(device):
    model, (x, *others) = Stack(3).to(device), block_inputs(device)

    def gradients(run):
        return torch.autograd.grad(run(x, *others).square().sum(), [x, *model.parameters()])

    with torch.enable_grad():
        x.requires_grad_()
        got, (_, code) = run_and_get_code(gradients, torch.compile(model, backend="fx_fusion"))
        want = gradients(model)
    assert relative_error(got, want) < 1e-4
    results = re.findall(r"_backward_\d+\.launch\(.*, (\w+)\)", code)
    assert len(results) == 9
    assert all(code.count(f" {name} = empty_strided") == 1 for name in results)


def test_only_the_first_launch_with_a_size_makes_a_plan(device, monkeypatch):
    planned, plan = [], Op.plan
    monkeypatch.setattr(Op, "plan", lambda *args: planned.append(1) or plan(*args))
    model = Block().to(device)
    compiled, first = first_call(model, *block_inputs(device, 7), dynamic=True)
    assert all("sizes=" in "".join(arguments) for arguments in launches(first))
    for tokens, plans in ((7, 3), (9, 6), (7, 6), (9, 6)):
        args = block_inputs(device, tokens)
        assert_close(compiled(*args), model(*args))
        assert len(planned) == plans


@pytest.mark.parametrize("first", [0, 1], ids=["aligned at first", "unaligned at first"])
def test_each_input_in_turn_is_unaligned(device, first):
    def model(x, scale, shift, cos, sin):
        return modulate(x, scale, shift), norm_rope(heads(x), cos, sin)

    def moved(x, by):
        return x.new_empty(x.numel() + by)[by:].view_as(x).copy_(x)

    coefficients = torch.randn(2, BATCH, 1, WIDTH, device=device)
    args = block_inputs(device)[0], *coefficients, *tables(device)
    compiled, code = first_call(model, *(moved(x, first) for x in args))
    assert len(launches(code)) == 2
    for index in range(len(args) + 1):
        given = [moved(x, int(at == index)) for at, x in enumerate(args)]
        assert_close(compiled(*given), model(*args))


def test_a_symbolic_offset_changes_the_alignment(device):
    def model(x, table, start):
        return ops.adaln(x, (table @ table.T)[0, start : start + WIDTH])

    x, table = block_inputs(device)[0], torch.randn(2 * WIDTH, 2, device=device)
    compiled, first = first_call(model, x, table, 4, dynamic=True)
    assert len(launches(first)) == 1
    with torch.compiler.set_stance("fail_on_recompile"):
        for start in (4, 5, 6, 8, 5):
            assert_close(compiled(x, table, start), model(x, table, start))


def test_a_token_count_that_depends_on_data_may_be_zero(device):
    def model(x, weight, cos, sin, keep):
        kept = keep.nonzero()[:, 0]
        return norm_rope(heads(x[0, kept] @ weight), cos[kept], sin[kept]).sum(0)

    args = block_inputs(device)[0], projection(device), *tables(device)
    places = torch.arange(TOKENS, device=device)
    compiled, first = first_call(model, *args, places < 3, fullgraph=True)
    assert len(launches(first)) == 1
    for count in (3, 0, 1, TOKENS):
        assert_close(compiled(*args, places < count), model(*args, places < count))


def test_no_rows(device):
    compiled = check(lambda x: ops.adaln(x), torch.randn(0, WIDTH, device=device))
    assert compiled.output.shape == (0, WIDTH)


@pytest.mark.parametrize("kept", [0, 1])
def test_a_result_that_nothing_reads(device, kept):
    def model(x, residual):
        return ops.adaln(x, residual=residual)[kept]

    (arguments,) = launches(check(model, *torch.randn(2, TOKENS, WIDTH, device=device)))
    assert len(set(arguments)) == 4


def test_codes_and_their_scales(device):
    def model(x):
        return ops.quantise(x[:, :WIDTH], torch.int8, activation="silu", gate=x[:, WIDTH:])

    compiled = check(model, torch.randn(TOKENS, 2 * WIDTH, device=device))
    assert (compiled.ops, len(launches(compiled))) == (["activation"], 1)


def test_an_operand_seen_as_another_dtype(device):
    def model(x, bits):
        return ops.adaln(x, bits.view(torch.float32)[1])

    bits = torch.randn(2, WIDTH, device=device).view(torch.int32)
    assert len(launches(check(model, block_inputs(device)[0], bits))) == 1


def test_a_result_is_read_and_then_written_in_place(device):
    def model(x, weight, cos, sin):
        q = heads(ops.adaln(x @ weight))
        return attend(norm_rope(q, cos, sin), heads(x), heads(x))

    compiled = check(model, block_inputs(device)[0], projection(device), *tables(device))
    assert steps(compiled) == ["alloc", "mm", "adaln_", "norm_rope_", "attention"]


def test_both_branches_of_a_condition(device):
    def model(x, weight, cos, sin, flag):
        def branch(sign):
            return lambda x: norm_rope(heads(x @ weight), cos, sin) + sign * heads(x)

        return torch.cond(flag, branch(1), branch(-1), (x,))

    args = block_inputs(device)[0], projection(device), *tables(device)
    flags = [torch.tensor(each, device=device) for each in (False, True)]
    compiled, first = first_call(model, *args, flags[0])
    assert len(launches(first)) == 2
    for flag in flags:
        assert_close(compiled(*args, flag), model(*args, flag))


@pytest.mark.parametrize(
    "option", ["memory_planning", "freezing", "triton.autotune_at_compile_time"]
)
def test_an_option_of_inductor(device, option):
    with torch._inductor.config.patch({option: True}):
        assert len(launches(check(Block().to(device), *block_inputs(device)))) == 3


def test_a_profile_names_each_launch_as_its_op(device):
    args = block_inputs(device)
    compiled, _ = first_call(Block().to(device), *args)
    assert ops_called(compiled, *args) == BLOCK_OPS


def test_a_wrapper_that_we_do_not_know_gets_the_op(device, monkeypatch):
    class Theirs(PythonWrapperCodegen):
        pass

    init_backend_registration()
    monkeypatch.setattr(device_codegens[device], "wrapper_codegen", Theirs)
    x = torch.randn(3, HEAD, device=device)
    compiled = check(lambda x: ops.adaln(x), x, options={"fx_graph_cache": False})
    assert f"{DISPATCH}adaln.default(" in compiled.code
    assert ".launch(" not in compiled.code


def test_an_op_that_is_to_stay_out_of_cuda_graphs_stays_an_op(device):
    options = {"custom_should_partition_ops": ["fx_fusion::adaln"]}
    compiled = check(lambda x: ops.adaln(x), block_inputs(device)[0], options=options)
    assert (compiled.ops, ".launch(" in compiled.code) == (["adaln"], False)


def cache_hits(device):
    torch.manual_seed(0)
    counters.clear()
    with directly(device):
        compiled = check(Block(eps=1e-3).to(device), *block_inputs(device))
    assert len(launches(compiled)) == 3
    return counters["inductor"]["fxgraph_cache_hit"]


@pytest.mark.slow
@pytest.mark.parametrize("where", DEVICES)
def test_a_warm_cache_in_a_new_process(where):
    script = "import sys, test_direct_launch as t; print(t.cache_hits(sys.argv[1]))"
    assert [run_python(script, where).split()[-1] for _ in range(2)] == ["0", "1"]


def test_the_generated_module_imports_what_it_needs(device, tmp_path):
    path, x = tmp_path / "generated.py", torch.randn(3, WIDTH, device=device)
    path.write_text(check(lambda x: ops.adaln(x), x).code)
    script = """
        import runpy, sys, torch
        call, device = runpy.run_path(sys.argv[1])["call"], sys.argv[2]
        assert "fx_fusion" in sys.modules
        from test_direct_launch import WIDTH, assert_close, directly
        x = torch.randn(3, WIDTH, device=device)
        with directly(device):
            assert_close(call([x])[0], torch.nn.functional.layer_norm(x, [WIDTH], eps=1e-6))
        print("equal")
    """
    assert run_python(script, path, device).split()[-1] == "equal"


def test_a_saved_function(device, tmp_path):
    x, path = block_inputs(device)[0], tmp_path / "modulate"
    args = x, *torch.randn(2, BATCH, 1, WIDTH, device=device)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(modulate, backend="fx_fusion", fullgraph=True)
        compiled.aot_compile((args, {})).save_compiled_function(str(path))
        with path.open("rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
    assert_close(loaded(*args), modulate(*args))
    assert ops_called(loaded, *args) == ["adaln"]


def test_a_result_that_the_kernel_cannot_fill_is_an_error(device):
    name = codec.Name("x")
    form = codec.encode([name], Activation((Columns(name, "silu"),), torch.float32))
    kernel = Kernel("activation", form, 1, lambda: [(torch.float32, (4, 8), (8, 1), 8)])
    x, memory = torch.randn(5, 8, device=device), torch.empty(33, device=device)
    for wrong in (memory[:24].view(3, 8), memory[:32].view(8, 4).T, memory[1:].view(4, 8)):
        with pytest.raises(ValueError, match="out: expected"):
            kernel.launch(x, wrong)
    kernel.launch(x, out := memory[:32].view(4, 8))
    assert_close(out, torch.ops.fx_fusion.activation([x[1:]], [], form)[0])


def test_the_cpu_keeps_the_op():
    compiled = run_compiled(lambda x: ops.adaln(x), block_inputs()[0])
    assert (compiled.ops, ".launch(" in compiled.code) == (["adaln"], False)
