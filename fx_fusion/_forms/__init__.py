"""The normal forms: the maths of a site as plain data.

Each form is generic in what stands for a tensor. The recogniser fills it with elements of graph
nodes, the rewrite with view nodes, and an op with real tensors. Every operand broadcasts against
the form's `x`.

Exported programs store these class and field names. Add fields with defaults; never rename one.
"""

from fx_fusion._forms.activation import Activation, Columns, Function
from fx_fusion._forms.adaln import AdaLN, Addend, Modulation, Residual, Rows
from fx_fusion._forms.backward import (
    ActivationBackward,
    AdaLNBackward,
    BranchBackward,
    ColumnsBackward,
    Gelu,
    Gradient,
    HeadsBackward,
    ModulationBackward,
    NormBackward,
    NormRopeBackward,
    RowsBackward,
    Runs,
    SumRuns,
    gradients_of,
    map_gradients,
)
from fx_fusion._forms.common import Choice, Coefficient, Norm, NormKind, Source
from fx_fusion._forms.form import (
    ACTIVATION_DTYPES,
    OPERAND_DTYPES,
    Field,
    Form,
    Input,
    Role,
    T,
    map_tensors,
    tensors_of,
)
from fx_fusion._forms.norm_rope import Heads, Joined, NormRope, Rotation
from fx_fusion._forms.sink import (
    CODE_DTYPES,
    GROUPS,
    SATURATING_DTYPES,
    Codes,
    Operation,
    Scale,
    Sink,
    Stored,
    outputs_of,
    range_of,
)

__all__ = [
    "ACTIVATION_DTYPES",
    "CODE_DTYPES",
    "GROUPS",
    "OPERAND_DTYPES",
    "SATURATING_DTYPES",
    "Activation",
    "ActivationBackward",
    "AdaLN",
    "AdaLNBackward",
    "Addend",
    "BranchBackward",
    "Choice",
    "Codes",
    "Coefficient",
    "Columns",
    "ColumnsBackward",
    "Field",
    "Form",
    "Function",
    "Gelu",
    "Gradient",
    "Heads",
    "HeadsBackward",
    "Input",
    "Joined",
    "Modulation",
    "ModulationBackward",
    "Norm",
    "NormBackward",
    "NormKind",
    "NormRope",
    "NormRopeBackward",
    "Operation",
    "Residual",
    "Role",
    "Rotation",
    "Rows",
    "RowsBackward",
    "Runs",
    "Scale",
    "Sink",
    "Source",
    "Stored",
    "SumRuns",
    "T",
    "gradients_of",
    "map_gradients",
    "map_tensors",
    "outputs_of",
    "range_of",
    "tensors_of",
]  # fmt: skip
