"""An upgrade from the first release, under running pods."""

from tests.shared.upgrade import *  # noqa: F403
