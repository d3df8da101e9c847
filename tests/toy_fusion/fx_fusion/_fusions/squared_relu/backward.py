"""`fx_fusion::squared_relu_backward`, and the gradient that calls it."""

from fx_fusion._autograd.family import TOKENS_SECOND, BackwardFamily, Speller, runs_in
from fx_fusion._autograd.formula import Formula
from fx_fusion._fusions.squared_relu.form import SquareBackward, SquaredReluBackward
from fx_fusion._fusions.squared_relu.op import SquaredReluFamily
from fx_fusion._library.checks import require
from fx_fusion._runtime.program import template
from fx_fusion._runtime.tiling import Work, tile, widest_vector


class SquaredReluBackwardFamily(BackwardFamily):
    name = "squared_relu_backward"
    form_type = SquaredReluBackward

    def check_piece(self, piece):
        require(len(piece.x.shape) == 3, piece.x.name, "3 dimensions", list(piece.x.shape))

    def reference_of(self, piece):
        return {piece.x_gradient: 2 * piece.gradient.float() * piece.x.float().relu()}

    def add_tasks(self, program, form, outputs):
        results = [whole.permute(TOKENS_SECOND) for (whole,) in outputs]
        for piece in form.pieces:
            batch, tokens, width = piece.x.shape
            vector = widest_vector(piece.x.dtype.itemsize, width)
            rows = batch, runs_in(tokens, form.run), 1
            (tiling,) = tile([Work(rows, width, vector, chunks=2, items=1)])
            spell = Speller(program, tiling, results)
            run = spell.run(tokens, form.run)
            inputs = (
                program.activation(x.permute(TOKENS_SECOND)) for x in (piece.gradient, piece.x)
            )
            parts = spell.tile, run, *inputs, spell.gradient(piece.x_gradient)
            program.add_task(template("SquaredReluBackward", *parts), tiling)


class SquaredReluFormula(Formula):
    name = SquaredReluFamily.name

    def inputs_of_results(self, form):
        return [form]

    def beyond_the_kernel(self, form):
        return ()  # the kernel gives every gradient

    def reads(self, form):
        return [form.x]

    def pieces(self, form, saved, incoming, ask):
        yield SquareBackward(incoming[0], ask.of_tensors(form.x.shape, form.x), form.x)


functional = SquaredReluBackwardFamily().define_op(in_place=False)
SquaredReluFormula().register()
