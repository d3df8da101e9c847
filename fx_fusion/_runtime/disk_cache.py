"""Compiled kernels on disk. The cache is disposable: whatever goes wrong, the entry is rebuilt."""

import contextlib
import hashlib
import logging
import os
import uuid
from collections.abc import Callable
from pathlib import Path

log = logging.getLogger("fx_fusion")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("FX_FUSION_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fx_fusion"


def get(key: str, build: Callable[[], bytes]) -> bytes:
    path = directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        checksum, image = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == _checksum(path, image):
            return image
    image = build()
    _publish(path, _checksum(path, image) + image)
    return image


def _checksum(path: Path, image: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + image).digest()


def _publish(path: Path, entry: bytes) -> None:
    """Renames a finished file into place, so that processes need no lock."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(entry)
        draft.replace(path)
    except OSError as error:
        log.debug("could not cache a kernel in %s: %s", path.parent, error)
        with contextlib.suppress(OSError):
            draft.unlink()
