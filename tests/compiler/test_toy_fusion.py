"""A fusion with a kernel and a backward is added to a copy of the package by new files alone."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import DEVICES

TESTS = Path(__file__).parent.parent
TOY = TESTS / "toy_fusion"
FILES = sorted(x.relative_to(TOY) for x in TOY.rglob("*") if x.suffix in (".py", ".cuh"))


def test_the_manual_lists_exactly_its_files():
    manual = (TESTS.parent / "docs" / "architecture.md").read_text()
    section = manual.partition("## Adding a fusion")[2].partition("\n## ")[0]
    listed = re.findall(r"^\| `([^`]+)`", section, re.MULTILINE)
    assert sorted(Path(each.replace("<name>", "squared_relu")) for each in listed) == FILES


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_found_reported_put_in_place_and_trained(device, tmp_path):
    package = shutil.copytree(TESTS.parent / "fx_fusion", tmp_path / "fx_fusion")
    for file in FILES:
        place = (tmp_path if file.parts[0] == "fx_fusion" else package) / file
        assert not place.exists()
        place.parent.mkdir(exist_ok=True)
        shutil.copy(TOY / file, place)
    folders = tmp_path, TESTS, TESTS / "kernels", TESTS / "training", os.getenv("PYTHONPATH", "")
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("with_toy_fusion.py"), device],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
