"""Powers of two, 4-bit codes and swizzled scales, in each body that has a sink."""

import eager_quantisers as eager
from cases_forms import modulation
from cases_sinks import maker, plain, run_activation, run_adaln
from torch import bfloat16, float16, float32

from fx_fusion._forms.common import Norm
from fx_fusion._fusions.activation.form import Columns
from fx_fusion._fusions.adaln.form import AdaLN, Rows


def gelu_beside_attention(quantiser):
    def run(space):
        new = maker(space)
        pieces = Columns(new(1, 3, 3072)), Columns(new(1, 3, 12288), "gelu_tanh")
        run_activation(space, pieces, quantiser)

    return run


def two_streams(quantiser, *outer, tokens=(3, 4), width=3072):
    def run(space):
        new, norm = maker(space), Norm("layer", 1e-6)
        pieces = (Rows(new(*outer, n, width), norm, (modulation(new, width),)) for n in tokens)
        run_adaln(space, AdaLN(tuple(pieces), (bfloat16,)), quantiser)

    return run


CASES = {
    "powers_of_two": plain(eager.powers_of_two(), 288, finite=True),
    "four_bits": plain(eager.four_bits(), 272, finite=True),
    "four_bits_of_float32": plain(eager.four_bits(first_is_high=True), 48, float32, finite=True),
    "four_bits_of_one_block": plain(eager.four_bits(), 16, float16, finite=True),
    "wide_powers_of_two": gelu_beside_attention(eager.powers_of_two()),
    "wide_four_bits": gelu_beside_attention(eager.four_bits()),
    "streams_in_powers_of_two": two_streams(eager.powers_of_two(), 2),
    "streams_in_four_bits": two_streams(eager.four_bits()),
    "streams_over_several_tiles": two_streams(eager.four_bits(), 2, 3, tokens=(9, 40), width=80),
}
