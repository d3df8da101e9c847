"""The ways to turn the passes on, and what they say."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from blocks import BATCH, HEAD, HEADS, TOKENS, assert_close, norm_rope, run_python, tables
from harness import DEVICES, Compiled, everywhere
from torch._inductor import config as inductor_config
from torch._inductor import custom_graph_pass
from torch._inductor.utils import run_and_get_code
from torch._subclasses.fake_tensor import FakeTensorMode

import fx_fusion
from fx_fusion._compiler import devices, passes
from fx_fusion._runtime import nvrtc
from fx_fusion._torch import dry_run

PRE, POST = passes.PRE, passes.POST


def site_inputs(device="cpu", dtype=torch.float32):
    x = torch.randn(BATCH, TOKENS, HEADS, HEAD, device=device, dtype=dtype)
    return x, *tables(device)


def ops_of(device="cpu", **compile_options):
    torch._dynamo.reset()
    args = site_inputs(device)
    output, code = run_and_get_code(torch.compile(norm_rope, **compile_options), *args)
    assert_close(output, norm_rope(*args))
    return Compiled(output, "\n".join(code)).ops


class Spy:
    """A user's pass, which notes whether ours has run before it."""

    def __init__(self):
        self.saw_ours = []

    def __call__(self, graph):
        self.saw_ours.append(any("fx_fusion" in str(node.target) for node in graph.nodes))


@pytest.fixture(autouse=True)
def _warn_anew():
    devices._warn_once.cache_clear()


def test_the_public_names():
    public = {name for name in vars(fx_fusion) if not name.startswith("_")} - {"patterns", "csrc"}
    assert public == set(fx_fusion.__all__)
    assert public == {
        "compare",
        "compare_training",
        "config",
        "explain",
        "inplace_map",
        "ops",
        "options",
        "register_inplace",
    }


def test_the_entry_point_needs_no_import():
    script = """
        import sys, torch, warnings
        assert "fx_fusion" in torch.compiler.list_backends() and "fx_fusion" not in sys.modules
        x = torch.ones(2, 2)
        with warnings.catch_warnings(record=True) as caught:
            assert torch.equal(torch.compile(lambda x: x @ x, backend="fx_fusion")(x), x @ x)
        print([str(each.message) for each in caught if "fx_fusion" in str(each.message)])
    """
    assert "compiling with stock Inductor: the tensors are on cpu" in run_python(script)


def test_importing_changes_nothing_unless_the_environment_asks():
    script = """
        import importlib, os, torch, torch._inductor.config as inductor
        def state():
            wrapper = torch._TorchCompileInductorWrapper
            return inductor.get_config_copy(), wrapper.__call__, torch.cuda.is_initialized()
        before = state()
        import fx_fusion
        print(state() == before, fx_fusion.config.enabled)
        os.environ["FX_FUSION"] = "1"
        importlib.reload(fx_fusion)
        print(state() == before, fx_fusion.config.enabled)
    """
    assert run_python(script).split() == ["True", "False", "False", "True"]


@pytest.mark.parametrize("device", DEVICES)
def test_plain_compile_fuses_only_while_enabled(device):
    with everywhere(enabled=True):
        assert ops_of(device) == ["norm_rope"]
    with everywhere():
        assert ops_of(device) == []


def test_turning_it_off_leaves_torch_as_it_was():
    before = torch._TorchCompileInductorWrapper.__call__
    with everywhere(enabled=True), everywhere(enabled=True):
        assert torch._TorchCompileInductorWrapper.__call__.__wrapped__ is before
    assert torch._TorchCompileInductorWrapper.__call__ is before


def test_enabled_holds_in_other_threads():
    with everywhere(enabled=True), ThreadPoolExecutor(1) as pool:
        assert pool.submit(ops_of).result() == ["norm_rope"]


@pytest.mark.parametrize("when", ["before", "after", "in options"])
def test_enabled_keeps_a_users_passes(when):
    theirs = {PRE: Spy(), POST: Spy()}
    with (
        inductor_config.patch(theirs if when == "before" else {}),
        everywhere(enabled=True),
        inductor_config.patch(theirs if when == "after" else {}),
    ):
        assert ops_of(options=theirs if when == "in options" else None) == ["norm_rope"]
    assert (theirs[PRE].saw_ours, theirs[POST].saw_ours) == ([False], [True])
    assert (getattr(inductor_config, PRE), getattr(inductor_config, POST)) == (None, None)


@pytest.mark.parametrize("enabled", [False, True])
def test_the_backend_runs_a_users_passes_once(enabled):
    in_config, first, second = Spy(), Spy(), Spy()
    options = {POST.replace("_", "-"): [first, second]}
    with everywhere(enabled=enabled), inductor_config.patch({PRE: in_config}):
        assert ops_of(backend="fx_fusion", options=options) == ["norm_rope"]
    assert [spy.saw_ours for spy in (in_config, first, second)] == [[False], [True], [True]]


def test_a_users_pass_is_told_about_inference():
    base = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)
    if base is None:
        pytest.skip("this torch has no such passes")
    told = []

    class Aware(base):
        def __call__(self, graph, is_inference):
            told.append(is_inference)

        def uuid(self):
            return None

    with everywhere():
        assert ops_of(backend="fx_fusion", options={PRE: Aware()}) == ["norm_rope"]
    assert told == [True]


def test_a_users_pass_is_part_of_the_cache_key():
    class Keyed(Spy, custom_graph_pass.CustomGraphPass):
        def uuid(self):
            return self.key

    def key_with(theirs):
        with inductor_config.patch({PRE: theirs}):
            return fx_fusion.options()[PRE].uuid()

    first, second = Keyed(), Keyed()
    first.key, second.key = "first", b"second"
    assert len({key_with(None), key_with(first), key_with(second), key_with(first)} - {None}) == 3
    assert key_with(Spy()) is None


def test_options_hold_the_config_of_their_time():
    with everywhere():
        options = fx_fusion.options()
        assert options == fx_fusion.options() and hash(options[PRE]) == hash(
            fx_fusion.options()[PRE]
        )
    assert options != fx_fusion.options()
    assert ops_of(options=options) == ops_of(backend="fx_fusion", options=options) == ["norm_rope"]


def test_modes_and_options_reach_inductor():
    seen = []

    def note(graph):
        seen.append((inductor_config.triton.cudagraphs, inductor_config.epilogue_fusion))

    with everywhere(), inductor_config.patch({PRE: note}):
        ops_of(backend="fx_fusion", mode="reduce-overhead")
        ops_of(backend="fx_fusion", options={"epilogue_fusion": False})
    assert seen == [(True, True), (False, False)]


@pytest.mark.parametrize(
    ("given", "message"),
    [({"mode": "fast"}, "Unrecognized mode"), ({"options": {"fast": 1}}, "Unexpected optimiz")],
)
def test_a_wrong_mode_or_option_is_an_error(given, message):
    with everywhere(), pytest.raises(RuntimeError, match=message):
        ops_of(backend="fx_fusion", **given)


def test_patch_restores_the_flags():
    before = repr(fx_fusion.config)
    with pytest.raises(KeyError), fx_fusion.config.patch(adaln=False, devices=["cpu"]):
        assert (fx_fusion.config.adaln, fx_fusion.config.devices) == (False, ("cpu",))
        raise KeyError
    assert fx_fusion.config.patch(inplace=False)(lambda: fx_fusion.config.inplace)() is False
    assert repr(fx_fusion.config) == before


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("in_place", False, AttributeError),
        ("enabled", "0", TypeError),
        ("devices", "cuda", ValueError),
        ("devices", ("mps",), ValueError),
    ],
)
def test_a_wrong_flag_is_an_error_and_changes_nothing(name, value, error):
    before = repr(fx_fusion.config)
    with pytest.raises(error, match="expected"):
        setattr(fx_fusion.config, name, value)
    with (
        pytest.raises(error, match="expected"),
        fx_fusion.config.patch(adaln=False, **{name: value}),
    ):
        pass
    assert repr(fx_fusion.config) == before


def test_strict_names_the_site_and_the_reason():
    compiled = torch.compile(norm_rope, backend="fx_fusion")
    x, cos, sin = site_inputs()
    with everywhere(strict=True, training=False):
        assert_close(compiled(x, cos, sin), norm_rope(x, cos, sin))
        with pytest.raises(Exception, match=r"norm_rope at \(top\) \(blocks.py:\d+\): .*backward"):
            compiled(x.requires_grad_(), cos, sin)


def test_strict_spares_what_the_user_turned_off():
    with everywhere(strict=True, norm_rope=False):
        assert ops_of(backend="fx_fusion") == []


@pytest.mark.filterwarnings("ignore:fx_fusion is compiling")
def test_strict_refuses_to_fall_back_to_stock_inductor():
    with fx_fusion.config.patch(strict=True), pytest.raises(Exception, match=r"strict.*\n.*on cpu"):
        ops_of(backend="fx_fusion")


def test_a_compile_logs_one_line(caplog):
    with everywhere(), caplog.at_level(logging.INFO, "fx_fusion"):
        ops_of(backend="fx_fusion", options={PRE: Spy()})  # which keeps the cache out of it
    ours = [record.getMessage() for record in caplog.records if record.name == "fx_fusion"]
    assert ours == ["fused 1 of 1 sites (1 norm_rope)"]


def targets_on_fake_cuda():
    """What is left of a site after our passes. No GPU is needed."""
    targets = []

    def note(graph):
        targets.extend(str(node.target) for node in graph.nodes)

    def backend(module, inputs):
        options = fx_fusion.options() | {POST: note, "joint_graph_constant_folding": False}
        dry_run.run_passes_only(module, inputs, options)
        return module

    torch._dynamo.reset()
    with FakeTensorMode():
        x = torch.empty(BATCH, TOKENS, HEADS, HEAD, device="cuda")
        torch.compile(norm_rope, backend=backend)(x, torch.empty_like(x), torch.empty_like(x))
    return targets


def _no_bindings():
    raise ModuleNotFoundError("No module named 'cuda'")


@pytest.mark.skipif(torch.version.cuda is None, reason="fake CUDA tensors need a CUDA build")
@pytest.mark.parametrize("fault", [None, "ROCm", "without CUDA", "NVRTC could not be loaded"])
def test_one_warning_where_the_kernels_cannot_run(fault, monkeypatch):
    with monkeypatch.context() as broken:
        if fault == "ROCm":
            broken.setattr(torch.version, "hip", "7.0")
        elif fault == "without CUDA":
            broken.setattr(torch.version, "cuda", None)
        elif fault:
            broken.setattr(nvrtc, "_bindings", _no_bindings)
        reason = nvrtc.why_unavailable.__wrapped__()
    monkeypatch.setattr(nvrtc, "why_unavailable", lambda: reason)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        targets = targets_on_fake_cuda() + targets_on_fake_cuda()
    messages = [str(each.message) for each in caught if "fx_fusion" in str(each.message)]
    assert ("fx_fusion.norm_rope.default" in targets) == (fault is None)
    assert [fault in message for message in messages] == ([True] if fault else [])


@pytest.mark.skipif(torch.cuda.is_available(), reason="beside a GPU, a CPU graph is no surprise")
def test_one_warning_on_the_cpu():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ops_of(backend="fx_fusion") == ops_of(backend="fx_fusion", dynamic=False) == []
    assert [str(each.message) for each in caught if "fx_fusion" in str(each.message)] == [
        "fx_fusion is compiling with stock Inductor: the tensors are on cpu, and "
        "fx_fusion.config.devices is ('cuda',)"
    ]
