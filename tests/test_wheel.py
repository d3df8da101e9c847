"""The wheel holds the whole package, and works with no checkout in sight."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fx_fusion import _sources

CHECKOUT = Path(__file__).parent.parent
FOLDERS = {"fx_fusion": "fx_fusion", "patterns": "fx_fusion/patterns", "csrc": "fx_fusion/csrc"}
LINKS = ("patterns", "csrc")

USE = """
import sys
from importlib.metadata import distribution
from pathlib import Path

import torch
from torch._inductor.utils import run_and_get_code

def block(x, scale, shift):
    return torch.nn.functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift

assert "fx_fusion" not in sys.modules
compiled = torch.compile(block, backend="fx_fusion")  # found by its entry point

import fx_fusion
from fx_fusion._runtime import nvrtc

fx_fusion.config.devices = ("cpu",)
args = torch.randn(2, 6, 32), torch.randn(2, 1, 32), torch.randn(2, 1, 32)
got, (code,) = run_and_get_code(compiled, *args)
assert "torch.ops.fx_fusion.adaln" in code
torch.testing.assert_close(got, block(*args))

# An editable install would quietly supply whatever the wheel lacks.
modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "fx_fusion"]
places = [nvrtc.INCLUDE_DIR / "bodies/adaln.cuh", distribution("fx_fusion").locate_file("")]
places += [Path(module.__file__) for module in modules]
for place in places:
    assert place.exists() and place.resolve().is_relative_to(sys.argv[1]), place
"""

USE_EDITABLE = """
import site
import sys

sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in each.__module__]
for name in [name for name in sys.modules if name.startswith("__editable__")]:
    del sys.modules[name]
sys.path.insert(0, sys.argv[1])
site.addsitedir(sys.argv[1])

from fx_fusion import _sources
from fx_fusion._runtime import nvrtc
from fx_fusion.patterns.graph import nodes

print(nodes.__file__, nvrtc.INCLUDE_DIR, _sources.digest(), sep="\\n")
"""


def python(*args, **options):
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(command, *args):
    python("-m", "pip", command, "--no-index", "--no-deps", "--no-cache-dir", *args)


def checkout(source, has_links):
    """A copy, as setuptools would add whatever an earlier build left in the real one."""
    pytest.importorskip("setuptools", minversion="77")  # as in [build-system]
    ignore = shutil.ignore_patterns("__pycache__", *LINKS)
    for folder in FOLDERS:
        shutil.copytree(CHECKOUT / folder, source / folder, ignore=ignore)
    for name in LINKS:
        link = source / "fx_fusion" / name
        # The second is what git does with core.symlinks=false.
        (link.symlink_to if has_links else link.write_text)(f"../{name}")
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / file, source)
    return source


@pytest.fixture(scope="module", params=["no links", pytest.param("links", marks=pytest.mark.slow)])
def wheel(request, tmp_path_factory):
    source = checkout(tmp_path_factory.mktemp("source"), request.param == "links")
    built = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-build-isolation", "--wheel-dir", built, source)
    shutil.rmtree(source)
    (wheel,) = built.iterdir()
    return wheel


def files_in(folder):
    """The symlinks to the other folders are not followed."""
    for parent, _, names in os.walk(folder):
        if Path(parent).name != "__pycache__":
            files = (Path(parent, name) for name in names if name not in LINKS)
            yield from (file.relative_to(folder).as_posix() for file in files)


def test_it_is_pure_python_and_holds_every_source_and_header(wheel):
    wanted = {
        f"{installed}/{file}"
        for folder, installed in FOLDERS.items()
        for file in files_in(CHECKOUT / folder)
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted
    assert wheel.name.endswith("-py3-none-any.whl")


@pytest.mark.parametrize("wheel", ["no links"], indirect=True)
def test_it_fuses_once_installed(wheel, tmp_path):
    site = tmp_path.resolve() / "site"
    pip("install", "--target", site, wheel)
    python("-c", USE, site, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})


@pytest.mark.slow
def test_an_editable_install_needs_no_links(tmp_path):
    source, site = checkout(tmp_path.resolve() / "source", has_links=False), tmp_path / "site"
    pip("install", "--no-build-isolation", "--target", site, "--editable", source)
    found = python("-c", USE_EDITABLE, site, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""})
    places = [source / "patterns/graph/nodes.py", source / "csrc"]
    assert found.splitlines() == [*map(str, places), _sources.digest()]
