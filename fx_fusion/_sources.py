"""What this installation's code is, for the keys of compile caches."""

import functools
import hashlib
import os
from pathlib import Path


@functools.cache
def digest() -> str:
    found = hashlib.sha256()
    folders = os.walk(Path(__file__).parent, followlinks=True)  # a checkout has two links
    for file in sorted(Path(folder, name) for folder, _, names in folders for name in names):
        if file.suffix in (".py", ".cuh"):
            found.update(file.name.encode() + file.read_bytes())
    return found.hexdigest()
