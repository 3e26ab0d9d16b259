"""The copy of vknode and its libraries that is sent to the site, where `boot.py` unpacks it.

The copy's directory is called a runner, since a job runs it as a program. It is named after its
content, so a job keeps the code that it was submitted with. Only Python files are taken: the
libraries that have compiled parts also work without them.
"""

import hashlib
import io
import re
import zipfile
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from pathlib import Path

from anyio.to_thread import run_sync

_LIBRARIES = ("aiohttp", "anyio", "durationpy", "grpclib", "protobuf", "structlog")
_MAIN = b"from vknode.providers.slurm.job.main import run_job\n\nraise SystemExit(run_job())\n"
_DIGEST_LENGTH = 16
"""`login/cleaning.py` knows a runner by the length of its name."""


@dataclass(frozen=True)
class Bundle:
    """This lists the files to send, by their names in the archive."""

    files: dict[str, Path]

    @cached_property
    def digest(self) -> str:
        """Return the name of this copy in the work directory. This blocks."""
        total = hashlib.sha256()
        for name, path in sorted(self.files.items()):
            total.update(name.encode())
            total.update(hashlib.sha256(path.read_bytes()).digest())
        return total.hexdigest()[:_DIGEST_LENGTH]

    def archive(self) -> bytes:
        """Return the files as a zip archive. This blocks."""
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("__main__.py", _MAIN)
            for name, path in self.files.items():
                archive.writestr(name, path.read_bytes())
        return data.getvalue()


async def runner_path(work_dir: str) -> str:
    """Return the directory at the site that this agent's copy of vknode belongs in."""
    digest = await run_sync(lambda: bundle().digest)
    return f"{work_dir}/runners/{digest}"


@cache
def bundle() -> Bundle:
    """List the files of vknode, of its libraries, and of all that those require. This blocks."""
    package = Path(__file__).parents[2]
    files = {str(path.relative_to(package.parent)): path for path in package.rglob("*.py")}
    names = list(_LIBRARIES)
    for name in names:  # the list grows as requirements are found
        try:
            library = distribution(name)
        except PackageNotFoundError:  # it is required only on another Python or system
            continue
        files.update(_python_files_of(library))
        names.extend(_requirements_of(library).difference(names))
    return Bundle(files)


def _python_files_of(library: Distribution) -> dict[str, Path]:
    files = {}
    for file in library.files or ():
        is_a_script = ".." in file.parts  # it is installed outside site-packages
        if file.suffix == ".py" and not is_a_script:
            files[str(file)] = Path(file.locate())
    return files


def _requirements_of(library: Distribution) -> set[str]:
    """Return the names of the libraries that one needs, apart from those of its extras."""
    lines = [line for line in library.requires or () if "extra" not in line]
    return {re.split(r"[^\w-]", line)[0] for line in lines}
