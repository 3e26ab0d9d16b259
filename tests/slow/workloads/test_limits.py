"""Limits on local storage, full disks, and what no process can be given."""

from tests.shared.limits import *  # noqa: F403
