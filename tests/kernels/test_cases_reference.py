"""The ops' CPU implementation, which is also their specification, against float64."""

import pytest
from op_cases import CASES
from workspace import Workspace


@pytest.mark.parametrize("name", CASES)
def test_reference(name):
    CASES[name](Workspace("cpu"))
