"""Small, awkward calls of `fx_fusion.ops.adaln` and `adaln_`."""

from functools import partial

from cases_norm_rope import EPS, in_turn, near, non_finite
from float64_formulas import exact, normalised
from torch import bfloat16, float16, float32, float64

from fx_fusion import ops


def run(
    space,
    *,
    dtype=bfloat16,
    rows=(2, 3),
    width=72,
    given="scale shift",  # the optional tensors
    per=(2, 1),  # the leading sizes of scale, shift and gate
    chunked=False,  # whether those are parts of one projection
    table=False,  # whether each is the sum of a table row and an embedding
    norm="layer",
    sandwich=False,
    clamp=None,
    dtypes=None,  # of the tensors that differ from x, and of the result as "out"
    in_place=False,
    lay=None,
    fill=None,
):
    lay, dtypes = {"x": "ringed" if in_place else "dense", **(lay or {})}, dtypes or {}

    def random(name, *shape):
        return space.random((*shape, width), dtypes.get(name, dtype), lay.get(name, "dense"))

    x, tensors, values = random("x", *rows), {}, {}
    chunks = iter(random("projection", *per, 6).unbind(-2))
    for name in given.split():
        if name == "residual":
            terms = [random(name, *rows)]
        elif name.endswith(("weight", "bias")):
            terms = [random(name)]
        else:
            terms = [random("table")] * table + [next(chunks) if chunked else random(name, *per)]
        tensors[name] = terms[0] if len(terms) == 1 else terms
    for each in (x, tensors.get("residual")):
        if fill and each is not None:
            fill(each)
    for name, terms in tensors.items():
        values[name] = exact(terms[0]) + terms[1] if isinstance(terms, list) else exact(terms)

    total = exact(x)
    if "residual" in values:
        if sandwich:
            total = normalised(total, norm, EPS) * values.get("sandwich_weight", 1)
        if "gate" in values:
            total = total * (values["gate"].tanh() if sandwich else values["gate"])
        total = total + values["residual"]
        total = total if clamp is None else total.clamp(-clamp, clamp)

    prefixes = [""]
    if "second_scale" in tensors:
        tensors["second"] = tensors.pop("second_scale"), tensors.pop("second_shift", None)
        prefixes.append("second_")
    space.remember()
    results = (ops.adaln_ if in_place else ops.adaln)(
        x, norm=norm, eps=EPS, sandwich=sandwich, clamp=clamp, dtype=dtypes.get("out"), **tensors
    )
    results = list(results) if isinstance(results, tuple) else [results]
    assert (results[0] is x) == in_place

    if "residual" in values:
        space.assert_result(results[0], total, tensors["residual"].dtype)
        total = exact(results.pop(0))  # the norm reads the sum as it was stored
    normal = normalised(total, norm, EPS) * values.get("weight", 1) + values.get("bias", 0)
    for prefix, got in zip(prefixes, results, strict=True):
        scale, shift = values.get(f"{prefix}scale", exact(0)), values.get(f"{prefix}shift", 0)
        space.assert_result(got, normal * (scale + 1) + shift, dtypes.get("out", dtype))
    space.assert_untouched(but=[x] * in_place)


def case(**options):
    return partial(run, **options)


GATED = "residual gate scale shift"
SANDWICH = {"given": "residual gate sandwich_weight weight scale", "sandwich": True}
FULL_PRECISION = dict.fromkeys(("table", "projection", "weight", "bias"), float32)

CASES = {
    # Norms and modulations
    "plain": case(width=3072, chunked=True),
    "rms_with_weight": case(norm="rms", given="weight scale shift", dtype=float16),
    "affine": case(given="weight bias scale shift", dtype=float32, width=1152),
    "norm_alone": case(given="", in_place=True),
    "bias_alone": case(given="bias"),
    "scale_alone": case(given="scale", norm="rms"),
    "shift_alone": case(given="shift"),
    "two_modulations": case(given="scale shift second_scale second_shift", chunked=True),
    "two_modulations_in_place": case(given="scale shift second_scale", in_place=True, width=520),
    "per_token": case(per=(2, 3), chunked=True, width=1536),
    "per_frame": case(rows=(2, 3, 5), per=(2, 3, 1), given=GATED),
    "two_dimensions": case(rows=(7,), per=(7,)),
    "table_plus_embedding": case(
        given=GATED, per=(2, 3), table=True, chunked=True, dtypes=FULL_PRECISION, width=1024
    ),
    "batch_1_then_2": in_turn(*(case(given=GATED, per=per) for per in ((1, 1), (2, 1), (1, 3)))),
    # What comes before the norm
    "sum": case(given="residual scale shift"),
    "gated_in_place": case(given=GATED, in_place=True, width=3072, chunked=True),
    "gated_before_affine_norm": case(given="residual gate weight bias", dtypes=FULL_PRECISION),
    "gated_two_modulations": case(given=f"{GATED} second_scale second_shift", in_place=True),
    "sandwich": case(norm="rms", width=3840, **SANDWICH),
    "sandwich_of_layer_norms": case(width=1100, dtype=float32, in_place=True, **SANDWICH),
    "clamp": case(given=GATED, dtype=float16, clamp=65504, fill=near(60000)),
    # Mixed dtypes
    "float32_residual": case(given=GATED, dtypes={"residual": float32, "scale": float64}),
    "float32_to_bfloat16": case(dtype=float32, dtypes={"out": bfloat16, "shift": float16}),
    "norm_reads_the_rounded_sum": case(given=GATED, dtypes={"out": float32}),
    # Widths
    **{
        f"width_{width}": case(width=width, in_place=True, rows=(1, 3), per=(1, 1))
        for width in (1, 2, 3, 8, 31, 33, 100, 257, 264, 1000, 2056, 5120, 8191, 16384, 32768)
    },
    "short_rows_many_blocks": case(
        given=GATED, rows=(2, 37), per=(2, 37), in_place=True, width=200
    ),
    "width_16384_float32": case(width=16384, dtype=float32, given=GATED, rows=(2, 1)),
    # Alignment and strides
    **{
        f"misaligned_{name}": in_turn(
            case(given=f"{GATED} weight"), case(given=f"{GATED} weight", lay={name: "shifted"})
        )
        for name in ("x", "residual", "gate", "scale", "shift", "weight")
    },
    "odd_row_strides": case(in_place=True, lay={"x": "odd_rows", "scale": "odd_rows"}),
    "transposed": case(
        given=GATED,
        per=(2, 3),
        in_place=True,
        lay={"x": "transposed", "residual": "stepped", "gate": "transposed", "shift": "stepped"},
    ),
    # Empty input
    "no_tokens": in_turn(case(rows=(2, 0)), case(rows=(2, 0), given=GATED, in_place=True)),
    "no_batch": case(rows=(0, 3), per=(0, 1)),
    # Range
    "large_mean": case(dtype=float32, width=1152, fill=lambda x: x.add_(3000)),
    "fp16_near_300": case(dtype=float16, fill=near(300)),
    "fp16_near_60000": case(dtype=float16, fill=near(60000)),
    "non_finite": case(rows=(2, 3, 2), per=(2, 1, 1), fill=non_finite),
    "non_finite_clamped": case(
        rows=(2, 3, 2), per=(2, 1, 1), given=GATED, dtype=float16, clamp=65504, fill=non_finite
    ),
}
