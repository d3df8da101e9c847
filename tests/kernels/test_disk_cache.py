"""The cache of compiled kernels never gives a wrong image, and never stops a launch."""

import errno
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fx_fusion._runtime import disk_cache, nvrtc

IMAGE = bytes(range(256)) * 64
SOURCE = 'extern "C" __global__ void kernel(int* out) { *out = 1; }'

# Loads the one module by its path: importing torch eight times would take far longer.
WORKER = """
import runpy, sys
get = runpy.run_path(sys.argv[1])["get"]
print("ready", flush=True)
sys.stdin.read()
for number in range(40):
    image = bytes([number]) * 300_000
    for _ in range(3):
        assert get(str(number), lambda: image) == image
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FX_FUSION_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def must_not_build():
    raise AssertionError("expected a hit")


def test_an_image_is_built_once():
    assert disk_cache.get("key", lambda: IMAGE) == IMAGE
    assert disk_cache.get("key", must_not_build) == IMAGE


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("FX_FUSION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache.directory() == tmp_path / "fx_fusion"


def test_eight_processes_start_together(folder):
    command = [sys.executable, "-c", WORKER, disk_cache.__file__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen(command, **pipes) for _ in range(8)]
    greetings = [worker.stdout.readline() for worker in workers]
    for worker in workers:
        worker.stdin.close()
        worker.stdout.close()
    assert [worker.wait(timeout=120) for worker in workers] == [0] * 8
    assert greetings == [b"ready\n"] * 8
    assert len(list(folder.iterdir())) == 40
    for number in range(40):
        assert disk_cache.get(str(number), must_not_build) == bytes([number]) * 300_000


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[:10],
        lambda b: b[:-1],
        lambda b: b[:-1] + b"?",
        lambda b: b + b"?",
    ],
    ids=["empty", "ten_bytes", "one_byte_short", "one_byte_changed", "one_byte_more"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    disk_cache.get("key", lambda: IMAGE)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.get("key", lambda: b"rebuilt") == b"rebuilt"
    assert disk_cache.get("key", must_not_build) == b"rebuilt"


def test_an_entry_under_another_name_is_not_used(folder):
    disk_cache.get("first", lambda: b"first")
    (first,) = folder.iterdir()
    disk_cache.get("second", lambda: b"second")
    (second,) = set(folder.iterdir()) - {first}
    shutil.copy(first, second)
    assert disk_cache.get("second", lambda: b"rebuilt") == b"rebuilt"


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert disk_cache.get("key", lambda: IMAGE) == IMAGE


# Permissions would not stop root, so the failure is put in by hand.
@pytest.mark.parametrize(("step", "code"), [("write_bytes", errno.EROFS), ("replace", errno.EPERM)])
def test_a_folder_that_cannot_be_written_is_still_read(folder, monkeypatch, step, code):
    def refuse(*args):
        raise OSError(code, "refused")

    disk_cache.get("old", lambda: IMAGE)
    monkeypatch.setattr(Path, step, refuse)
    assert disk_cache.get("old", must_not_build) == IMAGE
    assert disk_cache.get("new", lambda: b"new") == b"new"
    assert len(list(folder.iterdir())) == 1


@pytest.fixture
def compiled(monkeypatch):
    """The targets that NVRTC was really asked for."""
    if reason := nvrtc.why_unavailable():
        pytest.skip(reason)
    targets, compile_source = [], nvrtc.compile_source

    def counting(source, target):
        targets.append(target)
        return compile_source(source, target)

    monkeypatch.setattr(nvrtc, "compile_source", counting)
    yield targets
    nvrtc._sources.cache_clear()


def test_the_key_covers_source_and_architecture(compiled):
    builds = [(SOURCE, 80), (SOURCE, 90), (SOURCE.replace("1", "2"), 90)]
    images = [nvrtc.build(*each) for each in builds]
    assert len(set(images)) == 3
    assert [nvrtc.build(*each) for each in builds] == images
    assert compiled == ["sm_80", "sm_90", "sm_90"]


def test_the_key_covers_the_nvrtc_version(compiled, monkeypatch):
    nvrtc.build(SOURCE, 80)
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    nvrtc.build(SOURCE, 80)
    assert len(compiled) == 2


def test_the_key_covers_the_headers(compiled, monkeypatch, tmp_path):
    monkeypatch.setattr(nvrtc, "INCLUDE_DIR", tmp_path)
    images = set()
    for value in (1, 2):
        (tmp_path / "value.cuh").write_text(f"#define VALUE {value}\n")
        nvrtc._sources.cache_clear()  # as in a new process
        images.add(nvrtc.build('#include "value.cuh"\n' + SOURCE.replace("1", "VALUE"), 80))
    assert len(images) == 2


def test_a_failed_compilation_shows_the_log_and_stores_nothing(compiled, folder):
    with pytest.raises(RuntimeError, match='"missing" is undefined'):
        nvrtc.build(SOURCE.replace("1", "missing"), 80)
    assert not list(folder.glob("*"))
