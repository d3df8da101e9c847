"""Small, awkward calls of `fx_fusion.ops.norm_rope` and its in-place forms."""

from functools import partial

import torch
from float64_formulas import cat, exact, normalised, per_channel, rotated
from torch import bfloat16, complex64, complex128, float16, float32, float64

from fx_fusion import ops

EPS = 1e-2  # large enough that leaving it out would show in bf16


def run(
    space,
    *,
    dtype=bfloat16,
    batch=2,
    tokens=(5,),  # of each stream
    heads=(3,),  # of Q, and of K if there is one
    width=64,
    norm="head",
    weight="D",
    weight_dtype=None,
    table="S",  # its leading dimensions: S, BS, 1S, BSH or 1SH
    table_dtype=float32,
    half_width=False,
    interleaved=True,
    rotary=None,
    one_buffer=False,  # whether a boundary parts the streams
    packed=False,
    layout="bshd",
    in_place=False,
    lay=None,  # the memory layout of x, weight, cos and sin
    fill=None,
):
    lay = {"x": "ringed" if in_place else "dense", **(lay or {})}
    total, in_place = sum(tokens), in_place or packed

    def swap(tensor):
        return tensor.transpose(1, 2) if layout == "bhsd" and tensor.dim() == 4 else tensor

    def random(name, shape, dtype):
        shape = swap(torch.empty(shape, device="meta")).shape
        return swap(space.random(shape, dtype, lay.get(name, "dense")))

    if packed:
        qkv = random("x", (batch, total, (heads[0] + 2 * heads[1]) * width), dtype)
        parts = qkv.unflatten(2, (-1, width)).split([*heads, heads[1]], 2)
        lanes = [[part] for part in parts[:2]]
    else:
        lengths = [total] if one_buffer else tokens
        lanes = [[random("x", (batch, n, h, width), dtype) for n in lengths] for h in heads]
    for x in (x for lane in lanes for x in lane if fill):
        fill(x)

    options = {"norm": norm, "eps": EPS, "interleaved": interleaved, "rotary_dim": rotary}
    if one_buffer:
        options["boundary"] = tokens[0]
    if table:
        sizes = {"1": 1, "B": batch, "S": total, "H": heads[0]}
        halved = half_width or table_dtype.is_complex
        shape = (*(sizes[letter] for letter in table), (rotary or width) // (1 + halved))
        if table_dtype.is_complex:
            turns = random("cos", shape, table_dtype)
            cos, sin, options["rope"] = turns.real, turns.imag, swap(turns)
        else:
            cos, sin = random("cos", shape, table_dtype), random("sin", shape, table_dtype)
            options["rope"] = swap(cos), swap(sin)
        cos, sin = (per_channel(t, interleaved) if halved else t for t in (cos, sin))
        cos, sin = (t if "H" in table else t.unsqueeze(-2) for t in (cos, sin))

    wanted = []
    for name, lane, count in zip("qk", lanes, heads, strict=False):
        x = cat([exact(stream) for stream in lane], 1)
        if norm:
            x = normalised(x, "rms", EPS, (-1,) if norm == "head" else (-2, -1))
        if norm and weight:
            shape = {"D": (width,), "H,D": (count, width), "HD": (count * width,)}[weight]
            weights = [random("weight", shape, weight_dtype or dtype) for _ in tokens]
            options[f"{name}_weight"] = weights if len(tokens) > 1 else weights[0]
            streams = zip(weights, tokens, strict=True)
            x = x * torch.cat([w.reshape(-1, width).expand(n, -1, -1) for w, n in streams])
        wanted.append(rotated(x, cos, sin, interleaved) if table else x)

    given = [[swap(x) for x in lane] if len(lane) > 1 else swap(lane[0]) for lane in lanes]
    space.remember()
    if packed:
        ops.packed_norm_rope_(qkv, q_heads=heads[0], k_heads=heads[1], **options)
    elif in_place:
        ops.norm_rope_(*given, layout=layout, **options)
    else:
        results = ops.norm_rope(*given, layout=layout, **options)
        results = results if len(heads) > 1 else [results]
        assert all(result.is_contiguous() for result in results)
    results = [torch.cat(lane, 1) for lane in lanes] if in_place else map(swap, results)
    for got, want in zip(results, wanted, strict=True):
        space.assert_result(got, want, dtype)
    space.assert_untouched(but=[x for lane in lanes for x in lane if in_place])


def case(**options):
    return partial(run, **options)


def in_turn(*cases):
    """Calls that differ only in what a cached plan or kernel could overlook."""

    def run_all(space):
        for each in cases:
            each(space)

    return run_all


def near(level):
    return lambda x: x.copy_((x.float() * level / 100 + level).clamp(max=65504))


def non_finite(x):
    x[0, 0, ..., 0, 1], x[0, 1, ..., 1, 2], x[1, 2, ..., -1, -1] = torch.nan, torch.inf, -torch.inf
    x[1, 0] = 0


ACROSS = {"norm": "across_heads", "weight": "HD"}
HALVES = {"interleaved": False}

CASES = {
    # Call shapes
    "packed": case(packed=True, heads=(4, 4), width=128),
    "packed_fewer_k_heads": case(packed=True, heads=(6, 2), **HALVES),
    "packed_across_heads": case(packed=True, heads=(5, 5), table="BSH", **ACROSS, **HALVES),
    "packed_two_streams": case(packed=True, heads=(2, 1), tokens=(2, 5), one_buffer=True),
    "q_and_k": case(heads=(7, 1), width=128, dtype=float16, **HALVES),
    "q_and_k_across_unequal_heads": case(heads=(12, 2), width=128, in_place=True, **ACROSS),
    "norm_only": case(table=None, width=256),
    "norm_only_across_heads": case(table=None, heads=(32,), in_place=True, **ACROSS),
    "rope_only": case(norm=None, dtype=float32, in_place=True),
    "rope_only_halves": case(norm=None, width=256, table_dtype=bfloat16, **HALVES),
    "no_weight": case(weight=None, dtype=float32, width=256, **HALVES),
    "no_weight_across_heads": case(norm="across_heads", weight=None, heads=(2,), dtype=float16),
    "weight_for_each_head": case(weight="H,D", heads=(5,), weight_dtype=float32),
    "across_heads_shared_weight": case(norm="across_heads", heads=(7,), width=40),
    "across_40_heads": case(heads=(40,), width=128, tokens=(2,), table="1S", **ACROSS),
    "across_32768_channels": case(heads=(128,), width=256, batch=1, tokens=(2,), **ACROSS),
    "across_wide_heads": case(heads=(3,), width=1040, tokens=(2,), dtype=float32, **ACROSS),
    "across_many_tiny_heads": case(heads=(67,), width=6, in_place=True, **ACROSS, **HALVES),
    "bhsd": case(layout="bhsd", heads=(4, 2), table="BS", **HALVES),
    "bhsd_in_place": case(layout="bhsd", table="BSH", in_place=True),
    "one_token": case(batch=1, tokens=(1,), heads=(1,)),
    # Two streams
    "streams_joined": case(tokens=(3, 6), heads=(2, 2), width=128),
    "streams_joined_bhsd": case(tokens=(1, 4), layout="bhsd", table="BS", **HALVES),
    "streams_by_boundary": case(tokens=(4, 3), one_buffer=True),
    "streams_in_place": case(tokens=(4, 3), in_place=True),
    "streams_over_several_rounds": case(
        batch=1, tokens=(37, 2203), heads=(1,), width=256, norm=None, table_dtype=float16
    ),
    # Tables
    "table_batch_1_then_2": in_turn(case(table="1S"), case(table="BS")),
    "table_for_each_head": case(table="1SH", heads=(5,), table_dtype=bfloat16),
    "table_half_width": case(half_width=True, table_dtype=float16),
    "table_half_width_halves": case(half_width=True, table="BSH", width=128, **HALVES),
    "table_complex": case(table_dtype=complex64, width=128),
    "table_complex128_halves": case(table_dtype=complex128, dtype=float32, **HALVES),
    "table_float64": case(table_dtype=float64, weight_dtype=float64),
    "table_transposed": case(table="BS", lay={"cos": "transposed", "sin": "stepped"}),
    "table_stepped_halves": case(lay={"cos": "stepped", "sin": "odd_rows"}, **HALVES),
    # Partial rotary
    "rotary_64_of_128": case(width=128, rotary=64, in_place=True),
    "rotary_64_of_128_halves": case(width=128, rotary=64, in_place=True, **HALVES),
    "rotary_32_of_80_halves": case(width=80, rotary=32, half_width=True, **HALVES),
    "rotary_6_of_64": case(rotary=6, dtype=float32),
    "rotary_2_of_10_halves": case(width=10, rotary=2, **ACROSS, **HALVES),
    # Odd heads
    **{
        f"head_{width}_{'interleaved' if interleaved else 'halves'}": case(
            width=width, interleaved=interleaved, in_place=True, tokens=(3,)
        )
        for width in (2, 6, 40, 72, 96, 112, 120, 510, 512)
        for interleaved in (True, False)
    },
    # Three rows to a warp, over several blocks, the last of them not full.
    "head_80_many_blocks": case(width=80, heads=(7, 3), tokens=(23,), in_place=True),
    "head_7_norm_only": case(width=7, table=None, in_place=True),
    "head_4100": case(width=4100, tokens=(2,), in_place=True, **HALVES),
    # Alignment and strides
    **{
        f"misaligned_{name}": in_turn(case(), case(lay={name: "shifted"}))
        for name in ("x", "weight", "cos", "sin")
    },
    "misaligned_x_in_place": in_turn(
        *(case(in_place=True, lay={"x": lay}) for lay in ("dense", "shifted_by_4", "shifted_by_2"))
    ),
    "odd_row_stride": case(in_place=True, lay={"x": "odd_rows"}, **HALVES),
    "transposed_x": case(in_place=True, lay={"x": "transposed", "weight": "stepped"}),
    "stepped_x": case(in_place=True, dtype=float32, lay={"x": "stepped"}, **HALVES),
    # Empty input
    "no_tokens": in_turn(case(tokens=(0,)), case(tokens=(0,), in_place=True)),
    "no_batch": case(batch=0, heads=(3, 3)),
    "no_text": case(tokens=(0, 5)),
    "no_image": case(tokens=(5, 0), one_buffer=True, in_place=True),
    # Range
    "fp16_near_300": case(dtype=float16, fill=near(300)),
    "fp16_near_60000": case(dtype=float16, fill=near(60000)),
    "fp16_overflows": case(dtype=float16, norm=None, fill=near(60000)),
    "non_finite": case(fill=non_finite),
    "non_finite_past_the_rotary_part": case(norm=None, rotary=32, fill=non_finite, **HALVES),
    "non_finite_across_heads": case(dtype=float16, fill=non_finite, **ACROSS),
}
