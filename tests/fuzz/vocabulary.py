"""The names that a random program may use. To paste one into a test, import them from here."""

import torch
import torch.nn.functional as F
from torch import Tensor

bf16, f16, f32, f64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
i16, i32, i64 = torch.int16, torch.int32, torch.int64
e4m3, i8 = torch.float8_e4m3fn, torch.int8


class Draw:
    """Makes a program's inputs, with the same values on every device."""

    def __init__(self, seed=0, device="cpu"):
        self._generator, self._device = torch.Generator().manual_seed(seed), device

    def __call__(self, shape, dtype=f32, *, order=None, offset=0, mean=0, std=1, grad=False):
        """`order` lists the dimensions from the outermost in memory."""
        values = mean + std * torch.randn(shape, generator=self._generator)
        order = order or tuple(range(len(shape)))
        strides = torch.empty_permuted(shape, order, device="meta").stride()
        storage = torch.zeros(offset + values.numel(), dtype=dtype, device=self._device)
        tensor = storage.new_empty(0).set_(storage.untyped_storage(), offset, shape, strides)
        return tensor.copy_(values if dtype.is_floating_point else 2 * values).requires_grad_(grad)

    def indices(self, size, count):
        """No two are equal, so the order of the writes through them cannot matter."""
        return torch.randperm(size, generator=self._generator)[:count].to(self._device)

    def mask(self, size, kept):
        return self.indices(size, size) < kept

    def flag(self, value):
        return torch.tensor(value, device=self._device)


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:], eps=1e-3)


def rope_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rope_pairs(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-odd, even], -1).flatten(-2) * sin


def rope_complex(x, table):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.view_as_complex(table)).flatten(-2).to(x.dtype)


def quantised(x, dtype, dims):
    """Codes and scales. The floor keeps a row of rounding errors from filling the range."""
    most = 127 if dtype == i8 else 448
    scale = x.detach().abs().amax(dims, keepdim=True).clamp_min(2).float() / most
    codes = (x.detach().float() / scale).clamp(-most, most)
    return (codes.round() if dtype == i8 else codes).to(dtype), scale


def under_autocast(dtype, x, compute):
    with torch.autocast(x.device.type, dtype):
        return compute()


def detached(x):
    return x.detach()


def without_gradients(x):
    with torch.no_grad():
        return x.clone()


class _HalveGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def halve_gradient(x):
    return _HalveGradient.apply(x)


def attend(q, k, v):
    """Of `[batch, tokens, heads, channels]`. A soft softmax does not magnify roundings."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, scale=1 / 32).transpose(1, 2)


def cond(flag, if_true, if_false, x):
    """`torch.cond`, which outside a compiled function would compile one of its own."""
    if torch.compiler.is_compiling():
        return torch.cond(flag, if_true, if_false, (x,))
    first, second = if_true(x), if_false(x)
    if (first.dtype, first.shape, first.stride()) != (second.dtype, second.shape, second.stride()):
        raise ValueError("the branches have different layouts")
    return torch.where(flag, first, second)  # which needs a gradient if either does


def _outermost_first(x):
    return x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))


def _read_in_memory_order(x: Tensor) -> Tensor:
    return _read_by_index(_outermost_first(x)).view(x.shape)


def _read_by_index(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _write_in_memory_order(x: Tensor) -> None:
    _write_by_index(_outermost_first(x))


def _write_by_index(x: Tensor) -> None:
    x.add_((torch.arange(x.numel(), device=x.device) % 5).view(x.shape))


_LIBRARY = torch.library.Library("fuzz", "DEF")


def _define(name, tag, read, write):
    """Defines `fuzz::name`, which returns a new tensor, and `fuzz::name_`, which mutates."""
    tags = (tag,) if tag else ()
    _LIBRARY.define(f"{name}(Tensor x) -> Tensor", tags=tags)
    _LIBRARY.define(f"{name}_(Tensor(a!) x) -> ()", tags=tags)
    _LIBRARY.impl(name, read, "CompositeExplicitAutograd")
    _LIBRARY.impl(f"{name}_", write, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fuzz::{name}", lambda x: x.new_empty(x.shape), lib=_LIBRARY)
    torch.library.register_fake(f"fuzz::{name}_", lambda x: None, lib=_LIBRARY)
    return name


# Each op depends on its input's strides as far as its tag allows.
_BY_MEMORY = _read_in_memory_order, _write_in_memory_order
CUSTOM_OPS = (
    _define("untagged", None, *_BY_MEMORY),
    _define("paged_attention", None, *_BY_MEMORY),
    _define("flash_attn", torch.Tag.needs_exact_strides, *_BY_MEMORY),
    _define("exact", torch.Tag.needs_exact_strides, *_BY_MEMORY),
    _define("fixed_order", torch.Tag.needs_fixed_stride_order, *_BY_MEMORY),
    _define("contiguous", torch.Tag.needs_contiguous_strides, *_BY_MEMORY),
    _define("flexible", torch.Tag.flexible_layout, _read_by_index, _write_by_index),
)
