"""The small cases on the kernels' own source, built for the host."""

from pathlib import Path

import pytest
from filelock import FileLock
from host_rig import Rig
from op_cases import CASES, launches_for
from workspace import Workspace

pytestmark = pytest.mark.torch_independent


@pytest.fixture(scope="session")
def rig(request, tmp_path_factory, worker_id):
    """Holds only the selected tests' kernels, so that `-k` is quick. Workers share a build."""
    tests = [item for item in request.session.items if item.path == Path(__file__)]
    launches = launches_for([item.callspec.params["name"] for item in tests])
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "rig_of_cases"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        return Rig(folder, launches)


@pytest.mark.parametrize("name", CASES)
def test_kernel_source(rig, name):
    with rig.running():
        CASES[name](Workspace("cpu"))
