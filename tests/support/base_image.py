"""These build the Dockerfile on a stand-in for its base, so that no image registry is needed."""

import ssl

from tests.support.lab.debian import bootstrap


def bootstrap_base(directory):
    """Debian with Python and, as in the slim Python images, no bytecode."""
    bootstrap("bookworm", ("python3", "python3-venv", "ca-certificates"), directory / "root.tar")


def online():
    """Options with which pip in a build reaches its index, trusting what the host trusts."""
    ca_bundle = ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"
    return ["--network=host", f"--volume={ca_bundle}:/etc/ssl/certs/ca-certificates.crt:ro"]
