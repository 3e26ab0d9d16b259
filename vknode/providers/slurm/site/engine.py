"""The program that runs images: Apptainer, or else SingularityCE, which takes the same options.

`login/images.py` pulls images with it, and `job/apptainer.py` runs containers with it.
"""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vknode.providers.slurm.site.failures import Failure

_TIMEOUT = 3600
_BUILD_SETTING = re.compile(r"(?m)^(?:APPTAINER|SINGULARITY)_(\w+)=(.*)")
_NO_SETUID = re.compile(r"(?m)^\s*allow setuid\s*=\s*no\b")


@dataclass(frozen=True)
class ApptainerEngine:
    """This is the `apptainer` or the `singularity` of this host."""

    path: str
    prefix: str
    """The names of the program's variables begin with this, such as `APPTAINER`."""

    @classmethod
    def find(cls) -> Self | None:
        """Return the engine that is on the PATH, or None if there is none."""
        for name in ("apptainer", "singularity"):
            path = shutil.which(name)
            if path:
                return cls(path, name.upper())
        return None

    def words(self, *arguments: str) -> list[str]:
        """Return the command line that runs the engine with these arguments."""
        return [self.path, "--silent", "--nocolor", *arguments]

    def run(self, *arguments: str, **settings: str) -> str:
        """Return the output, or raise Failure. Each setting becomes a variable. This blocks."""
        variables = {f"{self.prefix}_{name}": value for name, value in settings.items()}
        try:
            done = subprocess.run(
                self.words(*arguments),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=os.environ | variables,
                errors="replace",
                timeout=_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise Failure(f"{self.path} took more than an hour") from None
        except OSError as error:
            raise Failure(f"{self.path} cannot be run: {error.strerror}") from None
        if done.returncode:
            said = " ".join(done.stderr.split()).removeprefix("FATAL: ")
            raise Failure(said or f"{self.path} exited {done.returncode}")
        return done.stdout

    def is_setuid(self) -> bool:
        """Say whether containers are started with root's help, not in a user namespace."""
        wish = os.environ.get(f"{self.prefix}_USERNS", "").lower()
        if os.geteuid() == 0 or wish in ("1", "true"):
            return False
        built = dict(_BUILD_SETTING.findall(self.run("buildcfg")))
        if built.get("SUID_INSTALL") != "1":
            return False
        try:
            configuration = Path(built["CONF_FILE"]).read_text(errors="replace")
        except (KeyError, OSError):
            return True  # that is the default of such a build
        return not _NO_SETUID.search(configuration)
