"""The wheels that pip needs in the lab, which has no way out to an index."""

import hashlib
import json
import sys
import tomllib

from tests.support.engines import run
from tests.support.tools import cached


def wheels(source, extra, python):
    """Returns a directory from which Python `python` can install the checkout `source`."""
    pyproject = tomllib.loads((source / "pyproject.toml").read_text())
    requirements = [
        *pyproject["build-system"]["requires"],
        "editables",  # hatchling asks for it when it makes an editable install
        *pyproject["project"]["dependencies"],
        *pyproject["project"]["optional-dependencies"][extra],
    ]
    constraints = source / "constraints.txt"

    def download(directory):
        options = [f"--python-version={python}", "--only-binary=:all:", f"--dest={directory}"]
        options.append(f"--constraint={constraints}")
        run(sys.executable, "-m", "pip", "download", *options, *requirements)

    inputs = json.dumps([requirements, constraints.read_text()]).encode()
    return cached(f"wheels-{python}-{hashlib.sha256(inputs).hexdigest()[:8]}", download)
