from tests.shared.workloads import *  # noqa: F403
