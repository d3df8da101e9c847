"""The small cases on a GPU. This is the file to run under compute-sanitizer:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --report-api-errors no \
    python -m pytest tests/kernels/test_cases_gpu.py
"""

import pytest
from op_cases import CASES
from workspace import Workspace

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", CASES)
def test_kernel(name):
    CASES[name](Workspace("cuda"))
