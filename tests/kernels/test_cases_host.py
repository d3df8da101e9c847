"""The small cases on the kernels' own source, built for the host."""

import pytest
from host_rig import Rig
from op_cases import CASES, launches_for
from workspace import Workspace

pytestmark = pytest.mark.torch_independent


@pytest.fixture(scope="module")
def rig(request, tmp_path_factory):
    """Holds only the kernels of the selected tests, so that `-k` is quick."""
    tests = [item for item in request.session.items if item.path == request.path]
    names = [item.callspec.params["name"] for item in tests]
    return Rig(tmp_path_factory.mktemp("rig"), launches_for(names))


@pytest.mark.parametrize("name", CASES)
def test_kernel_source(rig, name):
    with rig.running():
        CASES[name](Workspace("cpu"))
