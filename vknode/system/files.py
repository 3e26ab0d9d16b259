"""Writing a file so that no reader, and no later agent, ever finds half of it. This blocks."""

import os
import tempfile
from pathlib import Path

PARTIAL_PREFIX = "partial-"
"""A file's name begins with this while it is written. A crash may leave such a file behind."""


def write_atomically(path: Path, data: bytes, *, mode: int = 0o600, sync: bool = False) -> None:
    """Create or replace a file in one step. With `sync`, its data first reaches the disk."""
    descriptor, name = tempfile.mkstemp(prefix=PARTIAL_PREFIX, dir=path.parent)
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(data)
            if sync:
                file.flush()
                os.fsync(descriptor)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
