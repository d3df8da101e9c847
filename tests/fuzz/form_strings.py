"""Valid calls of the ops, and random corruptions of their form strings."""

import re

import torch

# Spelt so that it would be harmless C++, and easy to find there.
MARK = "smuggled"

# The op, how many of its tensors are inputs, and the form.
VALID = [
    (
        "norm_rope",
        1,
        "x, w -> NormRope((Joined((Heads(x, Norm('rms', 1e-06, Coefficient((w,)))),), float32),))",
    ),
    (
        "norm_rope",
        2,
        "x, y, eps, cos, sin -> NormRope((Joined((Heads(x), Heads(y, norm=Norm('l2', eps, "
        "across_heads=True, gain=8.0), rotation=Rotation(cos, sin, interleaved=False, "
        "signs=(1, 1, -1, 1)), rotate_first=True)), float32, heads_first=True),))",
    ),
    (
        "norm_rope",
        2,
        "x, y, cos -> NormRope((Joined((Heads(x, None, Rotation(cos, cos, True)),), float32), "
        "Joined((Heads(y, Norm('layer', 0.5)),), float32)))",
    ),
    (
        "adaln",
        1,
        "x, w, b -> AdaLN((Rows(x, Norm('rms', 1e-06), (Modulation(Coefficient((w,), 1.0), "
        "Coefficient((b,))),)),), (float32,))",
    ),
    (
        "adaln",
        1,
        "x, y, w, b, mask -> AdaLN((Rows(x, Norm('layer', 1e-05, weight=Coefficient((w,)), "
        "bias=Coefficient((b,))), (Modulation(scale=Coefficient((w, Choice(mask, w, b)), "
        "constant=1.0)), Modulation()), residual=Residual(y, gates=(Coefficient((b,), "
        "tanh=True),), norm=Norm('rms', 0.0), limit=inf, earlier=(Addend(y, "
        "(Coefficient((w,)),)),))),), (bfloat16, float16), residual_dtype=float32)",
    ),
]

_SHAPES = {"x": (2, 3, 2, 16), "w": (16,), "cos": (3, 1, 8, 2), "eps": (), "mask": (2, 3, 2, 1)}
_SHAPES |= {"y": _SHAPES["x"], "b": _SHAPES["w"], "sin": _SHAPES["cos"]}

_CLASSES = sorted({name for *_, text in VALID for name in re.findall(r"(\w+)\(", text)})
_WORDS = [
    *_SHAPES, *_CLASSES, "float32", "bfloat16", "float64", "int8", "bool", "complex64",
    "None", "True", "False", "0", "1", "-1", "2", "1e39", "1e999", "-0.0", "nan", "inf", "1j",
    "9" * 30, "9" * 5000, "0x" + "f" * 5000, "'rms'", "'l2'", "''", "b'rms'", "...", "()", "[]",
    "{}", "{[]}", "set()", "-x", "-True", "-(1,)", "*x", "**x", "x.T", "x[0]", "1+2j", "lambda: 0",
    MARK, f"'{MARK}'", f"'false /* {MARK} */'", f"'rms, {MARK}'", f"f'{{{MARK}}}'", f"('{MARK}',)",
]  # fmt: skip
_SCRAPS = [*"(),='\\#\n\0 -é\ud7ff", " -> ", "(" * 300, "-" * 5000, f" # {MARK}"]


def tensors_for(text):
    names = text.partition(" -> ")[0].split(", ")
    tensors = [torch.randn(_SHAPES[name]) for name in names]
    return [x > 0 if name == "mask" else x for name, x in zip(names, tensors, strict=True)]


def mutated(rng, text):
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        text = rng.choice(_MUTATIONS)(rng, text)
    return text


def invented(rng, text):
    """A random expression under the names of `text`."""
    return f"{text.partition(' -> ')[0]} -> {_call(rng, depth=3)}"


def _call(rng, depth):
    arguments = ", ".join(_expression(rng, depth - 1) for _ in range(rng.randrange(4)))
    return f"{rng.choice(_CLASSES)}({arguments})"


def _expression(rng, depth=2):
    if depth == 0 or rng.random() < 0.5:
        return rng.choice(_WORDS)
    return rng.choice(["{}", "({},)"]).format(_call(rng, depth))


def _bracketed(text):
    """The span of each call and each tuple."""
    spans, opened = [], []
    for found in re.finditer(r"\w*\(|\)", text[:2000]):
        if found[0] != ")":
            opened.append(found.start())
        elif opened:
            spans.append((opened.pop(), found.end()))
    return spans or [(0, len(text))]


def _replace_a_word(rng, text):
    spans = [found.span() for found in re.finditer(r"'\w*'|-?[\w.]+(-\d+)?", text)]
    start, end = rng.choice(spans or [(0, 0)])
    return text[:start] + rng.choice(_WORDS) + text[end:]


def _replace_a_part(rng, text):
    start, end = rng.choice(_bracketed(text))
    donor = rng.choice(VALID)[-1]
    borrowed = donor[slice(*rng.choice(_bracketed(donor)))]
    twice = f"{text[start:end]}, {text[start:end]}"
    part = rng.choice([borrowed, borrowed, twice, "()", "None", _expression(rng)])
    return text[:start] + part + text[end:]


def _add_an_argument(rng, text):
    end = rng.choice(_bracketed(text))[1] - 1
    return f"{text[:end].rstrip(',')}, {_expression(rng)}{text[end:]}"


def _rename_a_tensor(rng, text):
    name = rng.choice([MARK, MARK, "inf", "float32", "None", f"x /* {MARK} */"])
    return re.sub(rf"\b{rng.choice([*_SHAPES])}\b", name, text)


def _splice_characters(rng, text):
    at = rng.randrange(len(text) + 1)
    return text[:at] + rng.choice(["", *_SCRAPS]) + text[at + rng.choice([0, 1, 1, 8]) :]


_MUTATIONS = [
    _replace_a_word, _replace_a_word, _replace_a_part, _add_an_argument, _rename_a_tensor,
    _splice_characters,
]  # fmt: skip
