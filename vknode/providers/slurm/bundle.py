"""vknode and the libraries that its runner needs, as an archive for the Slurm cluster.

Only Python files are taken. The libraries that have compiled parts work without them.
"""

import hashlib
import io
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

_LIBRARIES = ("aiohttp", "anyio", "durationpy", "grpclib", "protobuf", "structlog")
_MAIN = b"from vknode.slurm_runner.main import main\n\nmain()\n"


@dataclass(frozen=True)
class Bundle:
    files: dict[str, Path]

    @cached_property
    def digest(self) -> str:
        """This blocks."""
        total = hashlib.sha256()
        for name, path in sorted(self.files.items()):
            total.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
        return total.hexdigest()[:16]

    def archive(self) -> bytes:
        """This blocks."""
        with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("__main__.py", _MAIN)
            for name, path in self.files.items():
                archive.writestr(name, path.read_bytes())
        return data.getvalue()


@cache
def bundle() -> Bundle:
    """This blocks."""
    package = Path(__file__).parents[2]
    files = {str(path.relative_to(package.parent)): path for path in package.rglob("*.py")}
    names = list(_LIBRARIES)
    for name in names:
        with suppress(PackageNotFoundError):  # it is for another Python or system
            library = distribution(name)
            for file in library.files or ():
                if file.suffix == ".py" and ".." not in file.parts:
                    files[str(file)] = Path(file.locate())
            needs = (line for line in library.requires or () if "extra" not in line)
            names += {re.split(r"[^\w-]", line)[0] for line in needs}.difference(names)
    return Bundle(files)
